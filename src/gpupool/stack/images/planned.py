"""What a plan says of a baked image: whether it exists, and what making and keeping it cost."""

from __future__ import annotations

import dataclasses

from gpupool.clouds.images import USD_PER_GB_MONTH
from gpupool.clouds.names import group_name
from gpupool.spec.pool import BAKED_DISK_GB
from gpupool.stack.images.baking import RegionalImage
from gpupool.stack.images.builder import most_usd
from gpupool.stack.plan import Plan
from gpupool.stack.plan_data import BakedImageData


def with_images(plan: Plan, offline: bool) -> Plan:
    """The plan with the image of each group that bakes. Unless `offline`, the accounts are asked for them."""
    images = {}
    for pool in plan.placement.pools:
        for group in pool.working_groups if pool.spec.bake else []:
            offer = plan.offer_of(pool, group)
            image = RegionalImage.at(plan.placement, pool, offer.machine.name, offer.region)
            images[group_name(pool.name, group.region)] = _describe(image, offline)
    return dataclasses.replace(plan, images=images)


def _describe(image: RegionalImage, offline: bool) -> BakedImageData:
    builder = image.builder
    machine = builder.pools[0].machines[0]
    data: BakedImageData = {
        "name": image.blueprint.name,
        "state": "unknown" if offline else "missing",
        "copied_from": None,
        "builder": machine.name,
        "builder_usd_per_hour": machine.usd_per_hour,
        "most_usd_to_bake": most_usd(builder),
        "size": None,
        "usd_per_month": BAKED_DISK_GB * USD_PER_GB_MONTH["machine"],
        "skipped_steps": image.blueprint.contents,
        "left_out": image.blueprint.left_out,
    }
    if offline:
        return data
    found = image.here()
    if found and found.state != "failed":
        data["state"] = "exists" if found.state == "ready" else "pending"
    elif found := image.elsewhere():
        data["state"] = "elsewhere"
        data["copied_from"] = found.region
    if found and found.usd_per_month is not None:
        data["size"] = found.size
        data["usd_per_month"] = found.usd_per_month
    return data
