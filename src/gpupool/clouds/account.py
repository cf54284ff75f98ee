"""What gpupool asks of a cloud outside Pulumi: zones, quotas, listings and removals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypedDict

from gpupool.clouds.buckets import Buckets
from gpupool.clouds.errors import LaunchFailure
from gpupool.clouds.images import Containers, MachineImages
from gpupool.clouds.location import Location
from gpupool.clouds.scan import CloudResource, ResourceScan

if TYPE_CHECKING:
    from gpupool.placement import Offer
    from gpupool.spec import PoolSpec


@dataclass(frozen=True)
class Quota:
    """A limit of an account, and how much of it some nodes need."""

    name: str
    region: str
    needed: float
    limit: float | None = None
    """None is unknown."""
    used: float = 0
    """What the account has in use already, outside the stack."""
    shared: bool = False
    """All of a stack's pools in the region use the same one, as they do its network."""

    def __str__(self) -> str:
        return f"quota {self.name} in {self.region} must allow {self.needed:g}"


class MachineImage(TypedDict):
    """A machine image, as the state keeps it."""

    id: str
    gb: int
    """The least size of a disk that boots from it."""


class CloudAccount(Protocol):
    """A cloud's own SDK, with the user's credentials. Every failure is a ProvisionError of one line."""

    @property
    def buckets(self) -> Buckets:
        """Its buckets, for volumes."""

    @property
    def machine_images(self) -> MachineImages:
        """Its baked images."""

    @property
    def containers(self) -> Containers:
        """Its pushed containers."""

    def check(self) -> str:
        """Who the credentials belong to. If there are none, the error says how to get them."""

    def bucket_credentials(self) -> dict[str, str]:
        """Short-lived credentials for the stack's bucket, as the cloud's metadata service words them."""

    def locate(self, pool: PoolSpec, offer: Offer, needed: int) -> list[Location]:
        """The zones of an offer, with its reservation checked for `needed` more nodes. Raises UnusableOffer."""

    def quotas(self, pool: PoolSpec, offer: Offer, nodes: int, stack_id: str | None = None) -> list[Quota]:
        """Every quota that so many nodes of an offer draw on. What `stack_id` holds does not count as used."""

    def instances(self, stack_id: str, regions: Sequence[str]) -> list[CloudResource]:
        """A stack's instances that run, or are starting."""

    def launched_nodes(self, stack_id: str, region: str) -> list[CloudResource]:
        """The running and stopped instances that a stack's heads have launched in a region, with their backstops."""

    def every_instance(self, scan: ResourceScan) -> list[CloudResource]:
        """The running and stopped instances of all stacks, everywhere. `scan` is told where it could not look."""

    def ending(self, stack_id: str, regions: Sequence[str]) -> list[CloudResource]:
        """The instances that are on their way out, and whose successors can start beside them."""

    def find(self, stack_id: str | None, regions: Sequence[str] | None) -> list[CloudResource]:
        """What one stack, or any, has in these regions (None is all) and globally.

        What goes away with something listed, such as an attached disk, is left out. It goes on past a region or a
        listing that fails, and raises IncompleteScan at the end.
        """

    def remove(self, found: Sequence[CloudResource]) -> None:
        """Delete these in a workable order. After a failure it goes on, and raises at the end.

        When it returns they are gone, except for instances that `ending` lists. An instance that could not be
        deleted keeps its backstop.
        """

    def stop(self, found: Sequence[CloudResource]) -> None:
        """Tag the instances among these as unsaved, and stop them, so that their boot disks stay.

        After a failure it goes on, and raises at the end.
        """

    def classify(self, error: str, offer: Offer, nodes: int) -> LaunchFailure:
        """Say what kind of failure an error of Pulumi's provider is. It makes no request."""
