"""What a definition comes to: machines, cost, and what `up` would change."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpupool.catalog.kinds import cloud_of
from gpupool.catalog.machine import Machine
from gpupool.catalog.prices import current_price
from gpupool.clouds.location import Location, offer_key
from gpupool.clouds.names import group_name
from gpupool.placement import FailoverGroup, Offer, Placement, PoolPlacement
from gpupool.placement.ceiling import ADDRESS_USD_PER_HOUR
from gpupool.placement.machines import named_machine
from gpupool.protocol.ledger import OVERHEAD_SECONDS
from gpupool.spec import PoolSpec
from gpupool.stack import plan_text
from gpupool.stack.plan_data import BakedImageData, ChangeData, GroupData, HeadData, PlanData, PoolData
from gpupool.stack.plan_volumes import PlannedVolumes
from gpupool.util.units import finite

if TYPE_CHECKING:
    from gpupool.protocol.inventory import Inventory
    from gpupool.stack.engine.outcome import ResourceStep


def _network_note(pool: PoolSpec, machine: Machine, nodes: int, clustered: bool) -> str | None:
    """Where a job on several nodes gets less than the machine is known for."""
    if nodes == 1:
        return None
    for prefixes, note in cloud_of(machine.cloud).network_notes.items():
        if machine.name.startswith(prefixes):
            return note
    if machine.efa_interfaces and not clustered:
        return "between nodes NCCL uses TCP, as the pool began with one node: for EFA, bring it down and up again"
    if machine.efa_interfaces and pool.image and pool.image.container:
        return "EFA needs a container with CUDA that is based on Ubuntu or has aws-ofi-nccl: in others NCCL uses TCP"
    return None


def _total(amounts: list[float | None]) -> float | None:
    """The sum, or None if any amount is unknown."""
    return None if None in amounts else sum(filter(None, amounts))


@dataclass(repr=False)
class Plan:
    """A stack's machines, their cost and what `up` would change. It prints as text, and `to_data` has the facts."""

    name: str
    placement: Placement
    steps: list[ResourceStep] | None = None
    """Pulumi's diff. None in an offline plan."""
    locations: dict[str, Location] = field(default_factory=dict)
    """Where each group is or would go, by group name. Empty in an offline plan."""
    volumes: PlannedVolumes = field(default_factory=PlannedVolumes)
    """Where each volume lives. An offline plan does not know the end of the name of their bucket."""
    images: dict[str, BakedImageData] = field(default_factory=dict)
    """The baked image of each group that has one, by group name."""
    checks: dict[str, list[str]] = field(default_factory=dict)
    """What those who have the machines say of each pool, by its name. Empty in an offline plan."""
    earlier_users: dict[str, list[str]] = field(default_factory=dict)
    """The public keys that the stack lets in now, by their holder's name."""
    inventory: Inventory | None = None
    """What the stack's would be, without its keys. None unless all of it is known beforehand."""

    @property
    def locked_out(self) -> list[str]:
        """The people who would lose a key."""
        staying = set(self.placement.spec.user_keys)
        return [name for name, keys in self.earlier_users.items() if not staying.issuperset(keys)]

    @property
    def changes(self) -> list[ResourceStep]:
        """The steps that would create, update, replace or delete a resource."""
        return [step for step in self.steps or [] if step.op in ("create", "update", "replace", "delete")]

    def nodes_to(self, *ops: str) -> list[str]:
        """The nodes that would meet one of these operations, such as `create`."""
        return [step.node for step in self.changes if step.op in ops and step.is_node]

    @property
    def doomed_nodes(self) -> list[str]:
        """The nodes that would be replaced or deleted, and so lose their disks."""
        return self.nodes_to("replace", "delete")

    @property
    def first_region(self) -> str | None:
        """The region of the first group on a cloud, where a new volumes' bucket goes. None if there is none."""
        regions = (self.offer_of(pool, pool.groups[0]).region for pool in self.placement.pools if pool.machines)
        return next(regions, None)

    def offer_of(self, pool: PoolPlacement, group: FailoverGroup) -> Offer:
        """The machine and the zone that a group has or would get."""
        location = self.locations.get(group_name(pool.name, group.region))
        if not location:
            return group.offers[0]
        if group is pool.launched:
            # The location is its head's.
            return next(offer for offer in group.offers if offer.region == location.region)
        keyed = [offer.machine for offer in group.offers if offer_key(pool.spec, offer) == location.key]
        machine = keyed[0] if keyed else named_machine(pool.spec, location.machine_type)
        return Offer(machine, location.capacity, location.region, location.zone)

    def _is_clustered(self, pool: PoolPlacement, group: FailoverGroup) -> bool:
        """Whether a group gets EFA where its machines have it. That is settled by its size when it is first made."""
        location = self.locations.get(group_name(pool.name, group.region))
        if location is None or location.clustered is None or pool.launched:
            return len(group.nodes) > 1
        return location.clustered

    def _group(self, pool: PoolPlacement, group: FailoverGroup) -> GroupData:
        offer = self.offer_of(pool, group)
        clustered = self._is_clustered(pool, group)
        spot = current_price(offer.machine, offer.region, spot=True)
        price = spot if offer.capacity == "spot" and spot.usd else current_price(offer.machine, offer.region)
        offers = [each for each in group.offers if not pool.launched or each.region == offer.region]
        fallbacks = [f"{each.machine.name} {each.capacity} in {each.region}" for each in offers]
        zones = [each.zone for each in group.offers if each.zone and each.region == offer.region]
        return {
            "nodes": len(group.nodes),
            "machine_type": offer.machine.name,
            **offer.machine.hardware(efa=clustered),
            "network_note": _network_note(pool.spec, offer.machine, len(group.nodes), clustered),
            "capacity": offer.capacity,
            "region": offer.region,
            "zone": offer.zone,
            "usd_per_hour": price.usd and price.usd * len(group.nodes),
            "estimate": price.estimate,
            "spot_unknown": offer.capacity == "spot" and not spot.usd,
            "fallbacks": list(dict.fromkeys(fallbacks)),
            "zones": list(dict.fromkeys(zones)),
            "baked_image": self.images.get(group_name(pool.name, group.region)),
        }

    def _most_usd(self, pool: PoolPlacement, hourly: float | None) -> float | None:
        """The most that a pool can cost. None if its price is unknown, or nothing limits it."""
        if hourly is None or pool.most_usd_per_hour is None:
            return None
        dearest = max(hourly, pool.most_usd_per_hour)
        if dearest == 0:
            return 0
        # A reservation that the stack makes bills to its own end, with or without nodes.
        seconds = max(self.placement.lifetime + OVERHEAD_SECONDS, self.placement.reserved_seconds(pool.spec))
        return finite(dearest * (seconds / 3600))

    def _head(self, pool: PoolPlacement) -> HeadData:
        offer = self.offer_of(pool, pool.groups[0])
        price = current_price(offer.machine, offer.region).usd or 0
        return {
            "machine_type": offer.machine.name,
            "region": offer.region,
            "other_regions": list(
                dict.fromkeys(each.region for each in pool.groups[0].offers if each.region != offer.region)
            ),
            "addresses": pool.waiting_addresses,
            "usd_per_hour": price + pool.waiting_addresses * ADDRESS_USD_PER_HOUR,
        }

    def _pool(self, pool: PoolPlacement) -> PoolData:
        groups = [self._group(pool, group) for group in pool.working_groups if group.offers]
        hourly = idle = _total([group["usd_per_hour"] for group in groups])
        head = self._head(pool) if pool.launched else None
        if head:
            node = None if hourly is None else hourly / pool.spec.size
            idle = _total([head["usd_per_hour"], node and node * pool.spec.nodes if pool.spec.nodes else 0])
            hourly = _total([head["usd_per_hour"], hourly])
        return {
            "name": pool.name,
            "cloud": pool.spec.cloud,
            "nodes": pool.spec.nodes,
            "max_nodes": pool.spec.max_nodes,
            "gpus_per_node": pool.gpus_per_node,
            "groups": groups,
            "head": head,
            "idle_usd_per_hour": idle,
            "usd_per_hour": hourly,
            "most_usd": self._most_usd(pool, hourly),
            "reserved_seconds": self.placement.reserved_seconds(pool.spec) or None,
            "notes": [*self.checks.get(pool.name, []), *pool.notes],
        }

    def to_data(self) -> PlanData:
        """The plan as plain data, as `gpupool plan --json` prints it."""
        pools = [self._pool(pool) for pool in self.placement.pools]
        changes = [ChangeData(op=step.op, type=step.type, name=step.name) for step in self.changes]
        return {
            "stack": self.name,
            "pools": pools,
            "volumes": self.volumes.to_data(self.placement, pools),
            "users": list(self.placement.spec.users),
            "locked_out": self.locked_out,
            "idle_usd_per_hour": _total([pool["idle_usd_per_hour"] for pool in pools]),
            "usd_per_hour": _total([pool["usd_per_hour"] for pool in pools]),
            "most_usd": _total([pool["most_usd"] for pool in pools]),
            "lifetime_seconds": finite(self.placement.lifetime),
            "changes": None if self.steps is None else changes,
        }

    @property
    def usd_per_hour(self) -> float | None:
        """What the whole stack costs an hour, with every pool full. None is unknown."""
        return self.to_data()["usd_per_hour"]

    def __str__(self) -> str:
        return plan_text.as_text(self.placement, self.to_data(), None if self.steps is None else self.changes)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return plan_text.as_html(str(self))
