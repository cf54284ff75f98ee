"""An image as the user-data that boots a cloud node."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from gpupool.catalog.machine import Machine
from gpupool.images.compatibility import driver_to_install
from gpupool.images.packages import driver_packages
from gpupool.images.templating import NODE_SOURCES, render, system_values
from gpupool.node.efa import INSTALLER as EFA_INSTALLER
from gpupool.node.files import digest_of
from gpupool.spec import ImageSpec

NODE_USER = "ubuntu"
NODE_ROOT = "/var/lib/gpupool/node"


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
    root: str = NODE_ROOT


def setup_digest(image: ImageSpec | None) -> str:
    """Changes when a running node no longer has what the image asks for, and with no release of gpupool."""
    asked = image.model_dump(include={"ubuntu", "driver", "cuda", "apt"}, exclude_defaults=True) if image else {}
    return digest_of({**asked, **({"container": True} if image and image.container else {})})[:12]


def render_setup(image: ImageSpec | None, machine: Machine, own_image: bool = False, efa: bool = False) -> str:
    """The script that prepares a node at its first boot. `efa` says that the node has EFA interfaces."""
    driver = driver_to_install(image, machine.gpu, own_image) if machine.gpus else None
    return render(
        "setup.sh",
        **system_values(image or ImageSpec()),
        user=NODE_USER,
        root=NODE_ROOT,
        gpus=int(machine.gpus),
        driver=driver and driver_packages(driver, machine),
        fabric_manager=machine.needs_fabric_manager,
        efa=efa and bool(machine.gpus),
        efa_installer=EFA_INSTALLER,
        local_disks=bool(machine.local_disk_gb),
        container=bool(image and image.container),
    )


def render_cloud_init(setup: str, watch: Watch, client_key: str, host_key: tuple[str, str]) -> str:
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
