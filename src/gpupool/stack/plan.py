"""What a definition comes to: machines, cost, and what `up` would change."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gpupool.catalog.machine import Machine
from gpupool.catalog.prices import current_price
from gpupool.clouds.contract import Landing, group_name, site_key
from gpupool.placement import Group, Placement, PoolPlacement, Site
from gpupool.placement.ceiling import OVERHEAD_SECONDS
from gpupool.placement.machines import named_machine
from gpupool.spec import PoolSpec
from gpupool.stack import plan_text
from gpupool.units import finite

if TYPE_CHECKING:
    from gpupool.stack.outcome import Step


def _network_note(pool: PoolSpec, machine: Machine, nodes: int, clustered: bool) -> str | None:
    """Where a job on several nodes gets less than the machine is known for."""
    if nodes == 1:
        return None
    if machine.cloud == "gcp" and machine.name.startswith(("a3-", "a4")):
        return "between nodes NCCL uses TCP on one network card: GPUDirect (TCPX, TCPXO, RDMA) is not set up"
    if machine.efa_interfaces and not clustered:
        return "between nodes NCCL uses TCP, as the pool began with one node: for EFA, bring it down and up again"
    if machine.efa_interfaces and pool.image and pool.image.container:
        return "EFA needs a container with CUDA that is based on Ubuntu or has aws-ofi-nccl: in others NCCL uses TCP"
    return None


@dataclass(repr=False)
class Plan:
    """What `Stack.plan` returns. It prints as text, and `to_data` has the same facts."""

    name: str
    placement: Placement
    steps: list[Step] | None = None
    """Pulumi's diff. None in an offline plan."""
    landings: dict[str, Landing] = field(default_factory=dict)

    @property
    def changes(self) -> list[Step]:
        return [step for step in self.steps or [] if step.op in ("create", "update", "replace", "delete")]

    def nodes_to(self, *ops: str) -> list[str]:
        return [step.node for step in self.changes if step.op in ops and step.is_node]

    @property
    def doomed_nodes(self) -> list[str]:
        return self.nodes_to("replace", "delete")

    def _site(self, pool: PoolPlacement, group: Group) -> Site:
        if not (landing := self.landings.get(group_name(pool.name, group.region))):
            return group.sites[0]
        keyed = [site.machine for site in group.sites if site_key(pool.spec, site) == landing.key]
        machine = keyed[0] if keyed else named_machine(pool.spec, landing.machine_type)
        return Site(machine, landing.capacity, landing.region, landing.zone)

    def _is_clustered(self, pool: PoolPlacement, group: Group) -> bool:
        """Whether a group gets EFA where its machines have it. That is settled by its size when it is first made."""
        landing = self.landings.get(group_name(pool.name, group.region))
        return len(group.nodes) > 1 if landing is None or landing.clustered is None else landing.clustered

    def _group(self, pool: PoolPlacement, group: Group) -> dict[str, Any]:
        site, clustered = self._site(pool, group), self._is_clustered(pool, group)
        listed, spot = current_price(site.machine, site.region), current_price(site.machine, site.region, spot=True)
        price = spot if site.capacity == "spot" and spot.usd else listed
        return {
            "nodes": len(group.nodes),
            "machine_type": site.machine.name,
            **{key: value for key, value in site.machine.describe().items() if key not in ("regions", "note")},
            "interconnect": site.machine.interconnect_with(efa=clustered),
            "network_note": _network_note(pool.spec, site.machine, len(group.nodes), clustered),
            **{"capacity": site.capacity, "region": site.region, "zone": site.zone},
            "usd_per_hour": price.usd and price.usd * len(group.nodes),
            "estimate": price.estimate,
            "spot_unknown": site.capacity == "spot" and not spot.usd,
            "fallbacks": [
                *dict.fromkeys(f"{each.machine.name} {each.capacity} in {each.region}" for each in group.sites)
            ],
            "zones": [*dict.fromkeys(each.zone for each in group.sites if each.zone and each.region == site.region)],
        }

    def _pool(self, pool: PoolPlacement) -> dict[str, Any]:
        groups = [self._group(pool, group) for group in pool.groups if group.sites]
        prices = [group["usd_per_hour"] for group in groups]
        hourly = None if None in prices else sum(prices)
        dearest = None if hourly is None or pool.most_usd_per_hour is None else max(hourly, pool.most_usd_per_hour)
        # A reservation that the stack makes bills to its own end, with or without nodes.
        reserved = self.placement.reserved_seconds(pool.spec)
        hours = finite(max(self.placement.lifetime + OVERHEAD_SECONDS, reserved) / 3600)
        return {
            "name": pool.name,
            "cloud": pool.spec.cloud,
            "nodes": pool.spec.nodes,
            "gpus_per_node": pool.gpus_per_node,
            "groups": groups,
            "usd_per_hour": hourly,
            "most_usd": 0 if dearest == 0 else dearest and hours and dearest * hours,
            "reserved_seconds": reserved or None,
            "notes": pool.notes,
        }

    def to_data(self) -> dict[str, Any]:
        pools = [self._pool(pool) for pool in self.placement.pools]
        totals = {key: [pool[key] for pool in pools] for key in ("usd_per_hour", "most_usd")}
        return {
            "stack": self.name,
            "pools": pools,
            **{key: None if None in amounts else sum(amounts) for key, amounts in totals.items()},
            "lifetime_seconds": finite(self.placement.lifetime),
            "changes": None if self.steps is None else [vars(step) for step in self.changes],
        }

    @property
    def usd_per_hour(self) -> float | None:
        return self.to_data()["usd_per_hour"]

    def __str__(self) -> str:
        return plan_text.as_text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return plan_text.as_html(self)
