"""What a search of a cloud by tag finds, and where it could not look."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpupool.catalog.kinds import cloud_of
from gpupool.clouds.errors import CloudError
from gpupool.clouds.tags import LAUNCH_TAG
from gpupool.errors import CouldNotLook

log = logging.getLogger(__name__)

BILLING = ("instance", "reservation", "address")
"""The kinds of resource that cost money by the hour."""


@dataclass(frozen=True)
class CloudResource:
    """A resource that gpupool made, as its cloud lists it."""

    cloud: str
    kind: str
    id: str
    """Exactly the id that Pulumi's state has for it: recovery removes what the state lacks."""
    region: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    usd_per_hour: float | None = 0.0
    """None is unknown."""
    started: float | None = None
    """When a running instance was launched, or a reservation made."""
    project: str | None = None
    zone: str | None = None
    image: str | None = None
    """In `every_instance`: the last part of the id of the machine image that it booted from."""

    @property
    def is_launched(self) -> bool:
        """Whether a pool's head has made it, so that Pulumi's state rightly lacks it."""
        return LAUNCH_TAG in self.tags

    def __str__(self) -> str:
        return f"{self.cloud} {self.kind} {self.id}" + (f" in {self.region}" if self.region else "")


class IncompleteScan(CouldNotLook):
    """Some of a cloud's regions or listings did not answer. There may be more than `found`."""

    def __init__(self, found: list[CloudResource], causes: dict[str, CloudError]) -> None:
        places: dict[str, list[str]] = {}
        for place, cause in sorted(causes.items()):
            places.setdefault(str(cause), []).append(place)
        lines = [f"Could not look at {', '.join(names)}: {cause}" for cause, names in places.items()]
        super().__init__("\n".join(lines))
        self.found = found
        self.causes = causes
        """The error of each place that was not seen."""


@dataclass
class ResourceScan:
    """Collects what a search of a cloud finds, and the places where it could not look."""

    found: list[CloudResource] = field(default_factory=list)
    causes: dict[str, CloudError] = field(default_factory=dict)

    @contextlib.contextmanager
    def looking_at(self, place: str) -> Iterator[None]:
        """Record a failure inside, and let the search go on. A lack of credentials is raised."""
        try:
            yield
        except CloudError as error:
            if error.no_credentials:
                raise
            log.info("Could not look at %s: %s", place, error)
            self.causes[place] = error

    def result(self) -> list[CloudResource]:
        """All that was found. Raises IncompleteScan if there may be more."""
        if self.causes:
            raise IncompleteScan(self.found, self.causes)
        return self.found


def list_price(
    cloud: str, machine_type: str, accelerator: str | None = None, gpus: float | None = None
) -> float | None:
    """The hourly list price of a machine type, with these GPUs if they are attached. None is unknown."""
    named = [each for each in [*cloud_of(cloud).machines(), cloud_of(cloud).head_machine] if each.name == machine_type]
    attached = [each for each in named if (each.accelerator, each.gpus) == (accelerator, gpus or 0)]
    return next((each.usd_per_hour for each in attached or named), None)
