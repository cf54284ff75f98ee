"""The quotas that a pool draws on, with their limits and what else in the project uses them."""

from __future__ import annotations

import functools
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpupool.catalog.gcp import KIND, PROVISIONING_MODELS, boot_disk_type, has_attached_gpus
from gpupool.clouds.account import Quota
from gpupool.clouds.gcp.session import Described, GcpError, GcpSession
from gpupool.clouds.gcp.sweeping import STOPPED, belongs_to, last
from gpupool.placement import Offer
from gpupool.spec import PoolSpec

log = logging.getLogger(__name__)

ALL_REGIONS = "the project"
"""The place of a quota that is not regional."""
_FAMILY_QUOTA = "GPUS_PER_GPU_FAMILY"
_CARDS_WITH_A_QUOTA_EACH = r"nvidia-(tesla-|a100)"
# These families need no quota for their CPUs.
_GPU_FAMILIES = ("a2", "a3", "a4", "a4x", "g2", "g4")
_CPU_QUOTAS = {"n1": "CPUS", "e2": "CPUS", "n2": "N2_CPUS", "n2d": "N2D_CPUS"}
_DISK_QUOTAS = {"pd-balanced": "SSD_TOTAL_GB", "hyperdisk-balanced": "HDB_TOTAL_GB"}
_FIREWALL_RULES = 2


@dataclass(frozen=True)
class QuotaDraw:
    """An amount of one quota."""

    names: tuple[str, ...]
    """Where there are several, the first that the project has been granted is the one that counts."""
    place: str
    amount: float
    shared: bool = False


def gpu_quota_names(accelerator: str, spot: bool) -> tuple[str, ...]:
    """The quotas that may cover a card, in order. Spot draws on the ordinary one until the project has one for spot."""
    model = re.sub("tesla-|(?<=h100)-80gb|(?<=mega)-80gb|-141gb", "", accelerator).upper().replace("-", "_")
    names = [f"PREEMPTIBLE_{model}_GPUS"] if spot else []
    has_its_own = re.match(_CARDS_WITH_A_QUOTA_EACH, accelerator)
    if not has_its_own:
        names.append(f"{_FAMILY_QUOTA} ({model})")
    # The L4 had a quota of its own too, and projects that were granted that one still show it.
    if has_its_own or accelerator == "nvidia-l4":
        names.append(f"{model}_GPUS")
    return tuple(names)


def _machine_draws(
    machine_type: str, accelerator: str | None, gpus: float, cpus: int, spot: bool, region: str
) -> Iterator[QuotaDraw]:
    """What CPUs and GPUs take. A reservation takes this for its machines, and they then take none."""
    family = machine_type.partition("-")[0]
    if accelerator:
        yield QuotaDraw(gpu_quota_names(accelerator, spot), region, gpus)
    if gpus:
        yield QuotaDraw(("GPUS_ALL_REGIONS",), ALL_REGIONS, gpus)
    if cpus and family not in _GPU_FAMILIES:
        ordinary = _CPU_QUOTAS.get(family, "CPUS")
        yield QuotaDraw(("PREEMPTIBLE_CPUS", ordinary) if spot else (ordinary,), region, cpus)
        yield QuotaDraw(("CPUS_ALL_REGIONS",), ALL_REGIONS, cpus)


def _wanted(pool: PoolSpec, offer: Offer, nodes: int) -> Iterator[QuotaDraw]:
    machine = offer.machine
    region = offer.region
    if offer.capacity != "reserved" or pool.reservation == "create":
        gpus = machine.gpus * nodes
        cpus = (machine.cpus or 0) * nodes
        yield from _machine_draws(
            machine.name, machine.accelerator, gpus, cpus, offer.capacity in PROVISIONING_MODELS, region
        )
    yield QuotaDraw((_DISK_QUOTAS[boot_disk_type(machine.name)],), region, math.ceil(pool.disk) * nodes)
    yield QuotaDraw(("INSTANCES",), region, nodes)
    if not pool.private:
        yield QuotaDraw(("IN_USE_ADDRESSES",), region, nodes)
    if not pool.subnet:
        yield QuotaDraw(("NETWORKS",), ALL_REGIONS, 1, shared=True)
        yield QuotaDraw(("SUBNETWORKS",), ALL_REGIONS, 1, shared=True)
    # The nodes that a head launches stand behind its rules.
    if not pool.max_nodes:
        yield QuotaDraw(("FIREWALLS",), ALL_REGIONS, _FIREWALL_RULES)


def _shape_draws(shape: Described, count: int, spot: bool, region: str) -> Iterator[QuotaDraw]:
    """What so many machines of a shape take. `shape` is an instance, or what a reservation holds."""
    name = last(shape["machineType"])
    known = next((each for each in KIND.machines() if each.name == name), None)
    accelerator, gpus = None, 0.0
    if cards := shape.get("guestAccelerators"):
        accelerator, gpus = last(cards[0]["acceleratorType"]), cards[0]["acceleratorCount"]
    elif known and not has_attached_gpus(name):
        accelerator, gpus = known.accelerator, known.gpus
    cpus = known.cpus if known and known.cpus else 0
    yield from _machine_draws(name, accelerator, gpus * count, cpus * count, spot, region)


def _instance_draws(instance: Described) -> Iterator[QuotaDraw]:
    region = last(instance["zone"])[:-2]
    disk_type = boot_disk_type(last(instance["machineType"]))
    yield QuotaDraw(("INSTANCES",), region, 1)
    yield QuotaDraw((_DISK_QUOTAS[disk_type],), region, int(instance["disks"][0].get("diskSizeGb", 0)))
    if instance["status"] in STOPPED:
        return
    if instance["networkInterfaces"][0].get("accessConfigs"):
        yield QuotaDraw(("IN_USE_ADDRESSES",), region, 1)
    if instance.get("reservationAffinity", {}).get("consumeReservationType") != "SPECIFIC_RESERVATION":
        model = instance["scheduling"].get("provisioningModel")
        yield from _shape_draws(instance, 1, model in PROVISIONING_MODELS.values(), region)


class QuotaReader:
    """One reading of a project's quotas, in one region and overall."""

    def __init__(self, session: GcpSession, region: str, stack_id: str | None) -> None:
        self.session = session
        self.region = region
        self.stack_id = stack_id
        regional = session.call("compute.regions.get", project=session.project, region=region)
        overall = session.call("compute.projects.get", project=session.project)
        self._listed = {
            (each["metric"], place): each
            for place, described in [(region, regional), (ALL_REGIONS, overall)]
            for each in described.get("quotas", [])
        }
        self._unlisted_limit = functools.cache(self._ask_service_usage)

    def of(self, pool: PoolSpec, offer: Offer, nodes: int) -> list[Quota]:
        """Every quota with a limit that so many nodes of an offer draw on."""
        quotas = []
        for draw in _wanted(pool, offer, nodes):
            name = self._name(draw)
            limit = self._limit(name, draw.place)
            if limit != math.inf:
                quotas.append(Quota(name, draw.place, draw.amount, limit, self._used(name, draw.place), draw.shared))
        return quotas

    def _name(self, draw: QuotaDraw) -> str:
        granted = (name for name in draw.names if self._limit(name, draw.place))
        return next(granted, draw.names[0])

    def _limit(self, name: str, place: str) -> float | None:
        if (name, place) in self._listed:
            limit = self._listed[name, place]["limit"]
        elif place == ALL_REGIONS:
            return math.inf  # only some projects have a cap over all regions
        else:
            limit = self._unlisted_limit(name)
        return math.inf if limit == -1 else limit

    def _ask_service_usage(self, name: str) -> float | None:
        """The limit of a newer quota, which the Compute API does not show. None if it cannot be read here either."""
        metric, _, family = name.rstrip(")").partition(" (")
        path = f"projects/{self.session.project}/services/compute.googleapis.com/consumerQuotaMetrics"
        try:
            found = self.session.call(
                "serviceusage.services.consumerQuotaMetrics.get",
                name=f"{path}/compute.googleapis.com%2F{metric.lower()}",
            )
        except GcpError as error:
            if error.status not in (400, 403, 404):
                raise
            log.info("Could not read the quota %s: %s", name, error)
            return None
        here = {"region": self.region, "gpu_family": family}
        # Buckets come in order from the default to the most specific.
        limits = [
            float(bucket.get("effectiveLimit", 0))
            for limit in found.get("consumerQuotaLimits", [])
            if "{region}" in limit["unit"]
            for bucket in limit.get("quotaBuckets", [])
            if bucket.get("dimensions", {}).items() <= here.items()
        ]
        return limits[-1] if limits else None

    def _used(self, name: str, place: str) -> float:
        """How much of a quota others use. Service Usage does not say, so for its quotas this counts what runs."""

        def total(ours: bool) -> float:
            here = [draw for draw, is_ours in self._held if is_ours == ours and draw.place == place]
            return sum(draw.amount for draw in here if name in draw.names and self._name(draw) == name)

        if (name, place) in self._listed:
            return max(self._listed[name, place].get("usage", 0) - total(ours=True), 0)
        return total(ours=False)

    @functools.cached_property
    def _held(self) -> list[tuple[QuotaDraw, bool]]:
        """What the project's resources take, and whether each is the stack's."""

        def listed(method: str) -> Iterator[tuple[Described, bool]]:
            for each in self.session.items(f"compute.{method}", project=self.session.project):
                yield each, bool(self.stack_id and belongs_to(each, self.stack_id))

        held = []
        for instance, ours in listed("instances.aggregatedList"):
            held += [(draw, ours) for draw in _instance_draws(instance)]
        for reservation, ours in listed("reservations.aggregatedList"):
            if specific := reservation.get("specificReservation"):
                region = last(reservation["zone"])[:-2]
                draws = _shape_draws(specific["instanceProperties"], int(specific["count"]), False, region)
                held += [(draw, ours) for draw in draws]
        counted = {
            "NETWORKS": "networks.list",
            "SUBNETWORKS": "subnetworks.aggregatedList",
            "FIREWALLS": "firewalls.list",
        }
        for name, method in counted.items():
            held += [(QuotaDraw((name,), ALL_REGIONS, 1), ours) for _, ours in listed(method)]
        return held
