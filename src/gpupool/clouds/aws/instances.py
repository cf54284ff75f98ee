"""A stack's instances as EC2 has them now, which is more than Pulumi's state tells a program."""

from __future__ import annotations

from dataclasses import dataclass

from gpupool.clouds.aws.head_api import STATES
from gpupool.clouds.aws.session import AwsSession, Described, tags_of
from gpupool.clouds.scan import CloudResource, list_price
from gpupool.clouds.tags import ID_TAG
from gpupool.node.head.cloud.api import InstanceState


@dataclass(frozen=True)
class Ec2Instance:
    """An instance that is not terminated yet."""

    id: str
    state: InstanceState
    machine_type: str
    region: str
    zone: str
    tags: dict[str, str]
    launched: float
    placement_group: str | None
    reservation: str | None
    image: str

    def found(self) -> CloudResource:
        """The instance as a scan lists it. Only a running one has a start and a price."""
        running = self.state == "running"
        price = list_price("aws", self.machine_type) if running else 0.0
        started = self.launched if running else None
        return CloudResource(
            "aws", "instance", self.id, self.region, self.tags, price, started, zone=self.zone, image=self.image
        )


def tagged(stack_id: str | None) -> list[Described]:
    """The filter for what one stack has made, or any."""
    return [{"Name": f"tag:{ID_TAG}", "Values": [stack_id]} if stack_id else {"Name": "tag-key", "Values": [ID_TAG]}]


def instances_of(session: AwsSession, region: str, stack_id: str | None) -> list[Ec2Instance]:
    """The instances that one stack, or any, has in a region."""
    return [
        Ec2Instance(
            id=each["InstanceId"],
            state=STATES[each["State"]["Name"]],
            machine_type=each["InstanceType"],
            region=region,
            zone=each["Placement"]["AvailabilityZone"],
            tags=tags_of(each),
            launched=each["LaunchTime"].timestamp(),
            placement_group=each["Placement"].get("GroupName") or None,
            reservation=each.get("CapacityReservationId"),
            image=each["ImageId"],
        )
        for each in session.instances(region, Filters=tagged(stack_id))
        if each["State"]["Name"] in STATES
    ]
