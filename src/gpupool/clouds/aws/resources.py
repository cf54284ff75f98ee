"""A stack's resources on AWS."""

from __future__ import annotations

import base64
import contextlib
import functools
import gzip
import math
from collections.abc import Callable
from typing import Any, cast

import pulumi
import pulumi_aws as aws

from gpupool.clouds.aws import access
from gpupool.clouds.aws.account import Account
from gpupool.clouds.aws.backstop import LEASE_TAG, Backstop
from gpupool.clouds.aws.instances import Instance, instances_of
from gpupool.clouds.aws.network import Region, efa_interfaces
from gpupool.clouds.aws.schedules import schedule_prefix
from gpupool.clouds.aws.session import AwsError
from gpupool.clouds.context import Context, Declared, Placed, refuse_to_replace
from gpupool.clouds.contract import POOL_TAG, REPLACES_TAG, SETUP_TAG, UNSAVED_TAG, shared_account
from gpupool.errors import SpecError
from gpupool.images.user_data import Watch, setup_digest

USER_DATA_BYTES = 16384
# gp3 gives 125 unless asked. This much needs no extra IOPS, and is about what the smallest GPU machines can take.
DISK_MIB_PER_SECOND = 500
_UBUNTU = "/aws/service/canonical/ubuntu/server/{}/stable/current/amd64/hvm/ebs-{}/ami-id"
_WITH_DRIVER = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-{}/latest/ami-id"
# Only new nodes take these. For most of them, the provider would stop or replace a running one.
_FIXED_AT_LAUNCH = [
    "userDataBase64",
    "capacityReservationSpecification",
    "placementGroup",
    "tenancy",
    "rootBlockDevice.throughput",
]


def declare(context: Context, groups: list[Placed]) -> Declared:
    account, declared = cast(Account, shared_account("aws", None)), Declared()
    region = functools.cache(lambda name: Region(context, name))
    # The bucket and the roles stay in one region, wherever failover takes the nodes.
    home = region(context.sticky(context.name_of("aws.home"), groups[0].landing.region))
    if (storage := context.placement.spec.storage) == "auto":
        declared.storage = access.declare_bucket(context, home)
    elif storage != "none":
        declared.storage = access.named_bucket(context, account)
    instances = _instances(account, context, groups)
    declared.running = [each.id for each in instances if each.state == "running"]
    backstop = Backstop(context, home, instances)
    declared.watch_additions = {
        "schedule_prefix": schedule_prefix(context.id),
        "backstop_seconds": context.placement.backstop,
    }
    for placed in groups:
        if placed.spec.instance_profile:
            account.check_instance_profile(placed.spec.instance_profile)
        profile = access.instance_profile(context, placed, home, declared.storage, backstop)
        own = [each for each in instances if each.tags.get(POOL_TAG) == placed.label]
        Nodes(context, placed, region, own, backstop, declared).declare(account, profile)
    return declared


def _instances(account: Account, context: Context, groups: list[Placed]) -> list[Instance]:
    """The stack's instances, wherever its groups are or failover may have had them."""
    landed = {placed.landing.region for placed in groups}
    found = [each for region in landed for each in instances_of(account.session, region, context.id)]
    for region in {site.region for placed in groups for site in placed.group.sites} - landed:
        # A fallback that the account cannot use must not stop a pool that does not need it.
        with contextlib.suppress(AwsError):
            found += instances_of(account.session, region, context.id)
    return found


class Nodes:
    """One group's instances, with the firewall, placement group and reservation that they stand in."""

    def __init__(
        self,
        context: Context,
        placed: Placed,
        regions: Callable[[str], Region],
        instances: list[Instance],
        backstop: Backstop,
        declared: Declared,
    ) -> None:
        self.context, self.placed, self.instances, self.declared = context, placed, instances, declared
        self.regions, self.region = regions, regions(placed.landing.region)
        self.backstop = backstop
        self.name = functools.partial(context.name_of, placed=placed)
        self.tags = context.tags(placed)
        self.cards = efa_interfaces(placed.machine.name, placed.machine.efa_interfaces)
        self.first_site = context.sticky(self.name("first-site"), [placed.landing.region, placed.landing.zone])
        self.firewall = functools.cache(self._declare_firewall)
        self.placement_group = functools.cache(self._declare_placement_group)

    def declare(self, account: Account, profile: access.Profile) -> None:
        placed, spec = self.placed, self.placed.spec
        wanted = spec.machine_image or self._stock_image()
        image = self.context.sticky(
            self.name("image"), account.image(self.region.name, wanted), [wanted, self.region.name]
        )
        shared = {
            "ami": image["id"],
            "instance_type": placed.machine.name,
            "availability_zone": placed.landing.zone,
            "iam_instance_profile": profile.name,
            "instance_initiated_shutdown_behavior": None if placed.landing.capacity == "spot" else "terminate",
            "metadata_options": {
                "http_tokens": "required",
                "http_endpoint": "enabled",
                "http_put_response_hop_limit": 1,
            },
            "root_block_device": {
                "volume_size": max(math.ceil(spec.disk), image["gb"]),
                "volume_type": "gp3",
                "throughput": DISK_MIB_PER_SECOND,
                "encrypted": True,
                "delete_on_termination": True,
            },
            "volume_tags": self.tags,
            **self._network(),
            **self._capacity(),
        }
        self._keep_what_is_in_use()
        block = spec.reservation if placed.landing.details.get("block") else None
        ends = account.block_ends(self.region.name, block) if block else None
        watch = self.context.watch(placed, self.backstop.first_seconds(placed), ends, schedule_prefix(self.context.id))
        # A destroy that is cut short must not have taken from a running node the roles that end it.
        needs = [placed.memory, self.backstop.policy, *profile.policies]
        for name in placed.group.nodes:
            self._node(name, shared, watch, needs)

    def _stock_image(self) -> str:
        release = self.placed.ubuntu
        if self.placed.boots_plain_ubuntu:
            return _UBUNTU.format(release, "gp2" if release == "22.04" else "gp3")
        return _WITH_DRIVER.format(release)

    def _name_in(self, place: str, role: str) -> str:
        """A logical name for one region or zone. Those of a site that the group has left can so outlast the move."""
        return self.name(role if place in self.first_site else f"{role}.{place}")

    def _declare_firewall(self, region: str) -> pulumi.Output[str]:
        return self.regions(region).firewall(self._name_in(region, "firewall"), self.placed)

    def _placement_group_name(self, zone: str) -> str:
        return f"gpupool-{self.context.id}-{self.placed.label}-{zone}"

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
            stays = each.state == "running" and each.zone == self.placed.landing.zone
            if each.state == "ending" and not self.placed.spec.subnet:
                self.regions(each.region).subnet(each.zone)
                self.firewall(each.region)
            if (stays or each.state == "ending") and each.placement_group == self._placement_group_name(each.zone):
                self.placement_group(each.region, each.zone)

    def _network(self) -> dict[str, Any]:
        subnet = self.placed.spec.subnet or self.region.subnet(self.placed.landing.zone)
        firewall = self.firewall(self.region.name)
        public = not self.placed.spec.private
        if not self.placed.uses_efa:
            return {"subnet_id": subnet, "vpc_security_group_ids": [firewall], "associate_public_ip_address": public}
        # Only a launch template can ask for EFA. With several cards, AWS gives no public address by itself.
        each = {"subnet_id": subnet, "security_groups": [firewall], "delete_on_termination": "true"}
        each |= {"associate_public_ip_address": "true"} if public and len(self.cards) == 1 else {}
        template = aws.ec2.LaunchTemplate(
            self.name("interfaces"),
            name=f"gpupool-{self.context.id}-{self.placed.label}",
            network_interfaces=[{**card, **each} for card in self.cards],
            tags=self.tags,
            # Never a second version: that would replace the nodes at any change, even of a tag.
            opts=self.region.options(replace_on_changes=["networkInterfaces"], delete_before_replace=True),
        )
        return {"launch_template": {"id": template.id, "version": "1"}}

    def _capacity(self) -> dict[str, Any]:
        placed, landing, reservation = self.placed, self.placed.landing, cast(Any, self.placed.spec.reservation)
        arguments: dict[str, Any] = {"placement_group": landing.details.get("placement_group") or None}
        group = None
        # A group makes a lack of stock likelier, which only EFA's speed is worth.
        grouped = placed.uses_efa if landing.details.get("group_only_with_efa") else placed.clustered
        # An existing reservation already says where its machines stand.
        if grouped and (landing.capacity != "reserved" or reservation == "create"):
            group = self.placement_group(landing.region, landing.zone)
            arguments["placement_group"] = group.name
        if landing.capacity == "spot":
            once = {"spot_instance_type": "one-time", "instance_interruption_behavior": "terminate"}
            return {**arguments, "instance_market_options": {"market_type": "spot", "spot_options": once}}
        if landing.capacity != "reserved":
            return arguments
        self._warn_of_nodes_outside(reservation)
        if reservation == "create":
            reservation = self.declared.reservations[placed.pool.name] = aws.ec2.CapacityReservation(
                self.name("reservation"),
                instance_type=placed.machine.name,
                instance_platform="Linux/UNIX",
                availability_zone=landing.zone,
                instance_count=len(placed.group.nodes),
                instance_match_criteria="targeted",
                end_date_type="limited",
                end_date=self.context.reservation_end(placed),
                placement_group_arn=group and group.arn,
                tags=self.tags,
                opts=self.region.options(delete_before_replace=True),
            ).id
        if landing.details.get("block"):
            arguments["instance_market_options"] = {"market_type": "capacity-block"}
        if landing.details.get("tenancy") == "dedicated":
            arguments["tenancy"] = "dedicated"
        target = {"capacity_reservation_target": {"capacity_reservation_id": reservation}}
        return {**arguments, "capacity_reservation_specification": target}

    def _warn_of_nodes_outside(self, reservation: str) -> None:
        staying = [each for each in self.instances if each.state == "running" and each.zone == self.placed.landing.zone]
        if any(not each.reservation or reservation not in ("create", each.reservation) for each in staying):
            pulumi.log.warn(
                f"gpupool: Pool {self.placed.pool.name} has running nodes outside its reservation. They stay as they "
                "are, and bill beside it. New nodes use it."
            )

    async def _in_turn(self, shared: dict[str, Any]) -> str:
        """The image's id, held back until all else that a launch needs exists and EC2 will take one more."""
        await pulumi.Output.from_input(shared).future()
        await self.region.take_turn()
        return shared["ami"]

    def _node(self, name: str, shared: dict[str, Any], watch: Watch, needs: list[pulumi.Resource]) -> None:
        placed = self.placed
        packed = gzip.compress(self.context.user_data(placed, name, watch).encode(), mtime=0)
        if len(packed) > USER_DATA_BYTES:
            raise SpecError(
                f"Pool {placed.pool.name}'s set-up is over AWS's 16 KB of user-data. List fewer apt packages."
            )
        tags = {**self.tags, "Name": f"{pulumi.get_stack()}-{name}", SETUP_TAG: setup_digest(placed.spec.image)}
        # User-data runs at the first boot alone. The tag says when a node has to be made again for it.
        replace_on = [f'tags["{SETUP_TAG}"]', "instanceType"]
        named = [each for each in self.instances if each.tags.get("Name") == tags["Name"]]
        current = max(named, key=lambda each: (each.state == "running", each.launched), default=None)
        running = current is not None and current.state == "running"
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
        if placed.landing.capacity == "reserved":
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
        schedule = self.backstop.schedule(self.name(f"backstop.{name}"), placed, self.region, instance.id)
        self.declared.backstops.append(schedule)
        host = instance.private_ip if placed.spec.private else instance.public_ip
        if placed.uses_efa and len(self.cards) > 1 and not placed.spec.private:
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
