FROM ubuntu:24.04 AS runtime
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python3 \
 && rm -rf /var/lib/apt/lists/*
ADD https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb /tmp/cuda-keyring.deb
RUN dpkg -i /tmp/cuda-keyring.deb && rm /tmp/cuda-keyring.deb
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends cuda-cudart-12-8 libcublas-12-8 \
    libcudnn9-cuda-12 'libnccl2=*+cuda12.[0-8]' \
 && apt-mark hold libnccl2 \
 && rm -rf /var/lib/apt/lists/*
ENV CUDA_HOME=/usr/local/cuda-12.8 PATH=/usr/local/cuda-12.8/bin:$PATH

FROM runtime AS build
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends build-essential git python3-dev \
    python3-venv \
 && rm -rf /var/lib/apt/lists/*
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends cuda-nvcc-12-8 cuda-cudart-dev-12-8 \
    libcublas-dev-12-8 libcudnn9-dev-cuda-12 'libnccl-dev=*+cuda12.[0-8]' \
 && apt-mark hold libnccl-dev \
 && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/tools && /opt/tools/bin/pip install --quiet uv
ENV PATH=/opt/env/bin:/opt/tools/bin:$PATH UV_NO_CACHE=1 UV_PYTHON_INSTALL_DIR=/opt/python
RUN mkdir -p /opt/python && uv venv --python 3.12 /opt/env
RUN uv pip install --python /opt/env/bin/python --compile-bytecode torch ninja setuptools --torch-backend cu128

FROM runtime
COPY --from=build /opt/python /opt/python
COPY --from=build /opt/env /opt/env
ENV PATH=/opt/env/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
