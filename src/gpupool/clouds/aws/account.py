"""What gpupool asks of AWS outside Pulumi."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Sequence
from typing import Any

from gpupool.clouds.aws import sweeping
from gpupool.clouds.aws.session import AwsError, Session
from gpupool.clouds.contract import Found, Landing, Quota, Refusal, Unfit
from gpupool.errors import ProvisionError
from gpupool.placement import Site
from gpupool.spec import PoolSpec

# By the first letter of a type: the quota's name, and its codes for on-demand and for spot.
_QUOTAS = {
    "g": ("G and VT", "L-DB2E81BA", "L-3819A6DF"),
    "p": ("P", "L-417A185B", "L-7212CCBC"),
    "": ("Standard", "L-1216C47A", "L-34B43A08"),
}
_OUT_OF_STOCK = r"InsufficientInstanceCapacity|UnfulfillableCapacity|ReservationCapacityExceeded|\bUnsupported\b"
_OVER_QUOTA = r"VcpuLimitExceeded|InstanceLimitExceeded|MaxSpotInstanceCountExceeded"
# AWS starts to terminate a Capacity Block's instances this long before its end.
_BLOCK_WIND_DOWN = datetime.timedelta(minutes=30)


def _quota(site: Site, nodes: int) -> tuple[Quota, str]:
    family, *codes = _QUOTAS.get(site.machine.name[0], _QUOTAS[""])
    kind, code = ("spot", codes[1]) if site.capacity == "spot" else ("on-demand", codes[0])
    return Quota(f"{code} ({kind} {family} vCPUs)", site.region, (site.machine.cpus or 0) * nodes), code


class Account:
    def __init__(self, project: str | None = None) -> None:
        self.session = Session()

    def check(self) -> str:
        return self.session.call("sts", None, "get_caller_identity")["Arn"]

    def bucket_credentials(self) -> dict[str, str]:
        return self.session.credentials()

    def _describe(self, region: str, action: str, what: str, **arguments: Any) -> dict[str, Any]:
        found = []
        try:
            reply = self.session.call("ec2", region, f"describe_{action}", **arguments)
            found = reply.get(action.title().replace("_", ""), [])
        except AwsError as error:
            if not (error.is_absence or error.code.startswith("Invalid")):
                raise
        if not found:
            raise Unfit(f"There is no {what} in {region}. Check it, and the pool's regions.")
        return found[0]

    def locate(self, pool: PoolSpec, site: Site, needed: int) -> list[Landing]:
        zones, details = {}, {}
        if site.zone:
            named = {"Name": "zone-id" if "-az" in site.zone else "zone-name", "Values": [site.zone]}
            described = self._describe(site.region, "availability_zones", f"zone {site.zone}", Filters=[named])
            zones["the pool"] = described["ZoneName"]
        if pool.subnet:
            subnet = self._describe(site.region, "subnets", f"subnet {pool.subnet}", SubnetIds=[pool.subnet])
            zones[pool.subnet], details["vpc"] = subnet["AvailabilityZone"], subnet["VpcId"]
        if site.capacity == "reserved" and pool.reservation != "create":
            what = f"reservation {pool.reservation}"
            held = self._describe(site.region, "capacity_reservations", what, CapacityReservationIds=[pool.reservation])
            if needed > 0 and (problem := _reservation_problem(held, site, needed)):
                raise Unfit(f"The {what} {problem}.")
            zones[what] = held["AvailabilityZone"]
            details["block"] = held.get("ReservationType") == "capacity-block"
            details["placement_group"] = held.get("PlacementGroupArn", "").rpartition("/")[2]
        if len(set(zones.values())) > 1:
            raise Unfit(f"The zones differ: {', '.join(f'{who} is in {zone}' for who, zone in zones.items())}.")
        return [Landing.of(pool, site, zone, **details) for zone in set(zones.values()) or self._offered(site)]

    def _offered(self, site: Site) -> list[str]:
        named = [{"Name": "instance-type", "Values": [site.machine.name]}]
        reply = self.session.call(
            "ec2", site.region, "describe_instance_type_offerings", LocationType="availability-zone", Filters=named
        )
        if zones := sorted(offer["Location"] for offer in reply.get("InstanceTypeOfferings", [])):
            return zones
        raise Unfit(f"No zone of {site.region} offers {site.machine.name}. Check its name, or try another region.")

    def image(self, region: str, name: str) -> dict[str, Any]:
        """An AMI, or the one that an SSM parameter names, with the least size of its disk."""
        try:
            if name.startswith("/"):
                name = self.session.call("ssm", region, "get_parameter", Name=name)["Parameter"]["Value"]
            image = self._describe(region, "images", f"image {name}", ImageIds=[name])
        except AwsError as error:
            raise ProvisionError(f"The machine image {name} was not found. {error} Set `machine_image`.") from None
        sizes = [each["Ebs"].get("VolumeSize", 0) for each in image.get("BlockDeviceMappings", []) if "Ebs" in each]
        return {"id": image["ImageId"], "gb": max(sizes, default=0)}

    def bucket_region(self, name: str) -> str:
        return self.session.call("s3", None, "get_bucket_location", Bucket=name)["LocationConstraint"] or "us-east-1"

    def quotas(self, pool: PoolSpec, site: Site, nodes: int, stack_id: str | None = None) -> list[Quota]:
        quota, code = _quota(site, nodes)
        with contextlib.suppress(AwsError):
            reply = self.session.call(
                "service-quotas", site.region, "get_service_quota", ServiceCode="ec2", QuotaCode=code
            )
            return [dataclasses.replace(quota, limit=reply["Quota"]["Value"])]
        return [quota]

    def instances(self, stack_id: str, regions: Sequence[str]) -> list[Found]:
        return [each for region in regions for each in sweeping.instances(self.session, region, stack_id)]

    def find(self, stack_id: str | None, regions: Sequence[str] | None) -> list[Found]:
        return sweeping.find(self.session, stack_id, regions)

    def remove(self, found: Sequence[Found]) -> None:
        sweeping.remove(self.session, found)

    def classify(self, error: str, site: Site, nodes: int) -> Refusal:
        if re.search(_OVER_QUOTA, error):
            return Refusal("quota", str(_quota(site, nodes)[0]))
        if "AddressLimitExceeded" in error:
            return Refusal("quota", str(Quota("L-0263D0A3 (Elastic IPs)", site.region, nodes)))
        if code := re.search(_OUT_OF_STOCK, error):
            return Refusal("stock", f"out of stock ({code[0]})")
        return Refusal("other", error)


def _reservation_problem(held: dict[str, Any], site: Site, needed: int) -> str | None:
    now = datetime.datetime.now(datetime.timezone.utc)
    start, end = held.get("StartDate"), held.get("EndDate")
    if held["InstanceType"] != site.machine.name:
        return f"is for {held['InstanceType']}, not {site.machine.name}. Set `machine_type: {held['InstanceType']}`"
    if start and start > now:
        return f"starts at {start:%Y-%m-%d %H:%M} UTC. Come back then"
    if end and end - _BLOCK_WIND_DOWN * (held.get("ReservationType") == "capacity-block") <= now:
        return f"ends at {end:%Y-%m-%d %H:%M} UTC, which is too late to use it. Name another"
    if held["State"] != "active":
        return f"is {held['State']}. Name an active one"
    if held["AvailableInstanceCount"] < needed:
        return f"has room for {held['AvailableInstanceCount']} more nodes, not {needed}. Lower `nodes`"
    return None
