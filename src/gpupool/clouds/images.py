"""The images that gpupool keeps in a cloud account: baked machine images, and pushed containers.

They belong to no stack. Each is found by its name, which comes from what is in it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from gpupool.clouds.scan import ResourceScan
from gpupool.protocol.repositories import repository_of
from gpupool.util.names import label_value

if TYPE_CHECKING:
    from gpupool.node.host.environments.registry_login import Login

ImageKind = Literal["machine", "container"]
ImageState = Literal["ready", "pending", "failed"]
USD_PER_GB_MONTH: dict[ImageKind, float] = {"machine": 0.05, "container": 0.10}
"""Both clouds' list prices in their cheapest US regions."""
BAKED_PREFIX = "gpupool-image-"


def is_baked_name(name: str) -> bool:
    """Whether it is a name that gpupool gives a machine image."""
    return bool(re.fullmatch(f"{BAKED_PREFIX}[0-9a-f]{{16}}", name))


def container_mark(container: str) -> str | None:
    """What tags a node that runs a pushed container: its digest or its tag. None for any other container."""
    repository = repository_of(container)
    if not (repository and repository.is_own):
        return None
    name = container.rpartition("/")[2]
    version = name.rpartition(":")[2] if ":" in name else "latest"
    return label_value(version[:32])


@dataclass(frozen=True)
class StoredImage:
    """One copy of an image, as its cloud lists it."""

    cloud: str
    kind: ImageKind
    name: str
    """The same for all copies."""
    id: str
    """What a node is launched with, or what it pulls."""
    region: str | None
    """None if every region can boot from it."""
    state: ImageState = "ready"
    size: int | None = None
    """The bytes that are billed. None is unknown."""
    disk_gb: int = 0
    """The least size of a disk that boots from it."""
    created: float | None = None
    description: str = ""
    project: str | None = None
    tags: tuple[str, ...] = ()
    """A container's tags."""

    @property
    def usd_per_month(self) -> float | None:
        """What keeping it costs. None is unknown."""
        return None if self.size is None else self.size / 2**30 * USD_PER_GB_MONTH[self.kind]

    def __str__(self) -> str:
        return f"{self.name} in {self.region}" if self.region else self.name


def container_name(reference: str) -> str:
    """A pushed container's short name, as in `train@0123456789ab`."""
    name, _, digest = reference.rpartition("/")[2].partition("@sha256:")
    return f"{name}@{digest[:12]}" if digest else name


def kept_notice(names: Iterable[str]) -> str:
    """The lines that name the images which `down` or `sweep` has left."""
    return "\n  ".join(["These images are kept, and bill for storage. `gpupool image rm NAME` deletes one.", *names])


class ImageStore(Protocol):
    """The images of one kind in an account."""

    def search(self, scan: ResourceScan, regions: Sequence[str] | None) -> list[StoredImage]:
        """Those in these regions, or in all. `scan` is told of the places that could not be looked at."""

    def remove(self, image: StoredImage) -> None:
        """Delete one, with all that bills for it."""


class MachineImages(ImageStore, Protocol):
    """An account's baked images."""

    def find(self, name: str, region: str) -> StoredImage | None:
        """The account's own image of this name that nodes in a region can boot from, or will be able to."""


class Containers(ImageStore, Protocol):
    """An account's pushed containers."""

    def make_repository(self, name: str, region: str) -> str:
        """Make a place for the containers of this name, unless there is one. Returns what to push them as."""

    def login(self, region: str) -> Login:
        """A login to a region's registry, from the user's credentials."""

    def pushed(self, name: str, tag: str, region: str) -> StoredImage | None:
        """The container that has this name and tag."""
