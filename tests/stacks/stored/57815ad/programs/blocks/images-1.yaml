cuda:
  version: "12.8"
  libraries: [cublas, cudnn, nccl]  # only these are installed
  build: [nvcc]                     # only while building
apt: [ffmpeg]
pip: [torch, transformers]          # or conda, or container
