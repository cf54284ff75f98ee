"""Lists the offers that fit a pool, in the order that failover tries them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpupool.catalog.kinds import cloud_of
from gpupool.catalog.machine import Machine
from gpupool.catalog.regions import known_regions, region_in_name, region_of_zone, resolve_region
from gpupool.errors import suggest
from gpupool.placement.machines import describe_need, fitting_machines, named_machine
from gpupool.spec import PoolSpec
from gpupool.spec.model import BadField
from gpupool.util.units import any_of


@dataclass(frozen=True)
class Offer:
    """A machine type that a cloud sells as one kind of capacity, in one region or zone."""

    machine: Machine
    capacity: str
    region: str
    zone: str | None
    """None leaves it to the cloud: to its offer, the reservation or the subnet."""

    def __str__(self) -> str:
        return f"{self.machine.name} {self.capacity} in {self.zone or self.region}"


def machine_choices(pool: PoolSpec) -> list[list[Machine]]:
    """The machines that a pool may use, one list for each turn of failover. A region takes the first that it sells."""
    if pool.machine_type:
        return [[named_machine(pool, name)] for name in (pool.machine_type, *pool.fallback_machine_types)]
    return [fitting_machines(pool)]


def regions_of(pool: PoolSpec, choices: list[list[Machine]]) -> list[str]:
    """The regions that a pool may run in, in order of preference."""
    cloud = cloud_of(pool.cloud)
    regions = [resolve_region(pool.cloud, name) for name in pool.regions]
    for name in regions:
        if not re.fullmatch(cloud.region_pattern, name):
            near = suggest(name, [*known_regions(pool.cloud), *cloud.cities])
            raise BadField(f"{name!r} is not a region of {pool.cloud}, or a city code. {near}", "regions")
    for zone in pool.zones:
        region = region_of_zone(pool.cloud, zone)
        if not region:
            raise BadField(f"{zone!r} is not a zone of {pool.cloud}. Write it like {cloud.zone_example}", "zones")
        regions.append(region)
    default = cloud.default_region
    sold = choices[0][0].zones
    if not regions and sold and default not in sold:
        default = min(sold, key=lambda region: (not region.startswith("us-"), region))
    return list(dict.fromkeys(regions)) or [default]


def _zones(pool: PoolSpec, machine: Machine, capacity: str, region: str) -> list[str | None]:
    sold = machine.zones.get(region, ())
    if machine.zones and region not in machine.zones:
        return []
    if pool.zones:
        here = [zone for zone in pool.zones if region_of_zone(pool.cloud, zone) == region]
        # The catalog lists zones by id, so only the cloud can say whether a named one sells the machine.
        return [zone for zone in here if region_in_name(pool.cloud, zone) or not sold or zone in sold]
    decided = pool.subnet or (capacity == "reserved" and pool.reservation != "create")
    return [None] if decided or not sold else [*sold]


def _offered(pool: PoolSpec, choices: list[list[Machine]], capacity: str) -> list[list[Machine]]:
    """The choices, each cut down to the machines that are sold as this kind of capacity."""
    cloud = cloud_of(pool.cloud)
    need = pool.machine_type or describe_need(pool)
    offered = [[machine for machine in choice if capacity in machine.capacities] for choice in choices]
    if not any(offered):
        kinds = any_of(kind for kind in choices[0][0].capacities if kind != "capacity-block")
        raise BadField(f"{pool.cloud} does not sell {need} as {capacity}. Use {kinds}", "capacity")
    if capacity == "reserved" and pool.reservation == "create":
        ahead = cloud.reserved_ahead_types
        offered = [[machine for machine in choice if not machine.name.startswith(ahead)] for choice in offered]
        if not any(offered):
            raise BadField(
                f"cannot be `create` for {need}, which {cloud.title} reserves only ahead of time. Ask for a future "
                "reservation and name it here, or use `capacity: spot`",
                "reservation",
            )
    return offered


def _not_sold_in(region: str, pool: PoolSpec, choices: list[list[Machine]]) -> BadField:
    """The error for a region in which the pool has no offer."""
    need = pool.machine_type or describe_need(pool)
    selling = sorted({name for choice in choices for machine in choice for name in machine.zones})
    if region in selling:
        having = " ".join(choices[0][0].zones.get(region, ()))
        return BadField(f"these zones of {region} have no {need}. These do: {having}", "zones")
    asked = next((name for name in pool.regions if resolve_region(pool.cloud, name) == region), region)
    where = region if asked == region else f"{asked} ({region})"
    return BadField(f"{where} has no {need}. These do: {', '.join(selling)}", "zones" if pool.zones else "regions")


def offers_in(pool: PoolSpec, choices: list[list[Machine]], regions: list[str]) -> list[Offer]:
    """A pool's offers in these regions: by kind of capacity, then machine, then region, then zone."""
    offers: list[Offer] = []
    for capacity in pool.capacity:
        for choice in _offered(pool, choices, capacity):
            for region in regions:
                machine = next((each for each in choice if _zones(pool, each, capacity, region)), None)
                if machine:
                    zones = _zones(pool, machine, capacity, region)
                    offers += [Offer(machine, capacity, region, zone) for zone in zones]
    for region in regions:
        if not any(offer.region == region for offer in offers):
            raise _not_sold_in(region, pool, choices)
    return offers


def head_offers(pool: PoolSpec, offers: list[Offer]) -> list[Offer]:
    """Where the head of a pool with these offers may go: to their regions, in their order."""
    machine = cloud_of(pool.cloud).head_machine
    places = dict.fromkeys((offer.region, offer.zone if pool.zones else None) for offer in offers)
    return [Offer(machine, "on-demand", region, zone) for region, zone in places]
