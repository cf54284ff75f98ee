"""What gpupool asks of AWS outside Pulumi."""

from __future__ import annotations

import datetime
import logging
from collections.abc import Sequence

from gpupool.clouds.account import MachineImage, Quota
from gpupool.clouds.aws import failures, quotas, sweeping
from gpupool.clouds.aws.buckets import S3Buckets
from gpupool.clouds.aws.images import Amis, EcrContainers, in_regions
from gpupool.clouds.aws.instances import instances_of
from gpupool.clouds.aws.session import AwsError, AwsSession, Described
from gpupool.clouds.errors import LaunchFailure, UnusableOffer
from gpupool.clouds.location import Location
from gpupool.clouds.scan import CloudResource, ResourceScan
from gpupool.errors import ProvisionError
from gpupool.node.head.cloud.api import InstanceState
from gpupool.placement import Offer
from gpupool.spec import PoolSpec

log = logging.getLogger(__name__)

# AWS starts to terminate a Capacity Block's instances this long before its end.
_BLOCK_WIND_DOWN = datetime.timedelta(minutes=30)


class AwsAccount:
    """The `CloudAccount` of the user's AWS credentials."""

    def __init__(self) -> None:
        self.session = AwsSession()
        self.buckets = S3Buckets(self.session)
        self.machine_images = Amis(self.session)
        self.containers = EcrContainers(self.session)

    def check(self) -> str:
        """The ARN that the credentials belong to."""
        return self.session.call("sts", None, "get_caller_identity")["Arn"]

    def bucket_credentials(self) -> dict[str, str]:
        """The current access key, secret and session token."""
        return self.session.credentials()

    def _describe(self, region: str, action: str, what: str, **arguments: object) -> Described:
        """The one thing that a listing should give. Raises UnusableOffer if it gives none."""
        found = []
        try:
            reply = self.session.call("ec2", region, f"describe_{action}", **arguments)
            found = reply.get(action.title().replace("_", ""), [])
        except AwsError as error:
            if not (error.is_absence or error.code.startswith("Invalid")):
                raise
        if not found:
            raise UnusableOffer(f"There is no {what} in {region}. Check it, and the pool's regions.")
        return found[0]

    def locate(self, pool: PoolSpec, offer: Offer, needed: int) -> list[Location]:
        """The zones that sell an offer, or the one that its zone, subnet and reservation agree on."""
        zones = {}
        # A pool whose stored location lacks this has a placement group with or without EFA, and keeps it.
        details: dict[str, str | bool] = {"group_only_with_efa": True}
        if offer.zone:
            named = {"Name": "zone-id" if "-az" in offer.zone else "zone-name", "Values": [offer.zone]}
            described = self._describe(offer.region, "availability_zones", f"zone {offer.zone}", Filters=[named])
            zones["the pool"] = described["ZoneName"]
        if pool.subnet:
            subnet = self._describe(offer.region, "subnets", f"subnet {pool.subnet}", SubnetIds=[pool.subnet])
            zones[pool.subnet] = subnet["AvailabilityZone"]
            details["vpc"] = subnet["VpcId"]
        if offer.capacity == "reserved" and pool.reservation != "create":
            what = f"reservation {pool.reservation}"
            held = self._describe(
                offer.region, "capacity_reservations", what, CapacityReservationIds=[pool.reservation]
            )
            if needed > 0:
                problem = _reservation_problem(held, offer, needed, self._room(offer.region, held))
                if problem:
                    raise UnusableOffer(f"The {what} {problem}.")
            zones[what] = held["AvailabilityZone"]
            details["block"] = held.get("ReservationType") == "capacity-block"
            details["placement_group"] = held.get("PlacementGroupArn", "").rpartition("/")[2]
            details["tenancy"] = held.get("Tenancy", "default")
        if len(set(zones.values())) > 1:
            whose = ", ".join(f"{who} is in {zone}" for who, zone in zones.items())
            raise UnusableOffer(f"The zones differ: {whose}.")
        return [Location.of(pool, offer, zone, **details) for zone in set(zones.values()) or self._offered(offer)]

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

    def _offered(self, offer: Offer) -> list[str]:
        named = [{"Name": "instance-type", "Values": [offer.machine.name]}]
        reply = self.session.call(
            "ec2", offer.region, "describe_instance_type_offerings", LocationType="availability-zone", Filters=named
        )
        if zones := sorted(offer["Location"] for offer in reply.get("InstanceTypeOfferings", [])):
            return zones
        raise UnusableOffer(
            f"No zone of {offer.region} offers {offer.machine.name}. Check its name, or try another region."
        )

    def image(self, region: str, name: str) -> MachineImage:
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

    def root_device(self, region: str, image: str) -> str:
        """The name of the device that an AMI boots from."""
        return self._describe(region, "images", f"image {image}", ImageIds=[image])["RootDeviceName"]

    def check_instance_profile(self, name: str) -> None:
        """Raise if there is no such profile. A launch would take it for one not visible yet, and keep trying."""
        try:
            self.session.call("iam", None, "get_instance_profile", InstanceProfileName=name)
        except AwsError as error:
            # The right to use a profile does not imply the right to read it.
            if error.is_absence:
                raise ProvisionError(f"There is no instance profile {name}. Check `instance_profile`.") from None
            log.info("Could not check the instance profile %s: %s", name, error)

    def roles_of_profile(self, name: str) -> list[str]:
        """The ARN of an instance profile's role, which a head must be allowed to pass on."""
        profile = self.session.call("iam", None, "get_instance_profile", InstanceProfileName=name)["InstanceProfile"]
        return [role["Arn"] for role in profile["Roles"]]

    def bucket_region(self, name: str) -> str:
        """The region that a bucket is in."""
        return self.session.bucket_region(name)

    def quotas(self, pool: PoolSpec, offer: Offer, nodes: int, stack_id: str | None = None) -> list[Quota]:
        """The quotas of vCPUs, networks, addresses and disks that the nodes draw on."""
        return quotas.quotas(self.session, pool, offer, nodes, stack_id)

    def _in_state(self, state: InstanceState, stack_id: str, regions: Sequence[str]) -> list[CloudResource]:
        listed = [each for region in regions for each in instances_of(self.session, region, stack_id)]
        return [each.found() for each in listed if each.state == state]

    def instances(self, stack_id: str, regions: Sequence[str]) -> list[CloudResource]:
        """A stack's pending and running instances."""
        return self._in_state("running", stack_id, regions)

    def launched_nodes(self, stack_id: str, region: str) -> list[CloudResource]:
        """The instances that a stack's heads have launched in a region, and their schedules."""
        return [each for each in sweeping.instances_and_schedules(self.session, region, stack_id) if each.is_launched]

    def every_instance(self, scan: ResourceScan) -> list[CloudResource]:
        """The running and stopped instances of all stacks, in every region."""
        listed = in_regions(self.session, scan, None, "instances", lambda each: instances_of(self.session, each, None))
        return [each.found() for each in listed if each.state != "ending"]

    def ending(self, stack_id: str, regions: Sequence[str]) -> list[CloudResource]:
        """A stack's instances that are shutting down."""
        return self._in_state("ending", stack_id, regions)

    def find(self, stack_id: str | None, regions: Sequence[str] | None) -> list[CloudResource]:
        """What carries a stack's tag, or any stack's, in these regions and in IAM and S3."""
        return sweeping.find(self.session, stack_id, regions)

    def remove(self, found: Sequence[CloudResource]) -> None:
        """Delete these, instances first."""
        sweeping.remove(self.session, found)

    def stop(self, found: Sequence[CloudResource]) -> None:
        """Tag and stop the instances among these, and disable their backstops."""
        sweeping.stop(self.session, found)

    def classify(self, error: str, offer: Offer, nodes: int) -> LaunchFailure:
        """Say what kind of failure an error is."""
        return failures.classify(error, offer, nodes)


def _reservation_problem(held: Described, offer: Offer, needed: int, room: int) -> str | None:
    now = datetime.datetime.now(datetime.timezone.utc)
    start = held.get("StartDate")
    end = held.get("EndDate")
    is_block = held.get("ReservationType") == "capacity-block"
    if held["InstanceType"] != offer.machine.name:
        return f"is for {held['InstanceType']}, not {offer.machine.name}. Set `machine_type: {held['InstanceType']}`"
    if held["InstancePlatform"] != "Linux/UNIX":
        return f"is for {held['InstancePlatform']}, and the nodes run Linux/UNIX. Name another"
    if start and start > now:
        return f"starts at {start:%Y-%m-%d %H:%M} UTC. Come back then"
    if end and (end - _BLOCK_WIND_DOWN if is_block else end) <= now:
        return f"ends at {end:%Y-%m-%d %H:%M} UTC, which is too late to use it. Name another"
    if held["State"] != "active":
        return f"is {held['InstanceState']}. Name an active one"
    if room < needed:
        return f"has room for {room} more nodes, not {needed}. Lower `nodes`"
    return None
