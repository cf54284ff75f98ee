"""The facts about GCP: its machines, prices and regions.

Regions, and USD an hour on demand in us-central1 (a3-megagpu: us-east4), are those of 2026-07-30 in
Cyclenerd/google-cloud-pricing-cost-calculator. Those of N1, its GPUs, N2 and E2 are Google's long-standing
list prices. Zones change too often to carry: the cloud is asked.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from gpupool.catalog.machine import Machine, cheapest_first
from gpupool.catalog.traits import CLOUD_KEYS, CloudKind

# Standard storage in one region, from copies of Google's Cloud Storage price page: one of 2022-12-30 for the
# United States, and a later, undated one that agrees with it and has the rest.
_STORAGE_REGIONS = {
    0.020: "us-central1 us-east1 us-east5 us-south1 us-west1 europe-north1 europe-west1",
    0.023: "us-east4 us-west2 us-west3 us-west4 northamerica-northeast1 northamerica-northeast2 "
    "europe-central2 europe-north2 europe-west2 europe-west3",
    0.026: "northamerica-south1",
}
_CITIES = {
    "ams": "europe-west4", "arn": "europe-north1", "atl": "us-east1", "bom": "asia-south1",
    "bos": "northamerica-northeast1", "bru": "europe-west1", "cdg": "europe-west9", "cmh": "us-east5",
    "den": "us-west3", "dfw": "us-south1", "dub": "europe-west2", "ewr": "us-east4", "fra": "europe-west3",
    "gru": "southamerica-east1", "hkg": "asia-east2", "iad": "us-east4", "icn": "asia-northeast3", "jfk": "us-east4",
    "lax": "us-west2", "lhr": "europe-west2", "nrt": "asia-northeast1", "ord": "us-east5", "pdx": "us-west1",
    "sea": "us-west1", "sfo": "us-west2", "sin": "asia-southeast1", "sjc": "us-west2", "syd": "australia-southeast1",
    "tlv": "me-west1", "waw": "europe-central2", "yul": "northamerica-northeast1", "yyz": "northamerica-northeast2",
    "zrh": "europe-west6",
}  # fmt: skip
# GCP's name for each card: ours, its memory, and the regions that have it.
_CARDS = {
    "nvidia-tesla-t4": ("t4", 16, "us-central1 us-east1 us-east4 us-west1 us-west2 us-west3 us-west4 "
        "northamerica-northeast1 southamerica-east1 europe-central2 europe-west1 europe-west2 europe-west3 "
        "europe-west4 me-west1 asia-east1 asia-east2 asia-northeast1 asia-northeast3 asia-south1 "
        "asia-southeast1 asia-southeast2 australia-southeast1"),
    "nvidia-tesla-v100": ("v100", 16, "us-central1 us-east1 us-west1 europe-west4 asia-east1"),
    "nvidia-tesla-p100": ("p100", 16, "us-central1 us-east1 us-west1 europe-west1 europe-west4 asia-east1 "
        "australia-southeast1"),
    "nvidia-tesla-p4": ("p4", 8, "us-central1 us-east4 us-west2 northamerica-northeast1 europe-west4 "
        "asia-southeast1 australia-southeast1"),
    "nvidia-l4": ("l4", 24, "us-central1 us-east1 us-east4 us-west1 us-west4 northamerica-northeast1 "
        "northamerica-northeast2 europe-west1 europe-west2 europe-west3 europe-west4 europe-west6 me-central2 "
        "asia-east1 asia-northeast1 asia-northeast3 asia-south1 asia-southeast1"),
    "nvidia-rtx-pro-6000": ("rtx-pro-6000", 96, "us-central1 us-east1 us-east4 us-east5 us-south1 us-west1 "
        "us-west3 us-west4 europe-north1 europe-west1 europe-west2 europe-west4 europe-west8 europe-west10 "
        "me-central2 asia-east1 asia-northeast1 asia-south1 asia-south2 asia-southeast1 asia-southeast2"),
    "nvidia-tesla-a100": ("a100-40gb", 40, "us-central1 us-east1 us-west1 us-west3 us-west4 europe-west4 "
        "me-west1 asia-northeast1 asia-northeast3 asia-southeast1"),
    "nvidia-a100-80gb": ("a100-80gb", 80, "us-central1 us-east4 us-east5 europe-west4 asia-southeast1"),
    "nvidia-h100-80gb": ("h100", 80, "us-central1 us-east4 us-east5 us-west1 us-west4 europe-north1 "
        "europe-west1 europe-west3 europe-west4 europe-west9 asia-east1 asia-northeast1 asia-northeast3 "
        "asia-south1 asia-south2 asia-southeast1 australia-southeast1 australia-southeast2"),
    "nvidia-h100-mega-80gb": ("h100", 80, "us-central1 us-east4 us-east5 us-west1 us-west4 europe-north1 "
        "europe-west1 europe-west3 europe-west4 asia-east1 asia-northeast1 asia-southeast1 "
        "australia-southeast1"),
    "nvidia-h200-141gb": ("h200", 141, "us-central1 us-east4 us-east5 us-south1 us-west1 europe-west1 "
        "europe-west4 asia-south1 asia-south2"),
    "nvidia-b200": ("b200", 180, "us-central1 us-east1 us-east4 us-south1 us-west2 us-west3 europe-north1 "
        "europe-west1 europe-west4 asia-northeast1 asia-southeast1"),
}  # fmt: skip
# The name, the card, and for each size: (GPUs, vCPUs, GB, local SSDs, price).
_FAMILIES: list[tuple[str, str, list[tuple[float, int, int, int, float | None]]]] = [
    ("g2-standard-{cpus}", "nvidia-l4", [
        (1, 4, 16, 0, 0.7068), (1, 8, 32, 0, 0.8536), (1, 12, 48, 0, 1.0004), (1, 16, 64, 0, 1.1472),
        (1, 32, 128, 0, 1.7344), *((n, 12 * n, 48 * n, 0, 1.000416 * n) for n in (2, 4, 8))]),
    ("g4-standard-{cpus}", "nvidia-rtx-pro-6000", [
        (n, int(48 * n), int(180 * n), 0, 4.49993 * n) for n in (0.125, 0.25, 0.5, 1, 2, 4, 8)]),
    ("a2-highgpu-{gpus}g", "nvidia-tesla-a100", [(n, 12 * n, 85 * n, 0, 3.673385 * n) for n in (1, 2, 4, 8)]),
    ("a2-megagpu-16g", "nvidia-tesla-a100", [(16, 96, 1360, 0, 55.7395)]),
    ("a2-ultragpu-{gpus}g", "nvidia-a100-80gb", [(n, 12 * n, 170 * n, n, 5.068798 * n) for n in (1, 2, 4, 8)]),
    ("a3-highgpu-{gpus}g", "nvidia-h100-80gb", [(n, 26 * n, 234 * n, 2 * n, 11.06125 * n) for n in (1, 2, 4, 8)]),
    ("a3-megagpu-8g", "nvidia-h100-mega-80gb", [(8, 208, 1872, 16, 92.9376)]),
    ("a3-ultragpu-8g", "nvidia-h200-141gb", [(8, 224, 2952, 32, None)]),
    ("a4-highgpu-8g", "nvidia-b200", [(8, 224, 3968, 32, None)]),
]  # fmt: skip
# Cards that attach to N1: the price of one, and for each count the most vCPUs and GB that it goes with.
_ATTACHED = {
    "nvidia-tesla-t4": (0.35, {1: (48, 312), 2: (48, 312), 4: (96, 624)}),
    "nvidia-tesla-v100": (2.48, {1: (12, 78), 2: (24, 156), 4: (48, 312), 8: (96, 624)}),
    "nvidia-tesla-p100": (1.46, {1: (16, 104), 2: (32, 208), 4: (96, 624)}),
    "nvidia-tesla-p4": (0.60, {1: (24, 156), 2: (48, 312), 4: (96, 624)}),
}
# The day from which GCP runs no machine with the card, not even one that had started.
_ENDS = {"nvidia-tesla-t4": "2027-08-01", "nvidia-tesla-p4": "2027-08-01"}
_SHUT_DOWN = {"nvidia-tesla-p100": "2026-09-15"}
# What Google suggests in place of those cards.
_SUCCESSOR = "l4"
SSD_GB = 375
PROVISIONING_MODELS = {"spot": "SPOT", "flex-start": "FLEX_START"}
"""GCP's names for the kinds of capacity that draw on its preemptible quotas."""
LONGEST_FLEX_START_SECONDS = 7 * 86400


def reserved_only_ahead(machine_type: str) -> bool:
    """Whether its reservations come only from a future reservation that Google has approved."""
    return machine_type.startswith(KIND.reserved_ahead_types)


def has_attached_gpus(machine_type: str) -> bool:
    """Whether its GPUs are asked for apart from the type."""
    return machine_type.startswith(KIND.attached_gpu_types)


def boot_disk_type(machine_type: str) -> str:
    """The kind of disk that a machine type boots from."""
    return "hyperdisk-balanced" if machine_type.startswith(("a3-ultra", "a4", "g4")) else "pd-balanced"


def _capacities(name: str, gpus: float) -> tuple[str, ...]:
    if name.startswith("a3-highgpu") and gpus < 8:
        return ("spot", "flex-start")
    if reserved_only_ahead(name):
        return ("spot", "flex-start", "reserved")
    return KIND.capacities


def _with_card(name: str, card: str, gpus: float, cpus: int, gb: float, ssds: int, usd: float | None) -> Machine:
    gpu, gpu_gb, regions = _CARDS[card]
    if name == "a2-megagpu-16g":
        regions = "us-central1 europe-west4 asia-southeast1"
    unusable = "a GPU slice needs a vGPU driver" if gpus < 1 else None
    if card in _SHUT_DOWN:
        unusable = f"GCP shut the {gpu} down on {_SHUT_DOWN[card]}"
    return Machine(
        KIND.name,
        name,
        gpu=gpu,
        gpus=gpus,
        gpu_memory_gb=gpu_gb * min(gpus, 1),
        cpus=cpus,
        memory_gb=gb,
        usd_per_hour=usd and round(usd, 4),
        price_region="us-east4" if name == "a3-megagpu-8g" else "us-central1",
        zones=dict.fromkeys(regions.split(), ()),
        capacities=_capacities(name, gpus),
        local_disk_gb=ssds * SSD_GB,
        accelerator=card,
        network_card=KIND.network_card,
        host_runs_nvswitch=KIND.host_runs_nvswitch,
        unusable=unusable,
        ends=_ENDS.get(card) or _SHUT_DOWN.get(card),
        successor=_SUCCESSOR if card in _ENDS or card in _SHUT_DOWN else None,
    )


def _all() -> Iterator[Machine]:
    for pattern, card, sizes in _FAMILIES:
        for size in sizes:
            yield _with_card(pattern.format(gpus=size[0], cpus=size[1]), card, *size)
    everywhere = dict.fromkeys(" ".join(regions for *_, regions in _CARDS.values()).split(), ())
    # Fewer than four vCPUs starve a GPU.
    for cpus in (4, 8, 16, 32, 64, 96):
        for family, gb, usd in [("n1-standard", 3.75, 0.0475), ("n1-highmem", 6.5, 0.05915)]:
            for card, (card_usd, limits) in _ATTACHED.items():
                for gpus, (most_cpus, most_gb) in limits.items():
                    if cpus <= most_cpus and gb * cpus <= most_gb:
                        price = usd * cpus + card_usd * gpus
                        yield _with_card(f"{family}-{cpus}", card, gpus, cpus, gb * cpus, 0, price)
            yield _plain(family, cpus, gb, usd, everywhere, caveat="an older generation")
    for cpus in (2, 4, 8, 16, 32, 48, 64, 80, 96, 128):
        yield _plain("n2-standard", cpus, 4, 0.048559, everywhere)


def _plain(
    family: str, cpus: int, gb: float, usd: float, zones: dict[str, tuple[()]], caveat: str | None = None
) -> Machine:
    return Machine(
        KIND.name,
        f"{family}-{cpus}",
        cpus=cpus,
        memory_gb=gb * cpus,
        usd_per_hour=round(usd * cpus, 4),
        price_region="us-central1",
        zones=zones,
        network_card=KIND.network_card,
        caveat=caveat,
    )


@functools.cache
def _machines() -> list[Machine]:
    """N1 types appear once for each set of GPUs that they can take."""
    return cheapest_first(_all())


KIND = CloudKind(
    name="gcp",
    title="GCP",
    keys=(*CLOUD_KEYS, "project", "service_account"),
    bucket_scheme="gs",
    has_run_limit=True,
    machines=_machines,
    head_machine=Machine(
        "gcp", "e2-small", cpus=2, memory_gb=2, usd_per_hour=0.0168, price_region="us-central1", network_card="gVNIC"
    ),
    price_date="2026-07-30",
    machine_type_pattern=r"[^.]*",
    capacities=("on-demand", "spot", "flex-start", "reserved"),
    network_card="gVNIC",
    host_runs_nvswitch=True,
    attached_gpu_types=("n1-",),
    reserved_ahead_types=("a3-ultra", "a4"),
    network_notes={
        ("a3-", "a4"): "between nodes NCCL uses TCP on one network card: GPUDirect (TCPX, TCPXO, RDMA) is not set up"
    },
    region_pattern=r"[a-z]+-[a-z]+\d+",
    default_region="us-central1",
    zone_example="us-central1-a",
    cities=_CITIES,
    list_price_regions=("us-central1", "us-east1", "us-west1", "us-south1"),
    mid_price_regions=("us-", "northamerica-", "europe-"),
    storage_prices={region: usd for usd, regions in _STORAGE_REGIONS.items() for region in regions.split()},
    scope="project",
    pulumi_provider_type="pulumi:providers:gcp",
    pulumi_node_type="gcp:compute/instance:Instance",
    quota_remedy="Ask for more under IAM & Admin, Quotas.",
    longest_run_seconds=120 * 86400,
    fixed_backstop_note="GCP itself deletes its nodes after {backstop}: extend cannot pass that.",
)
