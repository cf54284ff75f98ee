"""A definition and the catalog to machines, zones and cost. Pure."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field

from gpupool.catalog.gcp import SUCCESSOR
from gpupool.catalog.machine import Machine
from gpupool.images.compatibility import check_image
from gpupool.names import label, node_name
from gpupool.placement.ceiling import OVERHEAD_SECONDS, ceiling_usd_per_hour
from gpupool.placement.machines import wanted_gpus
from gpupool.placement.sites import Site, machine_choices, regions_of, sites_in
from gpupool.spec import ClusterSpec, ImageSpec, PoolSpec
from gpupool.spec.cluster import CLOUDS, MAX_LOCAL_NODES
from gpupool.spec.model import BadField
from gpupool.units import NEVER, count, show_duration

__all__ = ["Group", "Placement", "PoolPlacement", "Site", "place", "rehearsal_of"]

GCP_LONGEST_RUN = 120 * 86400
BACKSTOP_WITH_NO_LIMIT = 7 * 86400
SHORTEST_LIFETIME = 60


@dataclass(frozen=True)
class Group:
    """Nodes that share a zone, and fail over together."""

    region: str | None
    """Set where the pool is spread."""
    nodes: list[str]
    sites: list[Site]


@dataclass(frozen=True)
class PoolPlacement:
    name: str
    spec: PoolSpec
    groups: list[Group]
    notes: list[str] = field(default_factory=list)

    def label_of(self, group: Group) -> str:
        """For tags and physical names."""
        return label(f"{self.name}-{group.region}" if group.region else self.name)

    @property
    def gpus_per_node(self) -> int | None:
        """Those of the first choice. None is all that each ssh host has."""
        if self.machines:
            return int(self.machines[0].gpus)
        return self.spec.gpus_per_node if self.spec.cloud == "ssh" else wanted_gpus(self.spec)

    @property
    def machines(self) -> list[Machine]:
        return list({site.machine.name: site.machine for g in self.groups for site in g.sites}.values())

    @property
    def most_usd_per_hour(self) -> float | None:
        """At ceiling prices, wherever failover takes it."""
        if not all(machine.usd_per_hour for machine in self.machines):
            return None
        total = 0.0
        for group in self.groups:
            prices = [ceiling_usd_per_hour(site.machine, site.region, self.spec.disk) or 0 for site in group.sites]
            total += max(prices, default=0) * len(group.nodes)
        return total


@dataclass(frozen=True)
class Placement:
    spec: ClusterSpec
    pools: list[PoolPlacement]

    @property
    def most_usd_per_hour(self) -> float:
        """Of the pools that have a price."""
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

    @property
    def backstop(self) -> float:
        """Seconds until the cloud ends a node that cannot renew its backstop, with room to extend."""
        if self.lifetime == NEVER:
            return BACKSTOP_WITH_NO_LIMIT
        return min(max(2 * self.lifetime, self.lifetime + 86400), GCP_LONGEST_RUN)


def _place_pool(name: str, pool: PoolSpec) -> PoolPlacement:
    nodes = [node_name(name, which) for which in pool.hosts or range(pool.nodes)]
    if pool.cloud not in CLOUDS:
        return PoolPlacement(name, pool, [Group(None, nodes, [])], check_image(pool.image, pool.gpu, None))
    choices = machine_choices(pool)
    regions = regions_of(pool, choices)
    if pool.placement == "spread":
        groups = [
            Group(region, nodes[index :: len(regions)], sites_in(pool, choices, [region]))
            for index, region in enumerate(regions)
        ]
    else:
        groups = [Group(None, nodes, sites_in(pool, choices, regions))]
    placed = PoolPlacement(name, pool, [group for group in groups if group.nodes])
    for machine in placed.machines:
        placed.notes.extend(check_image(pool.image, machine.gpu, pool))
        if machine.caveat:
            placed.notes.append(f"{machine.name} is {machine.caveat}.")
        ending = f"GCP ends the {machine.gpu} on {machine.ends}, running nodes included. Use `gpu: {SUCCESSOR}`."
        if machine.ends and ending not in placed.notes:
            placed.notes.append(ending)
        if 0 < wanted_gpus(pool) < machine.gpus:
            placed.notes.append(f"{machine.name} is the smallest that fits, and has {count(int(machine.gpus), 'GPU')}.")
    return placed


def place(spec: ClusterSpec) -> Placement:
    pools = []
    for name, pool in spec.pools.items():
        try:
            pools.append(_place_pool(name, pool))
        except BadField as problem:
            raise spec.refusal(str(problem), "pools", name, *problem.place) from None
        if spec.budget and pools[-1].most_usd_per_hour is None:
            raise spec.refusal(f"needs known prices, and pool {name} has none. Use ttl instead", "budget")
        scheme = {"aws": "gs://", "gcp": "s3://"}.get(pool.cloud)
        if scheme and spec.storage.startswith(scheme):
            raise spec.refusal(f"{spec.storage} is out of reach of pool {name} on {pool.cloud}. Use auto", "storage")
    names = collections.Counter(name for pool in pools for group in pool.groups for name in group.nodes)
    if (twice := names.most_common(1)[0])[1] > 1:
        raise spec.refusal(f"have two nodes called {twice[0]}. List each host once, or rename a pool", "pools")
    placement = Placement(spec, pools)
    _check_budget(placement)
    return placement


def _check_budget(placement: Placement) -> None:
    budget, rate = placement.spec.budget, placement.most_usd_per_hour
    least = math.ceil(rate * (OVERHEAD_SECONDS + SHORTEST_LIFETIME) / 36) / 100
    if budget and budget < least:
        overhead = show_duration(OVERHEAD_SECONDS)
        problem = f"{budget:g} does not cover the {overhead} that the nodes may take to boot and to save"
        raise placement.spec.refusal(f"{problem}. Use {least:.2f} or more", "budget")


def _stand_in(pool: PoolPlacement) -> PoolSpec:
    return PoolSpec(
        nodes=pool.spec.nodes,
        gpu=pool.machines[0].gpu if pool.machines else pool.spec.gpu,
        gpus_per_node=1 if pool.gpus_per_node is None else pool.gpus_per_node,
        image=pool.spec.image and ImageSpec(env=pool.spec.image.env),
    )


def rehearsal_of(spec: ClusterSpec) -> ClusterSpec:
    """The same shape on this machine, in the caller's own environment."""
    pools = {}
    for pool in place(spec).pools:
        asked = pool.spec
        if asked.nodes > MAX_LOCAL_NODES:
            problem = f"{asked.nodes} are too many to rehearse on one machine. Try it with {MAX_LOCAL_NODES}"
            raise spec.refusal(problem, "pools", pool.name, "nodes")
        pools[pool.name] = asked if asked.cloud == "local" else _stand_in(pool)
    return ClusterSpec(pools=pools, ttl=spec.ttl, idle_timeout=spec.idle_timeout)
