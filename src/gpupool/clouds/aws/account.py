"""What gpupool asks of AWS outside Pulumi."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

from gpupool.clouds.aws import quotas, refusals, sweeping
from gpupool.clouds.aws.instances import State, instances_of
from gpupool.clouds.aws.session import AwsError, Described, Session
from gpupool.clouds.contract import Found, Landing, Quota, Refusal, Unfit
from gpupool.errors import ProvisionError
from gpupool.placement import Site
from gpupool.spec import PoolSpec

# AWS starts to terminate a Capacity Block's instances this long before its end.
_BLOCK_WIND_DOWN = datetime.timedelta(minutes=30)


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
        zones = {}
        # A pool whose stored landing lacks this has a placement group with or without EFA, and keeps it.
        details: dict[str, str | bool] = {"group_only_with_efa": True}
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
            if needed > 0 and (problem := _reservation_problem(held, site, needed, self._room(site.region, held))):
                raise Unfit(f"The {what} {problem}.")
            zones[what] = held["AvailabilityZone"]
            details["block"] = held.get("ReservationType") == "capacity-block"
            details["placement_group"] = held.get("PlacementGroupArn", "").rpartition("/")[2]
            details["tenancy"] = held.get("Tenancy", "default")
        if len(set(zones.values())) > 1:
            raise Unfit(f"The zones differ: {', '.join(f'{who} is in {zone}' for who, zone in zones.items())}.")
        return [Landing.of(pool, site, zone, **details) for zone in set(zones.values()) or self._offered(site)]

    def block_ends(self, region: str, reservation: str) -> float | None:
        """When AWS starts to terminate a Capacity Block's instances. It is asked anew, as a block can be extended."""
        what = f"reservation {reservation}"
        end = self._describe(region, "capacity_reservations", what, CapacityReservationIds=[reservation]).get("EndDate")
        return (end - _BLOCK_WIND_DOWN).timestamp() if end else None

    def _room(self, region: str, held: Described) -> int:
        """A reservation's free places, with those that ending instances are about to give up."""
        ending = self.session.instances(region, Filters=[{"Name": "instance-state-name", "Values": ["shutting-down"]}])
        leaving = [each for each in ending if each.get("CapacityReservationId") == held["CapacityReservationId"]]
        return min(held["AvailableInstanceCount"] + len(leaving), held["TotalInstanceCount"])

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
            if not (error.is_absence or error.code == "ValidationException"):
                raise
            raise ProvisionError(f"The machine image {name} was not found. {error} Set `machine_image`.") from None
        sizes = [each["Ebs"].get("VolumeSize", 0) for each in image.get("BlockDeviceMappings", []) if "Ebs" in each]
        return {"id": image["ImageId"], "gb": max(sizes, default=0)}

    def check_instance_profile(self, name: str) -> None:
        """A launch cannot tell a wrong name from a profile that is not visible yet, and would keep trying."""
        try:
            self.session.call("iam", None, "get_instance_profile", InstanceProfileName=name)
        except AwsError as error:
            # The right to use a profile does not imply the right to read it.
            if error.is_absence:
                raise ProvisionError(f"There is no instance profile {name}. Check `instance_profile`.") from None

    def bucket_region(self, name: str) -> str:
        return self.session.bucket_region(name)

    def quotas(self, pool: PoolSpec, site: Site, nodes: int, stack_id: str | None = None) -> list[Quota]:
        return quotas.quotas(self.session, pool, site, nodes, stack_id)

    def _in_state(self, state: State, stack_id: str, regions: Sequence[str]) -> list[Found]:
        listed = [each for region in regions for each in instances_of(self.session, region, stack_id)]
        return [each.found() for each in listed if each.state == state]

    def instances(self, stack_id: str, regions: Sequence[str]) -> list[Found]:
        return self._in_state("running", stack_id, regions)

    def ending(self, stack_id: str, regions: Sequence[str]) -> list[Found]:
        return self._in_state("ending", stack_id, regions)

    def find(self, stack_id: str | None, regions: Sequence[str] | None) -> list[Found]:
        return sweeping.find(self.session, stack_id, regions)

    def remove(self, found: Sequence[Found]) -> None:
        sweeping.remove(self.session, found)

    def stop(self, found: Sequence[Found]) -> None:
        sweeping.stop(self.session, found)

    def classify(self, error: str, site: Site, nodes: int) -> Refusal:
        return refusals.classify(error, site, nodes)


def _reservation_problem(held: Described, site: Site, needed: int, room: int) -> str | None:
    now = datetime.datetime.now(datetime.timezone.utc)
    start, end = held.get("StartDate"), held.get("EndDate")
    if held["InstanceType"] != site.machine.name:
        return f"is for {held['InstanceType']}, not {site.machine.name}. Set `machine_type: {held['InstanceType']}`"
    if held["InstancePlatform"] != "Linux/UNIX":
        return f"is for {held['InstancePlatform']}, and the nodes run Linux/UNIX. Name another"
    if start and start > now:
        return f"starts at {start:%Y-%m-%d %H:%M} UTC. Come back then"
    if end and end - _BLOCK_WIND_DOWN * (held.get("ReservationType") == "capacity-block") <= now:
        return f"ends at {end:%Y-%m-%d %H:%M} UTC, which is too late to use it. Name another"
    if held["State"] != "active":
        return f"is {held['State']}. Name an active one"
    if room < needed:
        return f"has room for {room} more nodes, not {needed}. Lower `nodes`"
    return None
