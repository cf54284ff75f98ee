"""Compute Engine's quotas: what resources count against them, and how the Compute and Service Usage APIs show them."""

import collections

from gpupool.catalog.gcp import KIND
from tests.emulators.gcp_discovery import api, not_found
from tests.emulators.gcp_rules import last

DEFAULT_LIMIT = 10_000
PROJECT_METRICS = ("GPUS_ALL_REGIONS", "CPUS_ALL_REGIONS", "NETWORKS", "SUBNETWORKS", "FIREWALLS")
MODELS = {
    "nvidia-tesla-t4": "NVIDIA_T4",
    "nvidia-tesla-p4": "NVIDIA_P4",
    "nvidia-tesla-v100": "NVIDIA_V100",
    "nvidia-tesla-a100": "NVIDIA_A100",
    "nvidia-a100-80gb": "NVIDIA_A100_80GB",
    "nvidia-l4": "NVIDIA_L4",
    "nvidia-rtx-pro-6000": "NVIDIA_RTX_PRO_6000",
    "nvidia-h100-80gb": "NVIDIA_H100",
    "nvidia-h100-mega-80gb": "NVIDIA_H100_MEGA",
    "nvidia-h200-141gb": "NVIDIA_H200",
    "nvidia-b200": "NVIDIA_B200",
}
FAMILIES = ("NVIDIA_L4", "NVIDIA_RTX_PRO_6000", "NVIDIA_H100", "NVIDIA_H100_MEGA")


class Quotas:
    def __init__(self, listing):
        self.listing = listing
        self.limits = {}
        """By metric, in every region. That of a GPU family is under its model, as in NVIDIA_H100_GPUS."""
        self.used_by_others = {}

    def limit(self, metric):
        return self.limits.get(metric, DEFAULT_LIMIT)

    def _machines(self, shape, count, spot):
        name = last(shape["machineType"])
        known = next((each for each in KIND.machines() if each.name == name), None)
        cards = [
            (last(each["acceleratorType"]), each["acceleratorCount"]) for each in shape.get("guestAccelerators", [])
        ]
        taken = {}
        if name.startswith(("n1-", "n2-")):
            cpus = int(name.rpartition("-")[2])
            taken = {"CPUS" if name.startswith("n1-") else "N2_CPUS": cpus, "CPUS_ALL_REGIONS": cpus}
        elif known:
            cards = [(known.accelerator, known.gpus)]
        for card, gpus in cards:
            taken |= {f"{MODELS[card]}_GPUS": gpus, "GPUS_ALL_REGIONS": gpus}
        for metric, amount in taken.items():
            for_spot = "PREEMPTIBLE_" + metric.replace("N2_", "")
            uses_spot_quota = spot and metric not in PROJECT_METRICS and self.limit(for_spot)
            yield for_spot if uses_spot_quota else metric, amount * count

    def _taken(self):
        """Each amount, with its metric and the resource that takes it."""
        for collection in ("networks", "subnetworks", "firewalls", "instances"):
            yield from ((collection.upper(), 1, each) for each in self.listing(collection))
        for disk in self.listing("disks"):
            yield "HDB_TOTAL_GB" if "hyperdisk" in disk["type"] else "SSD_TOTAL_GB", int(disk["sizeGb"]), disk
        for held in self.listing("reservations"):
            specific = held["specificReservation"]
            for metric, amount in self._machines(specific["instanceProperties"], int(specific["count"]), False):
                yield metric, amount, held
        for each in self.listing("instances"):
            if each["status"] != "RUNNING":
                continue
            yield "IN_USE_ADDRESSES", len(each["networkInterfaces"][0].get("accessConfigs", [])), each
            if "values" not in each.get("reservationAffinity", {}):
                for metric, amount in self._machines(each, 1, each["scheduling"]["provisioningModel"] == "SPOT"):
                    yield metric, amount, each

    def listed(self, region):
        """As a region shows them, or with None the project."""
        usage = collections.Counter(self.used_by_others)
        for metric, amount, resource in self._taken():
            if metric in PROJECT_METRICS or last(resource["zone"])[:-2] == region:
                usage[metric] += amount
        metrics = api("compute").document["schemas"]["Quota"]["properties"]["metric"]["enum"]
        return [
            {"metric": metric, "limit": self.limit(metric), "usage": usage[metric]}
            for metric in metrics
            if (metric in PROJECT_METRICS) == (region is None)
        ]

    def handle(self, request):
        """Service Usage gives limits alone, leaves out a limit of 0, and has buckets for zones as well."""
        metric = last(request.values["consumerQuotaMetricsId"]).upper()
        if metric == "GPUS_PER_GPU_FAMILY":
            granted = [({"gpu_family": family}, self.limit(f"{family}_GPUS")) for family in FAMILIES]
            buckets = [{}, *({"dimensions": where, "effectiveLimit": str(n)} for where, n in granted if n)]
        elif metric in [f"PREEMPTIBLE_{model}_GPUS" for model in MODELS.values()]:
            buckets = [{"effectiveLimit": str(self.limit(metric))}]
        else:
            raise not_found(metric)
        by_zone = {"unit": "1/{project}/{zone}", "quotaBuckets": [{"effectiveLimit": "-1"}]}
        return {"consumerQuotaLimits": [{"unit": "1/{project}/{region}", "quotaBuckets": buckets}, by_zone]}
