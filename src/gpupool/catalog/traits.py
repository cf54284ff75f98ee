"""The shape of the facts that each kind of pool states in its own data module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Literal

from gpupool.catalog.machine import Machine
from gpupool.util.frozen import frozen

RANGE_KEYS = ("max_nodes", "release_after")
"""Those of a pool that sizes itself. A kind that takes them has a module that its heads run."""
CLOUD_KEYS = (
    *("jump", "machine_type", "fallback_machine_types", "machine_image", "memory", "cpus", "disk", "regions"),
    *("zones", "placement", "capacity", "reservation", "reserve_for", "subnet", "private", "ssh_from"),
    *("buckets", "tags", "bake", *RANGE_KEYS),
)
"""The keys of a pool's definition that every cloud takes."""


@frozen(kw_only=True)
class PoolKind:
    """What the layers below `clouds/` know of one kind of pool. Its behaviour is its `Provider`'s."""

    name: str
    """The value of a pool's `cloud` key, and the name of the kind's package under `clouds/`."""
    keys: tuple[str, ...]
    """The keys of a definition that it takes, beside those that every kind does."""
    is_local: bool = False
    """Its nodes are folders on the caller's own machine, and share that machine's GPUs."""
    has_hosts: bool = False
    """The definition lists its machines in `hosts`, and a node has all of a host's GPUs by default."""
    is_cluster: bool = False
    """A scheduler lends it machines that other people use too. They share a disk, and the pool always sizes itself."""
    bucket_scheme: str | None = None
    """The URL scheme of the buckets that its nodes can reach, such as `s3`."""
    has_run_limit: bool = False
    """Each node is launched with a limit on its run, which cannot be changed afterwards."""

    @property
    def on_cloud(self) -> bool:
        """Whether its nodes are rented machines, which gpupool launches and ends."""
        return isinstance(self, CloudKind)


@frozen(kw_only=True)
class CloudKind(PoolKind):
    """A kind of pool that rents its machines: what the cloud sells, where, and in which words."""

    title: str
    """Its name in a sentence."""
    machines: Callable[[], list[Machine]]
    """Loads its machines, cheapest first."""
    head_machine: Machine
    """The head of a pool that sizes itself. It is among no pool's choices, since it is too small for a job."""
    head_burst_usd_per_hour: float = 0
    """What that costs beyond its list price while all its CPUs are busy."""
    price_date: str
    machine_type_pattern: str
    """Matches the names of its machine types, and those of no other cloud."""
    capacities: tuple[str, ...] = ("on-demand", "spot", "reserved")
    """All the kinds of capacity that it sells."""
    network_card: str
    host_runs_nvswitch: bool
    """The cloud runs the fabric manager, so a node must not."""
    attached_gpu_types: tuple[str, ...] = ()
    """Prefixes of the machine types whose GPUs are chosen apart from the type."""
    reserved_ahead_types: tuple[str, ...] = ()
    """Prefixes of the machine types for which a stack cannot create a reservation."""
    network_notes: Mapping[tuple[str, ...], str] = field(default_factory=dict)
    """By prefixes of machine types: what a job on several of them does not get."""

    region_pattern: str
    default_region: str
    zone_example: str
    cities: Mapping[str, str]
    """The nearest region to each city, by the city's airport code."""
    list_price_regions: tuple[str, ...]
    """The cheapest regions, which charge the catalog's list prices."""
    mid_price_regions: tuple[str, ...]
    """Prefixes of its regions in North America and Europe, which cost less than the rest."""
    storage_prices: Mapping[str, float]
    """USD a GB and month in a bucket of the standard class, by region."""

    scope: Literal["region", "project"]
    """What one listing of its resources covers. Its Pulumi provider has a setting of that name."""
    pulumi_provider_type: str
    pulumi_node_type: str
    quota_remedy: str
    longest_run_seconds: float | None = None
    """The highest limit that it takes on a node's run."""
    unrenewed_backstop_key: str | None = None
    """The key of a definition under which a node may be unable to renew its backstop."""
    fixed_backstop_note: str
    """What a plan says of a backstop that stays as it was set. `{backstop}` is its duration."""

    def storage_price(self, region: str | None) -> tuple[float, bool]:
        """A bucket's list price a GB and month, and whether that is an estimate: the default region's."""
        if region and region in self.storage_prices:
            return self.storage_prices[region], False
        return self.storage_prices[self.default_region], True

    def unlisted_machine(self, name: str, gpu: str | None, gpus: int) -> Machine:
        """A machine type that the catalog lacks, with the GPUs that a definition says it has."""
        return Machine(
            self.name,
            name,
            gpu,
            gpus,
            network_card=self.network_card,
            host_runs_nvswitch=self.host_runs_nvswitch,
            capacities=self.capacities,
            caveat="not in the catalog",
        )
