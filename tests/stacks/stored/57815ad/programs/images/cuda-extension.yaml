# For compiling CUDA extensions. In a container, the compiler and the headers stay in the build stage.
cuda:
  version: "12.8"
  libraries: [cudart, cublas, cudnn, nccl]
  build: [nvcc]
pip: [torch, ninja, setuptools]
