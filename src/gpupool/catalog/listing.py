"""The catalog as users browse it."""

from __future__ import annotations

from gpupool.catalog.gpus import canonical_gpu, is_kind
from gpupool.catalog.kinds import DEFAULT_CLOUD, cloud_of
from gpupool.catalog.machine import Hardware, Machine
from gpupool.catalog.prices import current_price
from gpupool.catalog.regions import resolve_region
from gpupool.errors import argument


class InstanceType(Hardware):
    """One machine type in a listing. Prices are USD an hour, and None is unknown."""

    regions: list[str]
    note: str | None
    usd_per_hour: float | None
    estimate: bool
    """The price is another region's."""
    spot_usd_per_hour: float | None


def list_instance_types(
    backend: str = DEFAULT_CLOUD, gpus: int | None = None, gpu_type: str | None = None, region: str | None = None
) -> dict[str, InstanceType]:
    """List a cloud's GPU machine types by name, cheapest first, with their hardware and prices. It needs no account.

    A type that can take several sets of GPUs is shown with the cheapest set that matches.

    Args:
        backend: The cloud, as in a pool's `cloud` key.
        gpus: Only machines with exactly this many GPUs. 0 lists those with none.
        gpu_type: Only machines with this GPU, such as `"h100"`.
        region: Only machines that this region sells, at its prices. A city code such as `"iad"` works too.
    """
    cloud = cloud_of(backend.lower())
    with argument(f"gpu_type {gpu_type!r}"):
        kind = gpu_type and canonical_gpu(gpu_type)
    region = region and resolve_region(cloud.name, region.lower())
    listing: dict[str, InstanceType] = {}
    for machine in cloud.machines():
        has_count = machine.gpus > 0 if gpus is None else machine.gpus == gpus
        has_gpu = not kind or is_kind(machine.gpu, kind)
        is_sold = not region or region in machine.zones
        if has_count and has_gpu and is_sold:
            listing.setdefault(machine.name, _describe(machine, region or machine.price_region))
    return listing


def _describe(machine: Machine, region: str) -> InstanceType:
    price = current_price(machine, region)
    return {
        **machine.hardware(),
        "regions": sorted(machine.zones),
        "note": machine.note,
        "usd_per_hour": price.usd,
        "estimate": price.estimate,
        "spot_usd_per_hour": current_price(machine, region, spot=True).usd,
    }
