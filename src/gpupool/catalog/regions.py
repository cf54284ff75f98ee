"""Regions, their zones, and the cities that they are near."""

from __future__ import annotations

import functools
import re

from gpupool.catalog.kinds import cloud_of


def resolve_region(cloud: str, name: str) -> str:
    """The region nearest to a city's airport code. Any other name is returned as it is."""
    return cloud_of(cloud).cities.get(name, name)


def known_regions(cloud: str) -> list[str]:
    """The regions in which the catalog has a machine."""
    return sorted({region for machine in cloud_of(cloud).machines() for region in machine.zones})


def region_in_name(cloud: str, zone: str) -> str | None:
    """The region that a zone's name starts with. None for a zone's id, which does not spell it out."""
    match = re.fullmatch(f"({cloud_of(cloud).region_pattern})-?[a-z]", zone)
    return match[1] if match else None


@functools.cache
def region_of_zone(cloud: str, zone: str) -> str | None:
    """The region of a zone, given by its name, which may differ between accounts, or by its id, which does not."""
    if region := region_in_name(cloud, zone):
        return region
    for machine in cloud_of(cloud).machines():
        for region, ids in machine.zones.items():
            if zone in ids:
                return region
    return None
