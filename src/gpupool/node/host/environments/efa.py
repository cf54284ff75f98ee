"""Gives a container what NCCL needs to use AWS's Elastic Fabric Adapter, in place of TCP.

The host's own libraries cannot be lent to it: they need the host's C library, which is often newer than the image's.
So AWS's installer adds those for the image's own distribution, in a layer on top.
"""

from __future__ import annotations

import glob
import logging
import subprocess
import tempfile
from pathlib import Path

from gpupool.node.host.environments.build import Build
from gpupool.protocol.failures import Refused
from gpupool.util.files import digest_of

log = logging.getLogger(__name__)

INSTALLER = "https://efa-installer.amazonaws.com/aws-efa-installer-latest.tar.gz"
INTERFACES = "/sys/bus/pci/drivers/efa/*:*"

_SCRIPT = """\
set -eu
plugin() { find /opt/amazon /opt/aws-ofi-nccl -name 'libnccl-net*.so' 2>/dev/null | sort | tail -n 1; }
loads() { python3 -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1])' "$1"; }
if [ -z "$(plugin)" ]; then
  export DEBIAN_FRONTEND=noninteractive
  # Only an install can tell whether a repository that is out of order was needed.
  apt-get -q update || true
  command -v curl >/dev/null || apt-get -qy --no-install-recommends install curl ca-certificates
  mkdir /tmp/efa
  curl -fsSL --retry 3 "$1" | tar -xz -C /tmp/efa
  (cd /tmp/efa/aws-efa-installer && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --skip-mpi --no-verify)
  rm -r /tmp/efa
fi
echo /opt/amazon/efa/lib >/etc/ld.so.conf.d/000-gpupool-efa.conf
ldconfig
# Under a name of its own, because NVIDIA's images come with a plugin for other networks.
ln -sf "$(plugin)" /usr/lib/libnccl-net-efa.so
loads libnccl-net-efa.so
# The plugin opens CUDA's runtime by a name that torch's wheels lack.
if ! loads libcudart.so 2>/dev/null; then
  runtime=$(find / -xdev -name 'libcudart.so.*' | head -n 1)
  [ -z "$runtime" ] || ln -sf "$runtime" /usr/lib/libcudart.so
  loads libcudart.so
fi
"""
_DOCKERFILE = """\
FROM {image}
USER 0
COPY efa.sh /tmp/efa.sh
RUN sh /tmp/efa.sh {installer}
ENV NCCL_NET_PLUGIN=efa
"""


def attached() -> bool:
    """Whether this machine has an EFA interface."""
    return bool(glob.glob(INTERFACES))


def image_with_plugin(engine: str, image: str, build: Build) -> str:
    """The image to run in place of `image`: on a machine with EFA, one that has AWS's plugin for NCCL."""
    return add_plugin(engine, image, build) if attached() else image


def add_plugin(engine: str, image: str, build: Build) -> str:
    """Build the layer with AWS's plugin on `image`, unless that is done. Returns the image to run."""
    tag = f"localhost/gpupool-efa:{digest_of([_image_id(engine, image), _SCRIPT])}"
    if _image_id(engine, tag):
        return tag
    build.say(f"Adding EFA's libraries to {image}. Later jobs reuse them.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "efa.sh").write_text(_SCRIPT)
        Path(folder, "Dockerfile").write_text(_DOCKERFILE.format(image=image, installer=INSTALLER))
        try:
            build.run(engine, "build", "--network=host", "--tag", tag, folder)
        except Refused:
            if build.stopped:
                raise
            log.warning("%s could not be given EFA's libraries", image)
            build.say(
                f"{image} could not be given EFA's libraries, for the reason above. Between nodes, NCCL will use TCP, "
                "which is far slower. Use an image that is based on Ubuntu and has CUDA, or one with aws-ofi-nccl."
            )
            return image
    return tag


def _image_id(engine: str, image: str) -> str:
    """An image's id, which is empty if the engine does not hold it."""
    command = [engine, "image", "inspect", "--format={{.Id}}", image]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
