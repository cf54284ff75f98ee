"""The quotas that a pool draws on: their limits, and how much of each the rest of the account uses."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable

from gpupool.catalog.aws import KIND
from gpupool.clouds.account import Quota
from gpupool.clouds.aws.session import AwsError, AwsSession, Described, tags_of
from gpupool.clouds.tags import ID_TAG
from gpupool.placement import Offer
from gpupool.spec import PoolSpec

log = logging.getLogger(__name__)

NETWORKS = "L-F678F1CE (VPCs)"
ADDRESSES = "L-0263D0A3 (Elastic IPs)"
DISKS = "L-7A658B76 (TiB of gp3 disks)"
# Each family's codes, for on-demand and for spot.
_CPU_CODES = {
    "G and VT": ("L-DB2E81BA", "L-3819A6DF"),
    "P": ("L-417A185B", "L-7212CCBC"),
    "Standard": ("L-1216C47A", "L-34B43A08"),
}


def _family(machine_type: str) -> str | None:
    """The family whose vCPU quota a type counts under. None is one that has no NVIDIA or ordinary machines."""
    if machine_type.startswith(("g", "vt")):
        return "G and VT"
    if machine_type.startswith("p"):
        return "P"
    return None if re.match(r"dl|f\d|hpc|inf|mac|trn|u|x", machine_type) else "Standard"


def cpu_quota(offer: Offer, nodes: int) -> Quota:
    """The vCPU quota that so many nodes of an offer draw on, without its limit."""
    family = _family(offer.machine.name) or "Standard"
    on_demand, spot = _CPU_CODES[family]
    name = f"{spot} (spot" if offer.capacity == "spot" else f"{on_demand} (on-demand"
    return Quota(f"{name} {family} vCPUs)", offer.region, (offer.machine.cpus or 0) * nodes)


class QuotaUsage:
    """What an account holds in one region, leaving out one stack's own."""

    def __init__(self, session: AwsSession, region: str, stack_id: str | None) -> None:
        self._session = session
        self._region = region
        self._stack_id = stack_id

    def _others(self, described: list[Described]) -> list[Described]:
        return [each for each in described if not self._stack_id or tags_of(each).get(ID_TAG) != self._stack_id]

    def _listed(self, action: str, key: str) -> list[Described]:
        return self._others(self._session.call("ec2", self._region, action).get(key, []))

    def _cpus_of(self, machine_type: str) -> int:
        for machine in KIND.machines():
            if machine.name == machine_type and machine.cpus:
                return machine.cpus
        reply = self._session.call("ec2", self._region, "describe_instance_types", InstanceTypes=[machine_type])
        return reply["InstanceTypes"][0]["VCpuInfo"]["DefaultVCpus"]

    def cpus(self, offer: Offer) -> float:
        """The vCPUs of running instances and of reservations' idle places. Capacity Blocks count under no quota."""
        lifecycle = "spot" if offer.capacity == "spot" else None
        running = [{"Name": "instance-state-name", "Values": ["pending", "running"]}]
        types = [
            each["InstanceType"]
            for each in self._others(self._session.instances(self._region, Filters=running))
            if each.get("InstanceLifecycle") == lifecycle
        ]
        if offer.capacity != "spot":
            for each in self._listed("describe_capacity_reservations", "CapacityReservations"):
                if each["State"] == "active" and each.get("ReservationType") != "capacity-block":
                    types += [each["InstanceType"]] * each["AvailableInstanceCount"]
        cpus_of = functools.cache(self._cpus_of)
        return sum(cpus_of(name) for name in types if _family(name) == _family(offer.machine.name))

    def networks(self) -> float:
        """How many VPCs there are."""
        return len(self._listed("describe_vpcs", "Vpcs"))

    def addresses(self) -> float:
        """How many Elastic IPs there are."""
        return len(self._listed("describe_addresses", "Addresses"))

    def disks(self) -> float:
        """The TiB of gp3 disks."""
        volumes = self._listed("describe_volumes", "Volumes")
        return sum(each["Size"] for each in volumes if each["VolumeType"] == "gp3") / 1024


def _limit(session: AwsSession, service: str, quota: Quota) -> float | None:
    """A quota's limit, or None where the credentials may not read it."""
    # The first call knows only the quotas that have been applied to the account.
    for action in ("get_service_quota", "get_aws_default_service_quota"):
        try:
            code = quota.name.split()[0]
            reply = session.call("service-quotas", quota.region, action, ServiceCode=service, QuotaCode=code)
            return reply["Quota"]["Value"]
        except AwsError as error:
            if not error.is_absence:
                log.info("Could not read the quota %s: %s", quota.name, error)
                break
    return None


def quotas(session: AwsSession, pool: PoolSpec, offer: Offer, nodes: int, stack_id: str | None) -> list[Quota]:
    """Every quota that so many nodes of an offer draw on, with its limit and its use by others."""
    usage = QuotaUsage(session, offer.region, stack_id)
    needs: list[tuple[str, Quota, Callable[[], float]]] = []
    # A reservation that exists has been counted already.
    if offer.capacity != "reserved" or pool.reservation == "create":
        needs.append(("ec2", cpu_quota(offer, nodes), lambda: usage.cpus(offer)))
    if not pool.subnet:
        needs.append(("vpc", Quota(NETWORKS, offer.region, 1, shared=True), usage.networks))
    if nodes > 1 and offer.machine.efa_interfaces > 1 and not pool.private:
        needs.append(("ec2", Quota(ADDRESSES, offer.region, nodes), usage.addresses))
    needs.append(("ebs", Quota(DISKS, offer.region, math.ceil(pool.disk) * nodes / 1024), usage.disks))
    return [
        dataclasses.replace(quota, limit=_limit(session, service, quota), used=used()) for service, quota, used in needs
    ]
