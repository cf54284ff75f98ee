"""Chooses machines and zones for a definition from the catalog, and bounds its cost. It asks no cloud."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field

from gpupool.catalog.gpus import known_gpu
from gpupool.catalog.kinds import CLOUDS, cloud_of, kind_of
from gpupool.catalog.machine import Machine
from gpupool.images.compatibility import check_image
from gpupool.placement.ceiling import HEAD_DISK_GB, ceiling_usd_per_hour, head_ceiling_usd_per_hour
from gpupool.placement.machines import wanted_gpus
from gpupool.placement.offers import Offer, head_offers, machine_choices, offers_in, regions_of
from gpupool.protocol.ledger import OVERHEAD_SECONDS
from gpupool.protocol.scaling import Scaling
from gpupool.spec import ClusterSpec, ImageSpec, PoolSpec
from gpupool.spec.model import BadField
from gpupool.spec.pool import MAX_LOCAL_NODES
from gpupool.spec.volumes import AUTO
from gpupool.util.names import label, node_name
from gpupool.util.units import NEVER, count, finite, show_duration

__all__ = ["FailoverGroup", "Placement", "PoolPlacement", "Offer", "place", "rehearsal_of"]

LONGEST_BACKSTOP = min(cloud.longest_run_seconds or NEVER for cloud in CLOUDS.values())
"""A stack has one backstop, so it is one that every cloud takes."""
BACKSTOP_WITH_NO_LIMIT = 7 * 86400
SHORTEST_LIFETIME = 60
_SHARED_WITH_HEAD = {
    *("cloud", "project", "regions", "zones", "subnet", "private", "jump", "ssh_from"),
    *("machine_image", "buckets", "tags"),
}


@dataclass(frozen=True)
class FailoverGroup:
    """Nodes that share a zone, and fail over together."""

    region: str | None
    """Set where the pool is spread."""
    nodes: list[str]
    offers: list[Offer]
    """In the order that failover tries them. There are none unless the pool is on a cloud."""


@dataclass(frozen=True)
class PoolPlacement:
    """One pool's nodes in groups, each with the offers that fit it, and what the plan should note."""

    name: str
    spec: PoolSpec
    groups: list[FailoverGroup]
    """The nodes that Pulumi makes. Of a pool that sizes itself, that is the head."""
    notes: list[str] = field(default_factory=list)
    launched: FailoverGroup | None = None
    """The nodes that the head of a cloud pool launches, when it is full."""

    @property
    def working_groups(self) -> list[FailoverGroup]:
        """The groups with the offers for the machines that run its jobs."""
        return [self.launched] if self.launched else self.groups

    def is_head(self, group: FailoverGroup) -> bool:
        """Whether one of its groups is the head of a cloud pool."""
        return self.launched is not None and group is not self.launched

    def spec_of(self, group: FailoverGroup) -> PoolSpec:
        """The definition of a group's machines. A head has its nodes' system, so that it can hand them its agent."""
        if not self.is_head(group):
            return self.spec
        image = ImageSpec(ubuntu=(self.spec.image or ImageSpec()).release)
        shared = self.spec.model_dump(include=_SHARED_WITH_HEAD)
        return self.spec.model_construct(**shared, image=image, disk=HEAD_DISK_GB, capacity=["on-demand"])

    def label_of(self, group: FailoverGroup) -> str:
        """What stands for a group in tags and physical names."""
        return label(f"{self.name}-{group.region}" if group.region else self.name)

    @property
    def node_names(self) -> list[str]:
        """The names of the nodes that Pulumi makes, group by group."""
        return [name for group in self.groups for name in group.nodes]

    @property
    def gpu(self) -> str | None:
        """Our name for the GPU that it asks for, if we have one."""
        return known_gpu(self.spec.gpu)

    @property
    def scaling(self) -> Scaling | None:
        """Its range, as far as the definition tells. Its provider adds what its allocator needs."""
        spec = self.spec
        if not spec.max_nodes:
            return None
        return Scaling(
            kind=spec.cloud,
            names=[node_name(self.name, index) for index in range(spec.max_nodes)],
            least=spec.nodes,
            release_after=finite(spec.release_after),
            gpus=int(min((machine.gpus for machine in self.machines), default=wanted_gpus(spec))),
            cpus=min((machine.cpus or 1 for machine in self.machines), default=spec.cpus or 1),
            has_zones=bool(self.launched),
            is_gang=kind_of(spec.cloud).is_cluster,
            time_limit=spec.time_limit and finite(spec.time_limit),
        )

    @property
    def gpus_per_node(self) -> int | None:
        """How many GPUs a node of the first choice has. None is all that each host has."""
        if self.machines:
            return int(self.machines[0].gpus)
        return self.spec.gpus_per_node if kind_of(self.spec.cloud).has_hosts else wanted_gpus(self.spec)

    @property
    def machines(self) -> list[Machine]:
        """The machine types that may run its jobs, in order. There are none unless it is on a cloud."""
        by_name = {offer.machine.name: offer.machine for group in self.working_groups for offer in group.offers}
        return list(by_name.values())

    @property
    def waiting_addresses(self) -> int:
        """How many public addresses are kept for launched nodes. One with several network cards gets none by itself."""
        has_several_cards = any(machine.efa_interfaces > 1 for machine in self.machines)
        return (
            self.spec.size
            if self.launched and self.spec.size > 1 and has_several_cards and not self.spec.private
            else 0
        )

    def head_usd_per_hour(self, region: str) -> float:
        """The ceiling price of a cloud pool that sizes itself, while it has no node."""
        return head_ceiling_usd_per_hour(cloud_of(self.spec.cloud), region, self.waiting_addresses)

    @property
    def most_usd_per_hour(self) -> float | None:
        """The most that it costs an hour, at ceiling prices, wherever failover takes it. None is unknown."""
        if not all(machine.usd_per_hour for machine in self.machines):
            return None
        heads = [self.head_usd_per_hour(offer.region) for offer in self.groups[0].offers] if self.launched else []
        total = max(heads, default=0.0)
        for group in self.working_groups:
            prices = [ceiling_usd_per_hour(offer.machine, offer.region, self.spec.disk) or 0 for offer in group.offers]
            total += max(prices, default=0) * len(group.nodes)
        return total


@dataclass(frozen=True)
class Placement:
    """A definition with the offers that fit each pool, and the limits that follow from their prices."""

    spec: ClusterSpec
    pools: list[PoolPlacement]

    @property
    def most_usd_per_hour(self) -> float:
        """The most that the pools with a price cost an hour."""
        return sum(pool.most_usd_per_hour or 0 for pool in self.pools)

    @property
    def affordable(self) -> float:
        """Seconds for which the budget pays for every node."""
        rate = self.most_usd_per_hour
        return self.spec.budget / rate * 3600 if self.spec.budget and rate else NEVER

    @property
    def lifetime(self) -> float:
        """Seconds until the ttl or the budget ends the nodes."""
        return min(self.spec.ttl, self.affordable - OVERHEAD_SECONDS)

    def reserved_seconds(self, pool: PoolSpec) -> float:
        """How long the reservation that the stack creates for a pool lasts."""
        return min(pool.reserve_for or self.spec.ttl, self.affordable) if pool.reservation == "create" else 0

    def share_of(self, pools: list[PoolPlacement]) -> float | None:
        """What these pools may spend of the budget. It is shared out by what each costs when it is full."""
        rate = sum(pool.most_usd_per_hour or 0 for pool in pools)
        return self.spec.budget * rate / self.most_usd_per_hour if self.spec.budget and rate else None

    @property
    def fixed_budget(self) -> float | None:
        """What is left of the budget, after the share of each cloud pool that sizes itself."""
        if not any(pool.launched for pool in self.pools):
            return self.spec.budget
        return self.share_of([pool for pool in self.pools if not pool.launched])

    def lifetime_of(self, pool: PoolPlacement) -> float:
        """The most seconds that a pool lasts. One that sizes itself may spend its budget on nothing but its head."""
        if not (pool.launched and (share := self.share_of([pool]))):
            return self.lifetime
        head = max(pool.head_usd_per_hour(offer.region) for offer in pool.groups[0].offers)
        return min(self.spec.ttl, share / head * 3600 - OVERHEAD_SECONDS)

    @property
    def backstop(self) -> float:
        """Seconds until the cloud ends a node that cannot renew its backstop, with room to extend."""
        # A budget says little about how long a pool lasts that sizes itself.
        if any(pool.launched for pool in self.pools):
            return max(_backstop_after(self.lifetime), _backstop_after(self.spec.ttl))
        return _backstop_after(self.lifetime)


def _backstop_after(lifetime: float) -> float:
    if lifetime == NEVER:
        return BACKSTOP_WITH_NO_LIMIT
    return min(max(2 * lifetime, lifetime + 86400), LONGEST_BACKSTOP)


def _place_pool(name: str, pool: PoolSpec) -> PoolPlacement:
    nodes = [node_name(name, which) for which in pool.hosts or range(pool.size)]
    head = [node_name(name, "head")]
    if not kind_of(pool.cloud).on_cloud:
        notes = check_image(pool.image, known_gpu(pool.gpu), None)
        return PoolPlacement(name, pool, [FailoverGroup(None, head if pool.max_nodes else nodes, [])], notes)
    choices = machine_choices(pool)
    regions = regions_of(pool, choices)
    if pool.placement == "spread":
        groups = [
            FailoverGroup(region, nodes[index :: len(regions)], offers_in(pool, choices, [region]))
            for index, region in enumerate(regions)
        ]
    else:
        groups = [FailoverGroup(None, nodes, offers_in(pool, choices, regions))]
    if pool.max_nodes:
        heads = [FailoverGroup(None, head, head_offers(pool, groups[0].offers))]
        placed = PoolPlacement(name, pool, heads, launched=groups[0])
    else:
        placed = PoolPlacement(name, pool, [group for group in groups if group.nodes])
    for machine in placed.machines:
        placed.notes.extend(check_image(pool.image, machine.gpu, pool))
        if machine.caveat:
            placed.notes.append(f"{machine.name} is {machine.caveat}.")
        ending = (
            f"{cloud_of(pool.cloud).title} ends the {machine.gpu} on {machine.ends}, running nodes included. "
            f"Use `gpu: {machine.successor}`."
        )
        if machine.ends and ending not in placed.notes:
            placed.notes.append(ending)
        if 0 < wanted_gpus(pool) < machine.gpus:
            placed.notes.append(f"{machine.name} is the smallest that fits, and has {count(int(machine.gpus), 'GPU')}.")
    return placed


def place(spec: ClusterSpec) -> Placement:
    """Find the offers for each pool of a definition. Raises SpecError if a pool has none, or the budget is too low."""
    pools = []
    for name, pool in spec.pools.items():
        try:
            pools.append(_place_pool(name, pool))
        except BadField as problem:
            raise spec.refusal(str(problem), "pools", name, *problem.place) from None
        if spec.budget and pools[-1].most_usd_per_hour is None:
            raise spec.refusal(f"needs known prices, and pool {name} has none. Use ttl instead", "budget")
        scheme = kind_of(pool.cloud).bucket_scheme
        if scheme and "://" in spec.storage and not spec.storage.startswith(f"{scheme}://"):
            raise spec.refusal(f"{spec.storage} is out of reach of pool {name} on {pool.cloud}. Use auto", "storage")
    names = collections.Counter(name for pool in pools for name in pool.node_names)
    commonest, times = names.most_common(1)[0]
    if times > 1:
        raise spec.refusal(f"have two nodes called {commonest}. List each host once, or rename a pool", "pools")
    placement = Placement(spec, pools)
    _check_budget(placement)
    return placement


def _check_budget(placement: Placement) -> None:
    budget = placement.spec.budget
    least_cents = placement.most_usd_per_hour * (OVERHEAD_SECONDS + SHORTEST_LIFETIME) / 36
    least = math.ceil(least_cents) / 100
    if budget and budget < least:
        overhead = show_duration(OVERHEAD_SECONDS)
        problem = f"{budget:g} does not cover the {overhead} that the nodes may take to boot and to save"
        raise placement.spec.refusal(f"{problem}. Use {least:.2f} or more", "budget")


def _stand_in(pool: PoolPlacement) -> PoolSpec:
    return PoolSpec(
        nodes=pool.spec.nodes,
        max_nodes=pool.spec.max_nodes,
        release_after=pool.spec.release_after,
        gpu=pool.machines[0].gpu if pool.machines else pool.gpu,
        gpus_per_node=1 if pool.gpus_per_node is None else pool.gpus_per_node,
        image=pool.spec.image and ImageSpec(env=pool.spec.image.env),
    )


def rehearsal_of(spec: ClusterSpec) -> ClusterSpec:
    """The same shape on this machine, in the caller's own environment. Every volume becomes one of its own."""
    pools = {}
    for pool in place(spec).pools:
        asked = pool.spec
        if asked.size > MAX_LOCAL_NODES:
            problem = f"{asked.size} are too many to rehearse on one machine. Try it with {MAX_LOCAL_NODES}"
            raise spec.refusal(problem, "pools", pool.name, "nodes")
        pools[pool.name] = asked if kind_of(asked.cloud).is_local else _stand_in(pool)
    volumes = dict.fromkeys(spec.volumes, AUTO)
    return ClusterSpec(pools=pools, ttl=spec.ttl, idle_timeout=spec.idle_timeout, volumes=volumes)
