"""What gpupool hands to a stack's program when it runs the engine itself. Under plain `pulumi` there is none."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, JsonValue

from gpupool.clouds.location import Location

HANDOVER = "GPUPOOL_HANDOVER"
"""Names the folder through which the program gets its handover, and gives back its locations or its refusal."""
GIVEN = "given.json"


@dataclass(frozen=True)
class BootImage:
    """A baked image that is ready in a region."""

    name: str
    id: str
    gb: int
    """The least size of a disk that boots from it."""


def boot_image_key(pool: str, machine_type: str, region: str) -> str:
    """What decides which image a group boots from."""
    return f"{pool} {machine_type} {region}"


@dataclass(frozen=True)
class Capture:
    """An image to make: from a builder's disk, or as a copy from another region."""

    cloud: str
    project: str | None
    region: str
    name: str
    description: str
    tags: dict[str, str]
    source: str
    """A builder's instance, or with `source_region` an image."""
    source_region: str | None = None


class Handover(BaseModel):
    """What a program is to declare, with all that gpupool has settled for it."""

    spec: dict[str, JsonValue] | None = None
    """The definition. None leaves it to the program."""
    locations: dict[str, Location] = {}
    """Where failover sends groups of nodes, by group name."""
    images: dict[str, BootImage] = {}
    """By `boot_image_key`."""
    builder_setup: str | None = None
    """Makes the stack's node a builder: it runs this script in place of its own set-up."""
    capture: Capture | None = None
    """Declare this in place of any pools."""

    @classmethod
    def received(cls) -> Handover | None:
        """The handover of this run of a program."""
        folder = os.environ.get(HANDOVER)
        return cls.model_validate_json(Path(folder, GIVEN).read_bytes()) if folder else None
