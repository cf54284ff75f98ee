"""What a cloud's package gives: `account.Account`, and `resources.declare`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol
from urllib.parse import quote

from gpupool.errors import CouldNotLook, ProvisionError, SpecError
from gpupool.node import watchdog
from gpupool.proxy import exempt_loopback

if TYPE_CHECKING:
    from gpupool.placement import Site
    from gpupool.spec import PoolSpec

# These keys, and their values, are legal both as AWS tags and as GCP labels.
ID_TAG = "gpupool-id"
STACK_TAG = "gpupool-stack"
OWNER_TAG = "gpupool-owner"
POOL_TAG = "gpupool-pool"
SETUP_TAG = "gpupool-setup"
REPLACES_TAG = "gpupool-replaces"
"""The stopped or ending instance that a node takes over from. Pulumi sees no other difference between the two."""
UNSAVED_TAG = watchdog.UNSAVED_TAG
"""On an instance that was stopped, not deleted, because its disk has the only copy of some results."""
CLUSTER_TYPE = "gpupool:index:Cluster"
BILLING = ("instance", "reservation", "address")
_EXTRAS = {"aws": ["pulumi_aws", "boto3"], "gcp": ["pulumi_gcp", "googleapiclient"]}


def name_part(text: str) -> str:
    """`text` as one part of a resource's logical name. Dots separate the parts."""
    return quote(text, safe="").replace(".", "%2E")


def group_name(pool: str, region: str | None) -> str:
    """What the logical names of a group's resources share. Failover reads it back."""
    return f"pool.{name_part(pool)}.{region or 'all'}"


class CloudError(ProvisionError):
    """A request to a cloud failed."""

    def __init__(self, message: str, denied: bool = False, no_credentials: bool = False) -> None:
        super().__init__(message)
        self.denied = denied
        """The account or its organisation forbids the request, so asking again will not help."""
        self.no_credentials = no_credentials
        """This machine has no credentials for the cloud."""


class Unfit(ProvisionError):
    """A site cannot work: its reservation or subnet is wrong, or none of its zones has the machine."""


@dataclass(frozen=True)
class Landing:
    """A site with its zone known. It is stored."""

    key: str
    machine_type: str
    capacity: str
    region: str
    zone: str
    details: dict[str, Any] = field(default_factory=dict)
    """The cloud's own facts, such as the kind of reservation."""
    clustered: bool | None = None
    """Whether the group was first made with several nodes. Known once it has landed."""

    def __str__(self) -> str:
        return f"{self.machine_type} {self.capacity} in {self.zone}"

    @classmethod
    def of(cls, pool: PoolSpec, site: Site, zone: str, **details: Any) -> Landing:
        return cls(site_key(pool, site), site.machine.name, site.capacity, site.region, zone, details)


def site_key(pool: PoolSpec, site: Site) -> str:
    """A running pool stays where it is for as long as its definition still allows a site with this key."""
    held = pool.reservation if site.capacity == "reserved" else None
    attached = f"{site.machine.gpus:g}x{site.machine.gpu}"
    return " ".join(map(str, [pool.cloud, site, attached, held, pool.subnet, pool.project]))


@dataclass(frozen=True)
class Found:
    """Something in the cloud that gpupool made."""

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

    def __str__(self) -> str:
        return f"{self.cloud} {self.kind} {self.id}" + (f" in {self.region}" if self.region else "")


class PartlySeen(CouldNotLook):
    """Some of a cloud's regions or listings did not answer. There may be more than `found`."""

    def __init__(self, found: list[Found], causes: dict[str, CloudError]) -> None:
        places: dict[str, list[str]] = {}
        for place, cause in sorted(causes.items()):
            places.setdefault(str(cause), []).append(place)
        lines = [f"Could not look at {', '.join(names)}: {cause}" for cause, names in places.items()]
        super().__init__("\n".join(lines))
        self.found = found
        self.causes = causes
        """The error of each place that was not seen."""


@dataclass
class Survey:
    """Collects what a search of a cloud finds, and the places where it could not look."""

    found: list[Found] = field(default_factory=list)
    causes: dict[str, CloudError] = field(default_factory=dict)

    @contextlib.contextmanager
    def looking_at(self, place: str) -> Iterator[None]:
        """A failure inside is recorded, and the search goes on. Without credentials there is no point in that."""
        try:
            yield
        except CloudError as error:
            if error.no_credentials:
                raise
            self.causes[place] = error

    def result(self) -> list[Found]:
        if self.causes:
            raise PartlySeen(self.found, self.causes)
        return self.found


@dataclass(frozen=True)
class Quota:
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


@dataclass(frozen=True)
class Refusal:
    kind: Literal["stock", "quota", "transient", "other"]
    """`transient` passes by itself, as throttling does: the update is run again at the same site."""
    reason: str
    everywhere: bool = False
    """The quota covers all regions."""
    whole_region: bool = False
    """The quota covers every machine type and kind of capacity in its region."""


class Account(Protocol):
    """A cloud's own SDK, with the user's credentials. Every failure is a ProvisionError of one line."""

    def check(self) -> str:
        """Who the credentials belong to. If there are none, the error says how to get them."""

    def bucket_credentials(self) -> dict[str, str]: ...

    def locate(self, pool: PoolSpec, site: Site, needed: int) -> list[Landing]:
        """The zones that a site comes to, with its reservation checked for `needed` more nodes. Or Unfit."""

    def quotas(self, pool: PoolSpec, site: Site, nodes: int, stack_id: str | None = None) -> list[Quota]:
        """Every quota that so many nodes of a pool draw on at a site. What `stack_id` holds does not count as used."""

    def instances(self, stack_id: str, regions: Sequence[str]) -> list[Found]:
        """Those that run, or are starting."""

    def ending(self, stack_id: str, regions: Sequence[str]) -> list[Found]:
        """The instances that are on their way out, and whose successors can start beside them."""

    def find(self, stack_id: str | None, regions: Sequence[str] | None) -> list[Found]:
        """What one stack, or any, has in these regions (None is all) and globally.

        What goes away with something listed, such as an attached disk, is left out. It goes on past a region or a
        listing that fails, and raises PartlySeen at the end.
        """

    def remove(self, found: Sequence[Found]) -> None:
        """Delete these in a workable order. After a failure it goes on, and raises at the end.

        When it returns they are gone, except for instances that `ending` lists. An instance that could not be
        deleted keeps its backstop.
        """

    def stop(self, found: Sequence[Found]) -> None:
        """Tag the instances among these as unsaved, and stop them, so that their boot disks stay.

        After a failure it goes on, and raises at the end.
        """

    def classify(self, error: str, site: Site, nodes: int) -> Refusal:
        """Read the provider's error. Makes no request."""


def require_extra(cloud: str) -> None:
    if not all(importlib.util.find_spec(module) for module in _EXTRAS[cloud]):
        raise SpecError(f"Pools on {cloud} need an extra. Install it: pip install 'gpupool[{cloud}]'")


def account_for(cloud: str, project: str | None = None) -> Account:
    exempt_loopback()
    require_extra(cloud)
    return importlib.import_module(f"gpupool.clouds.{cloud}.account").Account(project)


def list_price(
    cloud: str, machine_type: str, accelerator: str | None = None, gpus: float | None = None
) -> float | None:
    from gpupool import catalog

    named = [each for each in catalog.machines(cloud) if each.name == machine_type]
    attached = [each for each in named if (each.accelerator, each.gpus) == (accelerator, gpus or 0)]
    return next((each.usd_per_hour for each in attached or named), None)


shared_account = functools.cache(account_for)
"""For a Pulumi program, which has one thread and one set of credentials."""
