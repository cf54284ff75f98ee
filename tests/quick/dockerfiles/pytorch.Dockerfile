FROM ubuntu:24.04 AS runtime
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python3 ffmpeg \
 && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends build-essential git python3-dev \
    python3-venv \
 && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/tools && /opt/tools/bin/pip install --quiet uv
ENV PATH=/opt/env/bin:/opt/tools/bin:$PATH UV_NO_CACHE=1 UV_PYTHON_INSTALL_DIR=/opt/python
RUN mkdir -p /opt/python && uv venv --python 3.12 /opt/env
RUN uv pip install --python /opt/env/bin/python --compile-bytecode torch transformers

FROM runtime
COPY --from=build /opt/python /opt/python
COPY --from=build /opt/env /opt/env
ENV PATH=/opt/env/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
