"""Renders an image as the scripts that set a cloud node up. `node/cloud_config.py` makes user-data of them."""

from __future__ import annotations

import enum

from gpupool.catalog.machine import Machine
from gpupool.images import packages
from gpupool.images.compatibility import driver_to_install
from gpupool.images.templating import render
from gpupool.node.cloud_config import NODE_ROOT, NODE_USER
from gpupool.node.host.environments.baked import BAKED_LINK
from gpupool.node.host.environments.efa import INSTALLER as EFA_INSTALLER
from gpupool.spec import ImageSpec
from gpupool.util.files import digest_of


class Stage(enum.Flag):
    """The stages of a node's set-up. A builder runs the first, a baked node the second, and any other node both."""

    INSTALL = enum.auto()
    """Puts packages on the disk. It needs none of the machine's GPUs, cards or local disks."""
    START = enum.auto()
    """Brings that hardware into use."""
    BOTH = INSTALL | START


def setup_digest(image: ImageSpec | None) -> str:
    """Return a digest of what an image asks of the system. A change replaces nodes, so no release may change it."""
    asked = image.model_dump(include={"ubuntu", "driver", "cuda", "apt"}, exclude_defaults=True) if image else {}
    if image and image.container:
        asked["container"] = True
    return digest_of(asked)[:12]


def render_setup(
    image: ImageSpec | None, machine: Machine, own_image: bool = False, efa: bool = False, stages: Stage = Stage.BOTH
) -> str:
    """Render the script that prepares a node at its first boot. `efa` says that the node has EFA interfaces."""
    driver = driver_to_install(image, machine.gpu, own_image) if machine.gpus else None
    image = image or ImageSpec()
    return render(
        "setup.sh",
        installs=Stage.INSTALL in stages,
        starts=Stage.START in stages,
        repository=packages.nvidia_repository(image),
        cuda=image.cuda and image.cuda.version,
        runtime=packages.runtime_packages(image.cuda),
        build=packages.build_packages(image.cuda),
        apt=packages.apt_packages(image),
        user=NODE_USER,
        root=NODE_ROOT,
        gpus=int(machine.gpus),
        driver=driver and packages.driver_packages(driver, machine),
        fabric_manager=machine.needs_fabric_manager,
        efa=efa and bool(machine.gpus),
        efa_installer=EFA_INSTALLER,
        local_disks=bool(machine.local_disk_gb),
        container=bool(image.container),
    )


def render_seal() -> str:
    """Render the script that takes all that is a builder's own off its disk, so that the disk can become an image."""
    return render("seal.sh", user=NODE_USER, root=NODE_ROOT, baked=BAKED_LINK)
