"""A node's ceiling price: what a budget counts for it, and what it surely costs no more than."""

from __future__ import annotations

from gpupool.catalog.kinds import CloudKind, cloud_of
from gpupool.catalog.machine import Machine

DISK_USD_PER_GB_MONTH = 0.17
ADDRESS_AND_THROUGHPUT_USD_PER_HOUR = 0.03
ADDRESS_USD_PER_HOUR = 0.005
HOURS_A_MONTH = 730
HEAD_DISK_GB = 30


def _regional_factor(cloud: CloudKind, region: str) -> float:
    """A bound on a region's prices over the list prices. The highest that are known are 1.38 and 1.6."""
    if region in cloud.list_price_regions:
        return 1.0
    return 1.45 if region.startswith(cloud.mid_price_regions) else 1.75


def ceiling_usd_per_hour(machine: Machine, region: str, disk_gb: float) -> float | None:
    """A node's ceiling price, or None where its machine has no list price. Spot counts as on demand."""
    if not machine.usd_per_hour:
        return None
    disk = disk_gb * DISK_USD_PER_GB_MONTH / HOURS_A_MONTH
    factor = _regional_factor(cloud_of(machine.cloud), region)
    return (machine.usd_per_hour + disk) * factor + ADDRESS_AND_THROUGHPUT_USD_PER_HOUR


def head_ceiling_usd_per_hour(cloud: CloudKind, region: str, addresses: int) -> float:
    """The ceiling price of a pool's head, with so many addresses that wait for its nodes."""
    machine = ceiling_usd_per_hour(cloud.head_machine, region, HEAD_DISK_GB) or 0
    return machine + cloud.head_burst_usd_per_hour + addresses * ADDRESS_USD_PER_HOUR
