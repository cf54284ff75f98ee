FROM ubuntu:24.04 AS runtime
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
RUN CONDA_OVERRIDE_CUDA=12.9 micromamba create --yes --prefix=/opt/env --channel-priority=flexible \
    --override-channels --channel=conda-forge -- pytorch torchvision scikit-learn python=3.12

FROM runtime
COPY --from=build /opt/env /opt/env
ENV PATH=/opt/env/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
