"""A stack's resources on AWS."""

from __future__ import annotations

import base64
import functools
import gzip
import math
from typing import Any, cast

import pulumi
import pulumi_aws as aws

from gpupool.clouds.aws import access
from gpupool.clouds.aws.account import Account
from gpupool.clouds.aws.network import Region, efa_interfaces
from gpupool.clouds.context import Context, Declared, Placed
from gpupool.clouds.contract import SETUP_TAG, shared_account
from gpupool.errors import SpecError
from gpupool.images.user_data import setup_digest

USER_DATA_BYTES = 16384
_UBUNTU = "/aws/service/canonical/ubuntu/server/{}/stable/current/amd64/hvm/ebs-{}/ami-id"
_WITH_DRIVER = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-{}/latest/ami-id"


def declare(context: Context, groups: list[Placed]) -> Declared:
    account, declared = cast(Account, shared_account("aws", None)), Declared()
    region = functools.cache(lambda name: Region(context, name))
    # The bucket and the roles stay in one region, wherever failover takes the nodes.
    home = region(context.sticky(context.name_of("aws.home"), groups[0].landing.region))
    if (storage := context.placement.spec.storage) == "auto":
        declared.storage = access.declare_bucket(context, home)
    elif storage != "none":
        declared.storage = access.named_bucket(context, account)
    for placed in groups:
        profile = access.instance_profile(context, placed, home, declared.storage)
        Nodes(context, placed, region(placed.landing.region), declared).declare(account, profile)
    return declared


class Nodes:
    def __init__(self, context: Context, placed: Placed, region: Region, declared: Declared) -> None:
        self.context, self.placed, self.region, self.declared = context, placed, region, declared
        self.name = functools.partial(context.name_of, placed=placed)
        self.tags = context.tags(placed)
        self.cards = efa_interfaces(placed.machine.name, placed.machine.efa_interfaces)
        self.uses_efa = placed.clustered and bool(placed.machine.efa_interfaces)

    def declare(self, account: Account, profile: pulumi.Input[str] | None) -> None:
        placed, spec = self.placed, self.placed.spec
        wanted = spec.machine_image or self._stock_image()
        image = self.context.sticky(
            self.name("image"), account.image(self.region.name, wanted), [wanted, self.region.name]
        )
        disk = {"volume_size": max(math.ceil(spec.disk), image["gb"]), "volume_type": "gp3", "encrypted": True}
        shared = {
            "ami": image["id"],
            "instance_type": placed.machine.name,
            "availability_zone": placed.landing.zone,
            "iam_instance_profile": profile,
            "instance_initiated_shutdown_behavior": None if placed.landing.capacity == "spot" else "terminate",
            "metadata_options": {
                "http_tokens": "required",
                "http_endpoint": "enabled",
                "http_put_response_hop_limit": 1,
            },
            "root_block_device": {**disk, "delete_on_termination": True},
            "volume_tags": self.tags,
            **self._network(),
            **self._capacity(),
        }
        for name in placed.group.nodes:
            self._node(name, shared)

    def _stock_image(self) -> str:
        release = self.placed.ubuntu
        if self.placed.boots_plain_ubuntu:
            return _UBUNTU.format(release, "gp2" if release == "22.04" else "gp3")
        return _WITH_DRIVER.format(release)

    def _network(self) -> dict[str, Any]:
        subnet, firewall = self.region.subnet(self.placed), self.region.firewall(self.placed)
        public = not self.placed.spec.private
        if not self.uses_efa:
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
        # An existing reservation already says where its machines stand.
        if placed.clustered and (landing.capacity != "reserved" or reservation == "create"):
            group = aws.ec2.PlacementGroup(
                self.name("placement-group"),
                name=f"gpupool-{self.context.id}-{placed.label}-{landing.zone}",
                strategy="cluster",
                tags=self.tags,
                opts=self.region.options(),
            )
            arguments["placement_group"] = group.name
        if landing.capacity == "spot":
            once = {"spot_instance_type": "one-time", "instance_interruption_behavior": "terminate"}
            return {**arguments, "instance_market_options": {"market_type": "spot", "spot_options": once}}
        if landing.capacity != "reserved":
            return arguments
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
        target = {"capacity_reservation_target": {"capacity_reservation_id": reservation}}
        return {**arguments, "capacity_reservation_specification": target}

    def _node(self, name: str, shared: dict[str, Any]) -> None:
        placed = self.placed
        packed = gzip.compress(self.context.user_data(placed, name).encode(), mtime=0)
        if len(packed) > USER_DATA_BYTES:
            raise SpecError(
                f"Pool {placed.pool.name}'s set-up is over AWS's 16 KB of user-data. List fewer apt packages."
            )
        in_block = bool(placed.landing.details.get("block"))
        instance = aws.ec2.Instance(
            self.name(f"node.{name}"),
            **shared,
            user_data_base64=pulumi.Output.secret(base64.b64encode(packed).decode()),
            tags={**self.tags, "Name": f"{pulumi.get_stack()}-{name}", SETUP_TAG: setup_digest(placed.spec.image)},
            # User-data runs at the first boot alone. The tag says when a node has to be made again for it.
            # A Capacity Block's market is not always read back, which would look like a change.
            opts=self.region.options(
                ignore_changes=["userDataBase64", *["instanceMarketOptions"] * in_block],
                replace_on_changes=[f'tags["{SETUP_TAG}"]', "instanceType"],
                delete_before_replace=True,
                depends_on=[placed.memory],
            ),
        )
        host = instance.private_ip if placed.spec.private else instance.public_ip
        if self.uses_efa and len(self.cards) > 1 and not placed.spec.private:
            host = aws.ec2.Eip(
                self.name(f"address.{name}"),
                domain="vpc",
                network_interface=instance.primary_network_interface_id,
                tags=self.tags,
                opts=self.region.options(),
            ).public_ip
        self.declared.nodes[name] = {"host": host, "private_host": instance.private_ip, "instance_id": instance.id}
