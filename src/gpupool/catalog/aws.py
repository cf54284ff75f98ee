"""The facts about AWS: its machines, prices and regions.

`scripts/generate_aws_catalog.py` writes the machines' hardware and zones to aws.json.
Prices are USD an hour for Linux on demand in us-east-1 on 2026-07-20, as listed by
aws/karpenter-provider-aws at 1d927085. Those of p3, m6i and t3 are AWS's long-standing list prices.
p5e is sold through Capacity Blocks, so it has their rate of January 2026, which counts as an estimate everywhere.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from gpupool.catalog.gpus import canonical_gpu
from gpupool.catalog.machine import Machine, cheapest_first
from gpupool.catalog.traits import CLOUD_KEYS, CloudKind

_CITIES = {
    "ams": "eu-central-1", "arn": "eu-north-1", "atl": "us-east-2", "bom": "ap-south-1", "bos": "ca-central-1",
    "bru": "eu-west-3", "cdg": "eu-west-3", "cmh": "us-east-2", "den": "us-west-2", "dfw": "us-east-2",
    "dub": "eu-west-1", "ewr": "us-east-1", "fra": "eu-central-1", "gru": "sa-east-1", "hkg": "ap-east-1",
    "iad": "us-east-1", "icn": "ap-northeast-2", "jfk": "us-east-1", "lax": "us-west-1", "lhr": "eu-west-2",
    "nrt": "ap-northeast-1", "ord": "us-east-2", "pdx": "us-west-2", "sea": "us-west-2", "sfo": "us-west-1",
    "sin": "ap-southeast-1", "sjc": "us-west-1", "syd": "ap-southeast-2", "tlv": "il-central-1", "waw": "eu-north-1",
    "yul": "ca-central-1", "yyz": "us-east-2", "zrh": "eu-central-2",
}  # fmt: skip
# By family, then by the number before `xlarge`.
_PRICES: dict[str, dict[float | str, float]] = {
    "g4dn": {1: 0.526, 2: 0.752, 4: 1.204, 8: 2.176, 12: 3.912, 16: 4.352, "metal": 7.824},
    "g5": {1: 1.006, 2: 1.212, 4: 1.624, 8: 2.448, 12: 5.672, 16: 4.096, 24: 8.144, 48: 16.288},
    "g5g": {1: 0.42, 2: 0.556, 4: 0.828, 8: 1.372, 16: 2.744, "metal": 2.744},
    "g6": {1: 0.8048, 2: 0.9776, 4: 1.3232, 8: 2.0144, 12: 4.6016, 16: 3.3968, 24: 6.6752, 48: 13.3504},
    "g6e": {1: 1.861, 2: 2.2421, 4: 3.0042, 8: 4.5286, 12: 10.4926, 16: 7.5772, 24: 15.0656, 48: 30.1312},
    "g6f": {"large": 0.202, 1: 0.2375, 2: 0.475, 4: 0.95},
    "gr6": {4: 1.5392, 8: 2.4464},
    "gr6f": {4: 1.066},
    "g7": {2: 2.52, 4: 3.0421, 8: 4.0862, 12: 7.1283, 24: 14.2566, 48: 28.5133},
    "g7e": {2: 3.3631, 4: 3.9982, 8: 5.2682, 12: 8.2861, 24: 16.5722, 48: 33.1443},
    "p3": {2: 3.06, 8: 12.24, 16: 24.48},
    "p3dn": {24: 31.212},
    "p4d": {24: 21.9576},
    "p4de": {24: 27.4471},
    "p5": {4: 6.88, 48: 55.04},
    "p5e": {48: 39.80},
    "p5en": {48: 63.296},
    "p6-b200": {48: 113.9328},
    "p6-b300": {48: 142.416},
    "m6i": {"large": 0.096, **{size: round(size * 0.192, 3) for size in (1, 2, 4, 8, 12, 16, 24, 32)}},
}
# S3 Standard's first 50 TB, from a published extract of AWS's Price List API of 2026-07-01.
_STORAGE_REGIONS = {
    0.023: "us-east-1 us-east-2 us-west-2 eu-west-1 eu-north-1",
    0.024: "eu-west-2 eu-west-3",
    0.0245: "eu-central-1",
    0.025: "ca-central-1 me-south-1 ap-south-1 ap-northeast-1 ap-northeast-2 "
    "ap-southeast-1 ap-southeast-2 ap-southeast-3",
    0.026: "us-west-1",
    0.0274: "af-south-1",
    0.0405: "sa-east-1",
}
_BLOCK_PRICED = "p5e.48xlarge"
# moto has dropped the p3 types.
_RETIRED = {
    f"p3.{size}xlarge": {
        "card": "V100",
        "gpus": gpus,
        "gpu_mib": 16384,
        "cpus": 8 * gpus,
        "memory_mib": 62464 * gpus,
        "zones": dict.fromkeys(["us-east-1", "us-east-2", "us-west-2", "eu-west-1"], ""),
        "caveat": "retired: few accounts can still start it",
    }
    for size, gpus in [(2, 1), (8, 4), (16, 8)]
}


def _price(name: str) -> float | None:
    family, size = name.split(".")
    key = int(size.removesuffix("xlarge") or 1) if size.endswith("xlarge") else size
    return _PRICES.get(family, {}).get(key)


def _machine(name: str, row: dict[str, Any]) -> Machine:
    card = row.get("card")
    gpu_gb = row.get("gpu_mib", 0) / 1024
    unusable = None
    if row.get("arm"):
        unusable = "it has Arm CPUs"
    elif 0 < row.get("gpus", 0) < 1:
        unusable = "a GPU slice needs a vGPU driver"
    return Machine(
        KIND.name,
        name,
        gpu=card and canonical_gpu(f"{card}-{gpu_gb:.0f}gb" if card == "A100" else card),
        gpus=row.get("gpus", 0),
        gpu_memory_gb=round(gpu_gb, 1) or None,
        cpus=row["cpus"],
        memory_gb=row["memory_mib"] / 1024,
        usd_per_hour=_price(name),
        price_region="" if name == _BLOCK_PRICED else "us-east-1",
        zones={region: zones.split() for region, zones in row["zones"].items()},
        capacities=("reserved", *row.get("usage", ["on-demand", "spot"])),
        local_disk_gb=row.get("nvme_gb", 0),
        efa_interfaces=row.get("efa", 0),
        network_card=KIND.network_card,
        host_runs_nvswitch=KIND.host_runs_nvswitch,
        caveat=row.get("caveat"),
        unusable=unusable,
    )


@functools.cache
def _machines() -> list[Machine]:
    rows = json.loads(Path(__file__).with_name("aws.json").read_text())["machines"]
    ordered = cheapest_first(_machine(name, row) for name, row in {**_RETIRED, **rows}.items())
    # A Block's rate says nothing of on-demand, so it must not win a pool from a machine that is sold that way.
    return sorted(ordered, key=lambda machine: machine.name == _BLOCK_PRICED)


KIND = CloudKind(
    name="aws",
    title="AWS",
    keys=(*CLOUD_KEYS, "instance_profile"),
    bucket_scheme="s3",
    machines=_machines,
    head_machine=Machine(
        "aws", "t3.small", cpus=2, memory_gb=2, usd_per_hour=0.0208, price_region="us-east-1", network_card="ENA"
    ),
    # $0.05 a vCPU-hour above its baseline of 20%.
    head_burst_usd_per_hour=0.08,
    price_date="2026-07-20",
    machine_type_pattern=r".*\..*",
    network_card="ENA",
    host_runs_nvswitch=False,
    region_pattern=r"[a-z]{2}(-[a-z]+)+-\d+",
    default_region="us-east-1",
    zone_example="us-east-1a or use1-az4",
    cities=_CITIES,
    list_price_regions=("us-east-1", "us-east-2", "us-west-2"),
    mid_price_regions=("us-", "ca-", "eu-"),
    storage_prices={region: usd for usd, regions in _STORAGE_REGIONS.items() for region in regions.split()},
    scope="region",
    pulumi_provider_type="pulumi:providers:aws",
    pulumi_node_type="aws:ec2/instance:Instance",
    quota_remedy="Ask for more in the Service Quotas console.",
    unrenewed_backstop_key="instance_profile",
    fixed_backstop_note=(
        "AWS itself ends nodes after {backstop}, unless their instance_profile lets them renew a lease."
    ),
)
