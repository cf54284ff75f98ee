"""What a pool that sizes itself has on AWS beside its head: all that its nodes stand in, and the head's rights."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

import pulumi
import pulumi_aws as aws

from gpupool.clouds.account import MachineImage
from gpupool.clouds.aws.access import NodeProfile
from gpupool.clouds.aws.account import AwsAccount
from gpupool.clouds.aws.backstop import INSTANCES, LEASE_TAG, TERMINATE, BackstopSchedules, allow
from gpupool.clouds.aws.head_api import LAUNCH_TOKEN
from gpupool.clouds.aws.instances import Ec2Instance
from gpupool.clouds.aws.machines import DISK_MIB_PER_SECOND, image_of, packed_user_data
from gpupool.clouds.aws.network import AwsRegion, declare_interfaces
from gpupool.clouds.aws.schedules import schedule_prefix
from gpupool.clouds.aws.session import query_fields
from gpupool.clouds.boot_disk import boot_disk_of
from gpupool.clouds.context import ClusterContext, Fields, LocatedGroup
from gpupool.clouds.names import name_part
from gpupool.clouds.ranges import LaunchedNodes, describe_scaling, describe_template
from gpupool.clouds.tags import ID_TAG, LAUNCH_TAG, POOL_TAG

# What a launch names or makes, and is bounded by the subnets, the security group and the tags that it must have.
_INCIDENTAL = ("launch-template", "placement-group", "capacity-reservation", "snapshot")
_TAGGED_AT_LAUNCH = ("volume", "network-interface", "spot-instances-request")


class AwsRange:
    """Declares it for one pool. `head` is the group of that pool's head."""

    def __init__(
        self,
        context: ClusterContext,
        head: LocatedGroup,
        region: AwsRegion,
        firewall: aws.ec2.SecurityGroup,
        backstop: BackstopSchedules,
        account: AwsAccount,
    ) -> None:
        self.for_head: list[pulumi.Resource] = []
        """What the head's instance depends on."""
        self._context = context
        self._head = head
        self._spec = head.pool.spec
        self._region = region
        self._firewall = firewall
        self._backstop = backstop
        self._account = account
        self._prefix = f"gpupool-{context.id}-{head.label}"
        self._tags = context.tags(head)
        self._stand_in: list[pulumi.Resource] = [firewall, backstop.policy]
        self._subnets: dict[str, pulumi.Input[str]] = {}
        self._images: dict[str, MachineImage] = {}
        self._interfaces: dict[str, aws.ec2.LaunchTemplate] = {}
        self._groups: dict[str, aws.ec2.PlacementGroup] = {}

    def declare(self, instances: list[Ec2Instance], nodes: NodeProfile, head: NodeProfile, home: AwsRegion) -> Fields:
        """Declare all of it, and return the pool's `Scaling`. `instances` are those that the pool has now."""
        assert head.role, "A head always has a role of the stack's own."
        context, first = self._context, self._head.launches[0]
        templates = [self._template(each, nodes.name) for each in self._head.launches]
        self._keep_what_is_in_use(instances)
        self._stand_in += [*nodes.policies, *filter(None, [nodes.profile])]
        launched = LaunchedNodes(context, self._head, self._stand_in)
        secret = aws.secretsmanager.Secret(
            context.name_of("secret", self._head),
            name=self._prefix,
            recovery_window_in_days=0,
            tags=self._tags,
            opts=self._region.options(depends_on=[head.role], delete_before_replace=True),
        )
        roles = [nodes.role.arn] if nodes.role else self._account.roles_of_profile(str(self._spec.instance_profile))
        policy = aws.iam.RolePolicy(
            context.name_of("head-launch-policy", self._head),
            name="launch",
            role=head.role.name,
            policy=pulumi.Output.from_input(self._statements(roles, secret.arn)).apply(lambda known: allow(*known)),
            opts=home.options(depends_on=[launched]),
        )
        self.for_head = [launched, policy]
        details = {
            "schedule_prefix": schedule_prefix(context.id),
            "first_lease_seconds": str(self._backstop.first_seconds(first)),
            "backstop_role": self._backstop.role.arn,
            "backstop_target": TERMINATE,
            **self._addresses(),
        }
        return describe_scaling(context, self._head, templates, secret.arn, details)

    def _subnet(self, zone: str) -> pulumi.Input[str]:
        if zone not in self._subnets:
            if self._spec.subnet:
                self._subnets[zone] = self._spec.subnet
            else:
                self._stand_in.append(self._region.subnet(zone))
                self._subnets[zone] = self._region.subnet(zone).id
        return self._subnets[zone]

    def _placement_group(self, zone: str) -> aws.ec2.PlacementGroup:
        if zone not in self._groups:
            self._groups[zone] = aws.ec2.PlacementGroup(
                self._context.name_of(f"launch-group.{zone}", self._head),
                name=f"{self._prefix}.{zone}",
                strategy="cluster",
                tags=self._tags,
                opts=self._region.options(),
            )
            self._stand_in.append(self._groups[zone])
        return self._groups[zone]

    def _keep_what_is_in_use(self, instances: list[Ec2Instance]) -> None:
        """Declare what the nodes of an earlier definition stand in. They leave only once they have no job."""
        for each in instances:
            if LAUNCH_TAG in each.tags and each.region == self._region.name:
                self._subnet(each.zone)
                if each.placement_group == f"{self._prefix}.{each.zone}":
                    self._placement_group(each.zone)

    def _addresses(self) -> dict[str, pulumi.Input[str]]:
        """An Elastic IP for each node, where those have several network cards."""
        addresses: dict[str, pulumi.Input[str]] = {}
        for node in self._head.launches[0].group.nodes if self._head.pool.waiting_addresses else []:
            # The head moves it from node to node. What the provider reads back of that is no change.
            options = self._region.options(ignore_changes=["instance", "networkInterface", "associateWithPrivateIp"])
            name = self._context.name_of(f"launch-address.{node}", self._head)
            addresses[f"address {node}"] = aws.ec2.Eip(name, domain="vpc", tags=self._tags, opts=options).id
        return addresses

    def _image(self, nodes: LocatedGroup) -> MachineImage:
        machine = nodes.machine.name
        if machine not in self._images:
            self._images[machine] = image_of(self._context, self._account, nodes, f"image.{name_part(machine)}")
        return self._images[machine]

    def _network(self, nodes: LocatedGroup) -> dict[str, object]:
        zone, subnet = nodes.location.zone, self._subnet(nodes.location.zone)
        if not nodes.uses_efa:
            card = {"DeviceIndex": 0, "SubnetId": subnet, "Groups": [self._firewall.id], "DeleteOnTermination": True}
            return {"NetworkInterfaces": [{**card, "AssociatePublicIpAddress": not self._spec.private}]}
        site = f"{nodes.machine.name}.{zone}"
        if site not in self._interfaces:
            name = self._context.name_of(f"interfaces.{name_part(site)}", self._head)
            self._interfaces[site] = declare_interfaces(
                self._region, name, f"{self._prefix}.{site}", nodes, subnet, self._firewall.id
            )
        return {"LaunchTemplate": {"LaunchTemplateId": self._interfaces[site].id, "Version": "1"}}

    def _capacity(self, nodes: LocatedGroup) -> dict[str, object]:
        location = nodes.location
        placement = {"AvailabilityZone": location.zone}
        if location.capacity == "spot":
            once = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
            return {"Placement": placement, "InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": once}}
        arguments: dict[str, object] = {"Placement": placement, "InstanceInitiatedShutdownBehavior": "terminate"}
        if location.capacity == "reserved":
            target = {"CapacityReservationTarget": {"CapacityReservationId": self._spec.reservation}}
            arguments["CapacityReservationSpecification"] = target
            placement["Tenancy"] = location.details["tenancy"]
            if location.details["placement_group"]:
                placement["GroupName"] = location.details["placement_group"]
            if location.details["block"]:
                arguments["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
        return arguments

    def _tag_specifications(self, nodes: LocatedGroup) -> list[dict[str, object]]:
        common = {**self._tags, LAUNCH_TAG: LAUNCH_TOKEN}
        own = {"Name": f"{pulumi.get_stack()}-{nodes.label}", LEASE_TAG: "true", **boot_disk_of(nodes, {}).tags}
        by_kind = {"instance": common | own, "volume": common, "network-interface": common}
        if nodes.location.capacity == "spot":
            by_kind["spot-instances-request"] = common
        return [
            {"ResourceType": kind, "Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}
            for kind, tags in by_kind.items()
        ]

    def _template(self, nodes: LocatedGroup, profile: pulumi.Input[str]) -> Fields:
        location, image = nodes.location, self._image(nodes)
        disk = {
            "VolumeSize": max(math.ceil(self._spec.disk), image["gb"]),
            "VolumeType": "gp3",
            "Throughput": DISK_MIB_PER_SECOND,
            "Encrypted": True,
            "DeleteOnTermination": True,
        }
        arguments = {
            "ImageId": image["id"],
            "InstanceType": nodes.machine.name,
            "MinCount": 1,
            "MaxCount": 1,
            "IamInstanceProfile": {"Name": profile},
            "MetadataOptions": {"HttpTokens": "required", "HttpEndpoint": "enabled", "HttpPutResponseHopLimit": 1},
            "BlockDeviceMappings": [
                {"DeviceName": self._account.root_device(location.region, image["id"]), "Ebs": disk}
            ],
            "TagSpecifications": self._tag_specifications(nodes),
            **self._network(nodes),
            **self._capacity(nodes),
        }
        block = self._spec.reservation if location.details.get("block") else None
        ends = self._account.block_ends(location.region, block) if block else None
        watch = self._context.watch(nodes, self._backstop.first_seconds(nodes), ends, schedule_prefix(self._context.id))
        packed_user_data(nodes, self._context.user_data(nodes, nodes.group.nodes[0], watch))
        # A group makes a lack of stock likelier, which only EFA's speed is worth. A reservation has its own.
        is_grouped = nodes.uses_efa and location.capacity != "reserved"
        request = pulumi.Output.from_input(arguments).apply(
            lambda known: json.dumps(query_fields("RunInstances", known))
        )
        return describe_template(
            nodes, request, self._placement_group(location.zone).name if is_grouped else None, watch
        )

    def _statements(
        self, node_roles: Sequence[pulumi.Input[str]], secret: pulumi.Input[str]
    ) -> list[dict[str, object]]:
        """What the head may do: launch these types of machine in this network with the pool's tags, and end them."""

        def arn(kind: str, name: pulumi.Input[str] = "*") -> pulumi.Output[str]:
            return pulumi.Output.concat(f"arn:aws:ec2:{self._region.name}:*:{kind}/", name)

        def tagged(key: str) -> dict[str, dict[str, object]]:
            equal = {f"aws:{key}/{ID_TAG}": self._context.id, f"aws:{key}/{POOL_TAG}": self._head.label}
            return {"StringEquals": {**equal}, "StringLike": {f"aws:{key}/{LAUNCH_TAG}": "*"}}

        of_its_types = tagged("RequestTag")
        of_its_types["StringEquals"]["ec2:InstanceType"] = list(self._images)
        used = [arn("image", image["id"]) for image in self._images.values()]
        used += [arn("subnet", subnet) for subnet in self._subnets.values()]
        used += [arn("security-group", self._firewall.id), *map(arn, _INCIDENTAL + _TAGGED_AT_LAUNCH)]
        while_launching = {"StringEquals": {"ec2:CreateAction": "RunInstances"}}
        of_its_pool = {"StringEquals": tagged("ResourceTag")["StringEquals"]}
        schedules = f"arn:aws:scheduler:*:*:schedule/default/{schedule_prefix(self._context.id)}*"
        ending = ["ec2:TerminateInstances", "ec2:CancelSpotInstanceRequests"]
        return [
            {"Action": ["ec2:RunInstances"], "Resource": INSTANCES, "Condition": of_its_types},
            {"Action": ["ec2:RunInstances"], "Resource": used},
            {"Action": ["ec2:CreateTags"], "Resource": "*", "Condition": while_launching},
            {"Action": ["iam:PassRole"], "Resource": node_roles},
            {"Action": ending, "Resource": "*", "Condition": tagged("ResourceTag")},
            {"Action": ["ec2:AssociateAddress"], "Resource": "*", "Condition": of_its_pool},
            {"Action": ["ec2:DescribeInstances"], "Resource": "*"},
            {"Action": ["scheduler:CreateSchedule", "scheduler:DeleteSchedule"], "Resource": schedules},
            {"Action": ["secretsmanager:GetSecretValue", "secretsmanager:PutSecretValue"], "Resource": secret},
            # An account's first spot request makes this role, with the caller's rights.
            {"Action": ["iam:CreateServiceLinkedRole"], "Resource": "arn:aws:iam::*:role/aws-service-role/spot.*"},
        ]
