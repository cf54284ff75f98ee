"""The places where a pool may run, in the order that failover tries them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpupool.catalog.gcp import reserved_only_ahead
from gpupool.catalog.machine import Machine
from gpupool.catalog.regions import (
    CITIES,
    DEFAULT_REGIONS,
    REGION_PATTERNS,
    known_regions,
    region_of_zone,
    resolve_region,
)
from gpupool.errors import suggest
from gpupool.placement.machines import describe_need, fitting_machines, named_machine
from gpupool.spec import PoolSpec
from gpupool.spec.model import BadField


@dataclass(frozen=True)
class Site:
    machine: Machine
    capacity: str
    region: str
    zone: str | None
    """None leaves it to the cloud: to its offer, the reservation or the subnet."""

    def __str__(self) -> str:
        return f"{self.machine.name} {self.capacity} in {self.zone or self.region}"


def machine_choices(pool: PoolSpec) -> list[list[Machine]]:
    """One list for each turn of failover. Of each, a region takes the first machine that it sells."""
    if pool.machine_type:
        return [[named_machine(pool, name)] for name in (pool.machine_type, *pool.fallback_machine_types)]
    return [fitting_machines(pool)]


def regions_of(pool: PoolSpec, choices: list[list[Machine]]) -> list[str]:
    regions = [resolve_region(pool.cloud, name) for name in pool.regions]
    for name in regions:
        if not re.fullmatch(REGION_PATTERNS[pool.cloud], name):
            near = suggest(name, [*known_regions(pool.cloud), *CITIES])
            raise BadField(f"{name!r} is not a region of {pool.cloud}, or a city code. {near}", "regions")
    for zone in pool.zones:
        if not (region := region_of_zone(pool.cloud, zone)):
            example = "us-east-1a or use1-az4" if pool.cloud == "aws" else "us-central1-a"
            raise BadField(f"{zone!r} is not a zone of {pool.cloud}. Write it like {example}", "zones")
        regions.append(region)
    default, sold = DEFAULT_REGIONS[pool.cloud], choices[0][0].zones
    if not regions and sold and default not in sold:
        default = min(sold, key=lambda region: (not region.startswith("us-"), region))
    return list(dict.fromkeys(regions)) or [default]


def _zones(pool: PoolSpec, machine: Machine, capacity: str, region: str) -> list[str | None]:
    sold = machine.zones.get(region, ())
    if machine.zones and region not in machine.zones:
        return []
    if pool.zones:
        here = [zone for zone in pool.zones if region_of_zone(pool.cloud, zone) == region]
        return [zone for zone in here if "-az" not in zone or not sold or zone in sold]
    decided = pool.subnet or (capacity == "reserved" and pool.reservation != "create")
    return [None] if decided or not sold else [*sold]


def sites_in(pool: PoolSpec, choices: list[list[Machine]], regions: list[str]) -> list[Site]:
    sites: list[Site] = []
    need = pool.machine_type or describe_need(pool)
    for capacity in pool.capacity:
        offered = [[machine for machine in choice if capacity in machine.capacities] for choice in choices]
        if not any(offered):
            kinds = " or ".join(kind for kind in choices[0][0].capacities if kind != "capacity-block")
            raise BadField(f"{pool.cloud} does not sell {need} as {capacity}. Use {kinds}", "capacity")
        if capacity == "reserved" and pool.reservation == "create" and pool.cloud == "gcp":
            offered = [[machine for machine in choice if not reserved_only_ahead(machine.name)] for choice in offered]
            if not any(offered):
                raise BadField(
                    f"cannot be `create` for {need}, which GCP reserves only ahead of time. Ask for a future "
                    "reservation and name it here, or use `capacity: spot`",
                    "reservation",
                )
        for choice in offered:
            for region in regions:
                machine = next((each for each in choice if _zones(pool, each, capacity, region)), None)
                if machine:
                    zones = _zones(pool, machine, capacity, region)
                    sites += [Site(machine, capacity, region, zone) for zone in zones]
    for region in regions:
        if not any(site.region == region for site in sites):
            sold = sorted({region for choice in choices for machine in choice for region in machine.zones})
            asked = next((name for name in pool.regions if resolve_region(pool.cloud, name) == region), region)
            where = region if asked == region else f"{asked} ({region})"
            if region in sold:
                having = " ".join(choices[0][0].zones.get(region, ()))
                raise BadField(f"these zones of {region} have no {need}. These do: {having}", "zones")
            field = "zones" if pool.zones else "regions"
            raise BadField(f"{where} has no {need}. These do: {', '.join(sold)}", field)
    return sites
