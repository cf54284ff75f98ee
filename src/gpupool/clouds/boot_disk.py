"""The tags that say what a node runs from, and which changes to its machine image leave a running node alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gpupool.clouds.context import LocatedGroup
from gpupool.clouds.images import container_mark
from gpupool.clouds.tags import BAKED_TAG, BASE_TAG, CONTAINER_TAG, SETUP_TAG
from gpupool.images.user_data import setup_digest
from gpupool.util.files import digest_of


@dataclass(frozen=True)
class BootDisk:
    """How one node's resource is to treat its machine image."""

    tags: dict[str, str]
    replacing: list[str]
    """The tags whose change asks for a new node."""
    keeps_image: bool
    """A node that runs keeps the image that it has.

    Baked images differ at every new package, which is no reason to give up a GPU: the node installs the difference.
    """


def boot_disk_of(located: LocatedGroup, current_tags: Mapping[str, str]) -> BootDisk:
    """The rules for one of a group's nodes. `current_tags` are those of its instance, if it has one."""
    spec = located.spec
    # User-data runs at the first boot alone. The tag says when a node has to be made again for it.
    tags = {SETUP_TAG: setup_digest(spec.image)}
    if spec.machine_image:
        tags[BASE_TAG] = digest_of(spec.machine_image)
    if spec.image and spec.image.container and (mark := container_mark(spec.image.container)):
        tags[CONTAINER_TAG] = mark
    keeps_image = spec.bake or BAKED_TAG in current_tags
    if keeps_image:
        tags[BAKED_TAG] = "true"
    return BootDisk(tags, [SETUP_TAG, BASE_TAG] if keeps_image else [SETUP_TAG], keeps_image)
