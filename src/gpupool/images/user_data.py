"""Renders an image as the user-data that boots a cloud node."""

from __future__ import annotations

import enum
import json
from dataclasses import asdict, dataclass

from gpupool.catalog.machine import Machine
from gpupool.images import packages
from gpupool.images.compatibility import driver_to_install
from gpupool.images.templating import NODE_SOURCES, render
from gpupool.node.host.environments.baked import BAKED_LINK
from gpupool.node.host.environments.efa import INSTALLER as EFA_INSTALLER
from gpupool.spec import ImageSpec
from gpupool.util.files import digest_of

NODE_USER = "ubuntu"
NODE_ROOT = "/var/lib/gpupool/node"


class Stage(enum.Flag):
    """The stages of a node's set-up. A builder runs the first, a baked node the second, and any other node both."""

    INSTALL = enum.auto()
    """Puts packages on the disk. It needs none of the machine's GPUs, cards or local disks."""
    START = enum.auto()
    """Brings that hardware into use."""
    BOTH = INSTALL | START


@dataclass(frozen=True)
class Watch:
    """The watchdog's settings."""

    cloud: str
    spot: bool = False
    lifetime: float | None = None
    idle_seconds: float | None = None
    backstop_seconds: float | None = None
    """How long after its launch the cloud itself ends the node. On AWS the watchdog moves that on."""
    capacity_ends: float | None = None
    """When the cloud starts to take back the reserved capacity that the node stands in."""
    schedule_prefix: str | None = None
    """On AWS, what comes before the instance's id in the name of its backstop's schedule."""
    is_builder: bool = False
    root: str = NODE_ROOT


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


def render_cloud_init(setup: str, watch: Watch, client_key: str, host_key: tuple[str, str]) -> str:
    """Render the cloud-config that gives a node its keys, its watchdog and its set-up script."""
    return render(
        "cloud-init.yaml",
        user=NODE_USER,
        root=NODE_ROOT,
        client_key=client_key,
        host_key=host_key,
        setup=setup,
        watchdog=(NODE_SOURCES / "watchdog.py").read_text(),
        watch=json.dumps(asdict(watch)),
    )
