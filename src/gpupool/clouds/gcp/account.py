"""What gpupool asks of GCP outside Pulumi."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Sequence
from typing import Any

from gpupool.catalog.gpus import capability
from gpupool.clouds.contract import Found, Landing, Quota, Refusal, Unfit
from gpupool.clouds.gcp import sweeping
from gpupool.clouds.gcp.session import GcpError, Session
from gpupool.clouds.gcp.sweeping import last, moment
from gpupool.errors import ProvisionError
from gpupool.placement import Site
from gpupool.spec import PoolSpec

_OUT_OF_STOCK = r"ZONE_RESOURCE_POOL_EXHAUSTED|not have enough resources|not have available resources|STOCKOUT"


def split_name(name: str, project: str) -> tuple[str, str]:
    """`projects/OWNER/.../NAME` can name what another project shares."""
    return (name.split("/")[1] if name.startswith("projects/") else project), last(name)


def _quota(site: Site, nodes: int) -> Quota:
    machine, spot = site.machine, "PREEMPTIBLE_" * (site.capacity == "spot")
    if not machine.accelerator:
        return Quota("N2_CPUS" if machine.name.startswith("n2-") else "CPUS", site.region, (machine.cpus or 0) * nodes)
    model = re.sub("tesla-|(?<=h100)-80gb|-141gb", "", machine.accelerator).upper().replace("-", "_")
    # From the H100 on, cards that are not spot share one quota, with a limit for each.
    by_family = not spot and (capability(machine.gpu) or 0) >= 9
    name = f"GPUS_PER_GPU_FAMILY ({model})" if by_family else f"{spot}{model}_GPUS"
    return Quota(name, site.region, machine.gpus * nodes)


class Account:
    def __init__(self, project: str | None = None) -> None:
        self.session = Session(project)

    def check(self) -> str:
        return f"project {self.session.call('compute.projects.get', project=self.session.project)['name']}"

    def bucket_credentials(self) -> dict[str, str]:
        return {"Token": self.session.token()}

    def _zones(self, collection: str, name: str, region: str, project: str) -> dict[str, Any]:
        listed = self.session.items(f"compute.{collection}.aggregatedList", project=project, filter=f'name = "{name}"')
        return {
            last(each["zone"]): each for each in listed if each["name"] == name and last(each["zone"])[:-2] == region
        }

    def locate(self, pool: PoolSpec, site: Site, needed: int) -> list[Landing]:
        project, machine = self.session.project, site.machine
        details: dict[str, Any] = {"project": project}
        if pool.subnet:
            host_project, name = split_name(pool.subnet, project)
            try:
                subnet = self.session.call(
                    "compute.subnetworks.get", project=host_project, region=site.region, subnetwork=name
                )
            except GcpError as error:
                if error.status == 404:
                    raise Unfit(f"There is no subnet {name} in {site.region}.") from None
                raise
            details |= {"subnet": subnet["selfLink"], "network": subnet["network"]}
        if site.capacity == "reserved" and pool.reservation and pool.reservation != "create":
            return [self._reserved(pool, pool.reservation, site, needed, details)]
        attached = machine.name.startswith("n1-") and machine.accelerator
        zones = self._zones(
            "acceleratorTypes" if attached else "machineTypes", attached or machine.name, site.region, project
        )
        if fitting := [zone for zone in sorted(zones) if site.zone in (None, zone)]:
            return [Landing.of(pool, site, zone, **details) for zone in fitting]
        others = f"These do: {', '.join(sorted(zones))}." if zones else "Try another region."
        raise Unfit(f"{site.zone or site.region} does not offer {attached or machine.name}. {others}")

    def _reserved(self, pool: PoolSpec, named: str, site: Site, needed: int, details: dict[str, Any]) -> Landing:
        project, name = split_name(named, self.session.project)
        found = self._zones("reservations", name, site.region, project)
        if not (zone := next((zone for zone in found if site.zone in (None, zone)), None)):
            elsewhere = f"It is in {', '.join(found)}." if found else "Check it, and the pool's regions."
            raise Unfit(f"There is no reservation {name} in {site.zone or site.region}. {elsewhere}")
        held = found[zone]
        if needed > 0 and (problem := _reservation_problem(held, site, needed)):
            raise Unfit(f"The reservation {name} {problem}.")
        # A node must match its reservation in these too.
        details["policy"] = next(iter(held.get("resourcePolicies", {}).values()), None)
        details["ssds"] = len(held["specificReservation"]["instanceProperties"].get("localSsds", []))
        return Landing.of(pool, site, zone, **details)

    def image(self, name: str) -> dict[str, Any]:
        project, short = split_name(name, self.session.project)
        try:
            if "/family/" in name:
                image = self.session.call("compute.images.getFromFamily", project=project, family=short)
            else:
                image = self.session.call("compute.images.get", project=project, image=short)
        except GcpError as error:
            raise ProvisionError(f"The machine image {name} was not found. {error}. Set `machine_image`.") from None
        return {"id": image["selfLink"], "gb": int(image["diskSizeGb"])}

    def quotas(self, pool: PoolSpec, site: Site, nodes: int, stack_id: str | None = None) -> list[Quota]:
        quota = _quota(site, nodes)
        region = self.session.call("compute.regions.get", project=self.session.project, region=site.region)
        limits = {each["metric"]: each["limit"] for each in region["quotas"]}
        # Spot machines draw on the ordinary quota where they have none of their own.
        limit = limits.get(quota.name) or limits.get(quota.name.removeprefix("PREEMPTIBLE_"))
        return [dataclasses.replace(quota, limit=limit)]

    def instances(self, stack_id: str, regions: Sequence[str]) -> list[Found]:
        return [each for each in sweeping.listed(self.session, "instance", stack_id) if each.started]

    def ending(self, stack_id: str, regions: Sequence[str]) -> list[Found]:
        """None: a node's successor takes its name, so `remove` waits until it is gone."""
        return []

    def find(self, stack_id: str | None, regions: Sequence[str] | None) -> list[Found]:
        return sweeping.find(self.session, stack_id)

    def remove(self, found: Sequence[Found]) -> None:
        sweeping.remove(self.session, found)

    def classify(self, error: str, site: Site, nodes: int) -> Refusal:
        if re.search(r"QUOTA_EXCEEDED|quotaExceeded|Quota '\w+' exceeded", error):
            quota = _quota(site, nodes)
            if (named := re.search(r"Quota '(\w+)'", error)) and not quota.name.startswith(named[1]):
                cpus = (site.machine.cpus or 0) * nodes
                quota = Quota(named[1], site.region, quota.needed if "GPU" in named[1] else cpus * ("CPU" in named[1]))
            reason = str(quota) if quota.needed else f"quota {quota.name} in {site.region} is used up"
            return Refusal("quota", reason, everywhere="ALL_REGIONS" in quota.name)
        return Refusal("stock", "out of stock") if re.search(_OUT_OF_STOCK, error) else Refusal("other", error)


def _reservation_problem(held: dict[str, Any], site: Site, needed: int) -> str | None:
    specific, machine = held["specificReservation"], site.machine
    shape, room = specific["instanceProperties"], int(specific["count"]) - int(specific.get("inUseCount", 0))
    cards = [(last(each["acceleratorType"]), each["acceleratorCount"]) for each in shape.get("guestAccelerators", [])]
    if shape["machineType"] != machine.name:
        return f"is for {shape['machineType']}, not {machine.name}. Set `machine_type: {shape['machineType']}`"
    if machine.name.startswith("n1-") and cards != [(machine.accelerator, machine.gpus)] * bool(machine.gpus):
        return f"has other GPUs than {machine.gpus:g} x {machine.gpu}. Match the pool's `gpu` to it"
    if "deleteAtTime" in held and moment(held["deleteAtTime"]) <= time.time():
        return f"ended at {held['deleteAtTime']}. Name another"
    if held.get("status", "READY") != "READY":
        return f"is {held['status'].lower()}. Come back when it is ready"
    if not held.get("specificReservationRequired"):
        return "cannot be named by a node, because any matching VM may take it. Use `capacity: on-demand`"
    return f"has room for {room} more nodes, not {needed}. Lower `nodes`" if room < needed else None
