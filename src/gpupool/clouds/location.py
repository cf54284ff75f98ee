"""Where in a cloud a group of nodes runs, and where to ask about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gpupool.catalog.kinds import cloud_of

if TYPE_CHECKING:
    from gpupool.placement import Offer
    from gpupool.spec import PoolSpec


class Scope(NamedTuple):
    """What one listing of a cloud's resources covers: a region on some clouds, and a project on others.

    It is stored as a pair, under the key `places`.
    """

    cloud: str
    name: str | None
    """None is the default project of the user's credentials."""

    @classmethod
    def of(cls, cloud: str, project: str | None, region: str | None) -> Scope:
        """The scope that holds what is in this project and region."""
        return cls(cloud, project if cloud_of(cloud).scope == "project" else region)

    @property
    def project(self) -> str | None:
        """Its name, if it is a project."""
        return self.name if cloud_of(self.cloud).scope == "project" else None

    @property
    def region(self) -> str | None:
        """Its name, if it is a region."""
        return self.name if cloud_of(self.cloud).scope == "region" else None


@dataclass(frozen=True)
class Location:
    """An offer with its zone known. It is stored."""

    key: str
    """The `offer_key` of the offer that it came from."""
    machine_type: str
    capacity: str
    region: str
    zone: str
    details: dict[str, Any] = field(default_factory=dict)
    """The cloud's own facts, such as the kind of reservation."""
    clustered: bool | None = None
    """Whether the group was first made with several nodes. Known once the location is stored."""

    def __str__(self) -> str:
        return f"{self.machine_type} {self.capacity} in {self.zone}"

    @classmethod
    def of(cls, pool: PoolSpec, offer: Offer, zone: str, **details: object) -> Location:
        """An offer in one of its zones."""
        return cls(offer_key(pool, offer), offer.machine.name, offer.capacity, offer.region, zone, details)


def offer_key(pool: PoolSpec, offer: Offer) -> str:
    """What identifies an offer. A running pool stays where it is while its definition has an offer with that key."""
    held = pool.reservation if offer.capacity == "reserved" else None
    attached = f"{offer.machine.gpus:g}x{offer.machine.gpu}"
    return " ".join(map(str, [pool.cloud, offer, attached, held, pool.subnet, pool.project]))
