"""A stack's resources on AWS."""

from __future__ import annotations

import base64
import functools
import math
from collections.abc import Callable
from typing import Any, cast

import pulumi
import pulumi_aws as aws

from gpupool.clouds.aws import access
from gpupool.clouds.aws.account import AwsAccount
from gpupool.clouds.aws.backstop import LEASE_TAG, BackstopSchedules
from gpupool.clouds.aws.instances import Ec2Instance, instances_of
from gpupool.clouds.aws.machines import DISK_MIB_PER_SECOND, image_of, packed_user_data
from gpupool.clouds.aws.network import AwsRegion, declare_interfaces, efa_interfaces
from gpupool.clouds.aws.range import AwsRange
from gpupool.clouds.aws.schedules import schedule_prefix
from gpupool.clouds.aws.session import AwsError
from gpupool.clouds.boot_disk import boot_disk_of
from gpupool.clouds.context import ClusterContext, Declaration, LocatedGroup, refuse_to_replace
from gpupool.clouds.provider import shared_account
from gpupool.clouds.tags import LAUNCH_TAG, POOL_TAG, REPLACES_TAG, UNSAVED_TAG
from gpupool.node.cloud_config import Watch
from gpupool.util.log import ignoring

# Only new nodes take these. For most of them, the provider would stop or replace a running one.
_FIXED_AT_LAUNCH = [
    "userDataBase64",
    "capacityReservationSpecification",
    "placementGroup",
    "tenancy",
    "rootBlockDevice.throughput",
]


def declare(context: ClusterContext, groups: list[LocatedGroup]) -> Declaration:
    """Declare a stack's bucket, its backstop, and each group's role, network and instances."""
    account = cast(AwsAccount, shared_account("aws", None))
    declared = Declaration()
    region = functools.cache(lambda name: AwsRegion(context, name))
    # The bucket and the roles stay in one region, wherever failover takes the nodes.
    home = region(context.sticky(context.name_of("aws.home"), groups[0].location.region))
    storage = context.placement.spec.storage
    if storage == "auto":
        declared.storage = access.declare_bucket(context, home)
    elif storage != "none":
        declared.storage = access.named_bucket(context, account)
    instances = _instances(account, context, groups)
    declared.running = [each.id for each in instances if each.state == "running" and LAUNCH_TAG not in each.tags]
    backstop = BackstopSchedules(context, home, instances)
    declared.watch_additions = {
        "schedule_prefix": schedule_prefix(context.id),
        "backstop_seconds": context.placement.backstop,
    }
    for located in groups:
        if located.spec.instance_profile:
            account.check_instance_profile(located.spec.instance_profile)
        profile = access.instance_profile(context, located, home, declared.storage, backstop)
        own = [each for each in instances if each.tags.get(POOL_TAG) == located.label]
        nodes = AwsNodes(context, located, region, own, backstop, declared)
        if located.is_head:
            launched = AwsRange(context, located, nodes.region, nodes.firewall(nodes.region.name), backstop, account)
            for_nodes = access.instance_profile(context, located.launches[0], home, declared.storage, backstop)
            declared.pools[located.pool.name] = {"scaling": launched.declare(own, for_nodes, profile, home)}
            profile.policies += launched.for_head
        nodes.declare(account, profile)
    return declared


def _instances(account: AwsAccount, context: ClusterContext, groups: list[LocatedGroup]) -> list[Ec2Instance]:
    """The stack's instances, wherever its groups are or failover may have had them."""
    current = {located.location.region for located in groups}
    found = [each for region in current for each in instances_of(account.session, region, context.id)]
    for region in {offer.region for located in groups for offer in located.group.offers} - current:
        # A fallback that the account cannot use must not stop a pool that does not need it.
        with ignoring(f"listing the instances in {region}", AwsError):
            found += instances_of(account.session, region, context.id)
    return found


class AwsNodes:
    """One group's instances, with the firewall, placement group and reservation that they stand in."""

    def __init__(
        self,
        context: ClusterContext,
        located: LocatedGroup,
        regions: Callable[[str], AwsRegion],
        instances: list[Ec2Instance],
        backstop: BackstopSchedules,
        declared: Declaration,
    ) -> None:
        self.context = context
        self.located = located
        self.instances = [each for each in instances if LAUNCH_TAG not in each.tags]
        self.declared = declared
        self.regions = regions
        self.region = regions(located.location.region)
        self.backstop = backstop
        self.name = functools.partial(context.name_of, located=located)
        self.tags = context.tags(located)
        self.cards = efa_interfaces(located.machine.name, located.machine.efa_interfaces)
        self.first_location = context.sticky(self.name("first-site"), [located.location.region, located.location.zone])
        self.firewall = functools.cache(self._declare_firewall)
        self.placement_group = functools.cache(self._declare_placement_group)

    def declare(self, account: AwsAccount, profile: access.NodeProfile) -> None:
        """Declare each of the group's instances, with its backstop."""
        located = self.located
        spec = located.spec
        image = image_of(self.context, account, located, "head-image" if located.is_head else "image")
        shared = {
            "ami": image["id"],
            "instance_type": located.machine.name,
            "availability_zone": located.location.zone,
            "iam_instance_profile": profile.name,
            "instance_initiated_shutdown_behavior": None if located.location.capacity == "spot" else "terminate",
            "metadata_options": {
                "http_tokens": "required",
                "http_endpoint": "enabled",
                "http_put_response_hop_limit": 1,
            },
            "root_block_device": {
                "volume_size": max(math.ceil(spec.disk), image["gb"]),
                "volume_type": "gp3",
                "throughput": None if located.is_head else DISK_MIB_PER_SECOND,
                "encrypted": True,
                "delete_on_termination": True,
            },
            "volume_tags": self.tags,
            **self._network(),
            **self._capacity(),
        }
        self._keep_what_is_in_use()
        block = spec.reservation if located.location.details.get("block") else None
        ends = account.block_ends(self.region.name, block) if block else None
        watch = self.context.watch(
            located, self.backstop.first_seconds(located), ends, schedule_prefix(self.context.id)
        )
        # A destroy that is cut short must not have taken from a running node the roles that end it.
        needs = [located.stored_location, self.backstop.policy, *profile.policies]
        for name in located.group.nodes:
            self._node(name, shared, watch, needs)

    def _name_in(self, place: str, role: str) -> str:
        """A logical name for one region or zone. What a group leaves behind there can so outlast its move."""
        return self.name(role if place in self.first_location else f"{role}.{place}")

    def _declare_firewall(self, region: str) -> aws.ec2.SecurityGroup:
        return self.regions(region).firewall(self._name_in(region, "firewall"), self.located)

    def _placement_group_name(self, zone: str) -> str:
        return f"gpupool-{self.context.id}-{self.located.label}-{zone}"

    def _declare_placement_group(self, region: str, zone: str) -> aws.ec2.PlacementGroup:
        return aws.ec2.PlacementGroup(
            self._name_in(zone, "placement-group"),
            name=self._placement_group_name(zone),
            strategy="cluster",
            tags=self.tags,
            opts=self.regions(region).options(),
        )

    def _keep_what_is_in_use(self) -> None:
        """Declare what ending nodes, and nodes that stay, stand in. Deleting it would wait for them, or fail."""
        for each in self.instances:
            stays = each.state == "running" and each.zone == self.located.location.zone
            if each.state == "ending" and not self.located.spec.subnet:
                self.regions(each.region).subnet(each.zone)
                self.firewall(each.region)
            if (stays or each.state == "ending") and each.placement_group == self._placement_group_name(each.zone):
                self.placement_group(each.region, each.zone)

    def _network(self) -> dict[str, Any]:
        subnet = self.located.spec.subnet or self.region.subnet(self.located.location.zone).id
        firewall = self.firewall(self.region.name).id
        public = not self.located.spec.private
        if not self.located.uses_efa:
            return {"subnet_id": subnet, "vpc_security_group_ids": [firewall], "associate_public_ip_address": public}
        # Only a launch template can ask for EFA.
        name = f"gpupool-{self.context.id}-{self.located.label}"
        template = declare_interfaces(self.region, self.name("interfaces"), name, self.located, subnet, firewall)
        return {"launch_template": {"id": template.id, "version": "1"}}

    def _capacity(self) -> dict[str, Any]:
        """The arguments of an instance that say what kind of capacity it takes, and where that stands."""
        located = self.located
        location = located.location
        reservation: pulumi.Input[str] | None = located.spec.reservation
        arguments: dict[str, Any] = {"placement_group": location.details.get("placement_group") or None}
        group = None
        # A group makes a lack of stock likelier, which only EFA's speed is worth.
        grouped = located.uses_efa if location.details.get("group_only_with_efa") else located.clustered
        # An existing reservation already says where its machines stand.
        if grouped and (location.capacity != "reserved" or reservation == "create"):
            group = self.placement_group(location.region, location.zone)
            arguments["placement_group"] = group.name
        if location.capacity == "spot":
            once = {"spot_instance_type": "one-time", "instance_interruption_behavior": "terminate"}
            return {**arguments, "instance_market_options": {"market_type": "spot", "spot_options": once}}
        if location.capacity != "reserved":
            return arguments
        self._warn_of_nodes_outside(located.spec.reservation)
        if reservation == "create":
            made = aws.ec2.CapacityReservation(
                self.name("reservation"),
                instance_type=located.machine.name,
                instance_platform="Linux/UNIX",
                availability_zone=location.zone,
                instance_count=len(located.group.nodes),
                instance_match_criteria="targeted",
                end_date_type="limited",
                end_date=self.context.reservation_end(located),
                placement_group_arn=group and group.arn,
                tags=self.tags,
                opts=self.region.options(delete_before_replace=True),
            )
            reservation = made.id
            self.declared.reservations[located.pool.name] = made.id
        if location.details.get("block"):
            arguments["instance_market_options"] = {"market_type": "capacity-block"}
        if location.details.get("tenancy") == "dedicated":
            arguments["tenancy"] = "dedicated"
        target = {"capacity_reservation_target": {"capacity_reservation_id": reservation}}
        return {**arguments, "capacity_reservation_specification": target}

    def _warn_of_nodes_outside(self, reservation: str | None) -> None:
        staying = [
            each for each in self.instances if each.state == "running" and each.zone == self.located.location.zone
        ]
        if any(not each.reservation or reservation not in ("create", each.reservation) for each in staying):
            pulumi.log.warn(
                f"gpupool: Pool {self.located.pool.name} has running nodes outside its reservation. They stay as they "
                "are, and bill beside it. New nodes use it."
            )

    async def _in_turn(self, shared: dict[str, Any]) -> str:
        """The image's id, held back until all else that a launch needs exists and EC2 will take one more."""
        await pulumi.Output.from_input(shared).future()
        await self.region.take_turn()
        return shared["ami"]

    def _node(self, name: str, shared: dict[str, Any], watch: Watch, needs: list[pulumi.Resource]) -> None:
        located = self.located
        packed = packed_user_data(located, self.context.user_data(located, name, watch))
        tags = {**self.tags, "Name": f"{pulumi.get_stack()}-{name}"}
        named = [each for each in self.instances if each.tags.get("Name") == tags["Name"]]
        current = max(named, key=lambda each: (each.state == "running", each.launched), default=None)
        running = current is not None and current.state == "running"
        disk = boot_disk_of(located, current.tags if current else {})
        tags |= disk.tags
        replace_on = [*(f'tags["{tag}"]' for tag in disk.replacing), "instanceType"]
        if current and current.state == "stopped" and UNSAVED_TAG in current.tags:
            which = f"--region {current.region} --instance-ids {current.id}"
            refuse_to_replace(name, f"aws ec2 start-instances {which}", f"aws ec2 terminate-instances {which}")
        if current and not running:
            tags[REPLACES_TAG] = current.id
            replace_on.append(f'tags["{REPLACES_TAG}"]')
        elif current and REPLACES_TAG in current.tags:
            tags[REPLACES_TAG] = current.tags[REPLACES_TAG]
        if not running or (current and LEASE_TAG in current.tags):
            tags[LEASE_TAG] = "true"
        ignored = [*_FIXED_AT_LAUNCH]
        if disk.keeps_image:
            ignored.append("ami")
        if located.location.capacity == "reserved":
            # A Capacity Block's market is not always read back, which would look like a change.
            ignored.append("instanceMarketOptions")
        if not running and not pulumi.runtime.is_dry_run():
            shared = {**shared, "ami": self._in_turn(shared)}
        instance = aws.ec2.Instance(
            self.name(f"node.{name}"),
            **shared,
            user_data_base64=pulumi.Output.secret(base64.b64encode(packed).decode()),
            tags=tags,
            opts=self.region.options(
                ignore_changes=ignored,
                replace_on_changes=replace_on,
                delete_before_replace=True,
                depends_on=needs,
            ),
        )
        schedule = self.backstop.schedule(self.name(f"backstop.{name}"), located, self.region, instance.id)
        self.declared.backstops.append(schedule)
        host = instance.private_ip if located.spec.private else instance.public_ip
        if located.uses_efa and len(self.cards) > 1 and not located.spec.private:
            host = aws.ec2.Eip(
                self.name(f"address.{name}"),
                domain="vpc",
                network_interface=instance.primary_network_interface_id,
                tags=self.tags,
                # Moving it would send the old instance's id, which the provider has read back, with the new interface.
                opts=self.region.options(replace_on_changes=["networkInterface"], delete_before_replace=True),
            ).public_ip
        self.declared.nodes[name] = {
            "host": host,
            "private_host": instance.private_ip,
            "instance_id": instance.id,
            "launch_id": instance.id,
            "capacity_ends": watch.capacity_ends,
        }
