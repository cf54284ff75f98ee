"""A node's ceiling price: what a budget counts for it, and what it surely costs no more than."""

from __future__ import annotations

from gpupool.catalog.machine import Machine

OVERHEAD_SECONDS = 1200
"""How long a node may bill outside its lifetime: while it boots, while it saves, and until its backstop acts."""
# The catalog's list prices are those of these regions, which are the cheapest.
_AT_LIST_PRICE = ("us-east-1", "us-east-2", "us-west-2", "us-central1", "us-east1", "us-west1", "us-south1")
_NORTH_AMERICA_AND_EUROPE = ("us-", "ca-", "eu-", "northamerica-", "europe-")
DISK_USD_PER_GB_MONTH = 0.17
ADDRESS_AND_THROUGHPUT_USD_PER_HOUR = 0.03
HOURS_A_MONTH = 730


def regional_factor(region: str) -> float:
    """No less than a region's prices over the list prices. On GCP the highest are 1.38 and 1.6."""
    if region in _AT_LIST_PRICE:
        return 1.0
    return 1.45 if region.startswith(_NORTH_AMERICA_AND_EUROPE) else 1.75


def ceiling_usd_per_hour(machine: Machine, region: str, disk_gb: float) -> float | None:
    """None where the machine has no list price. Spot never costs more than on demand, so it counts the same."""
    if not machine.usd_per_hour:
        return None
    disk = disk_gb * DISK_USD_PER_GB_MONTH / HOURS_A_MONTH
    return (machine.usd_per_hour + disk) * regional_factor(region) + ADDRESS_AND_THROUGHPUT_USD_PER_HOUR
