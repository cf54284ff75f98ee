"""A region's provider and network, and a pool's firewall and interfaces."""

from __future__ import annotations

import asyncio
import functools
import time
from typing import Any

import pulumi
import pulumi_aws as aws

from gpupool.clouds.context import ClusterContext, LocatedGroup

# The provider retries a zone that is out of stock for most of an hour. This lets failover move on.
# It also cuts short the retries of a throttled request, so launches are paced and failover runs the update again.
MAX_RETRIES = 3
# EC2 allows 5 launches at once in a region, then 2 a second. The slack is for those that bunch up in the engine.
LAUNCH_BURST = 3
LAUNCHES_PER_SECOND = 1.5


class AwsRegion:
    """What a stack has once in a region: its Pulumi provider, its network, and the pace of its launches."""

    def __init__(self, context: ClusterContext, name: str) -> None:
        self.context = context
        self.name = name
        self.provider = aws.Provider(
            context.name_of(f"aws.{name}"),
            region=name,
            max_retries=MAX_RETRIES,
            opts=pulumi.ResourceOptions(parent=context.parent, depends_on=context.prerequisites),
        )
        self._subnets: dict[str, aws.ec2.Subnet] = {}
        self._launches = float(LAUNCH_BURST)
        self._counted_at = time.monotonic()

    def options(self, **more: Any) -> pulumi.ResourceOptions:
        """The options of a resource in this region."""
        return pulumi.ResourceOptions(parent=self.context.parent, provider=self.provider, **more)

    async def take_turn(self) -> None:
        """Wait until EC2 will take one more launch. This mirrors its token bucket."""
        now = time.monotonic()
        refilled = self._launches + (now - self._counted_at) * LAUNCHES_PER_SECOND
        self._launches = min(refilled, LAUNCH_BURST) - 1
        self._counted_at = now
        await asyncio.sleep(max(-self._launches, 0) / LAUNCHES_PER_SECOND)

    def _name(self, role: str) -> str:
        return self.context.name_of(f"aws.{self.name}.{role}")

    @functools.cached_property
    def _network(self) -> tuple[aws.ec2.Vpc, aws.ec2.DefaultRouteTable]:
        tags = self.context.tags()
        vpc = aws.ec2.Vpc(
            self._name("vpc"), cidr_block="10.77.0.0/16", enable_dns_hostnames=True, tags=tags, opts=self.options()
        )
        gateway = aws.ec2.InternetGateway(self._name("gateway"), vpc_id=vpc.id, tags=tags, opts=self.options())
        # Taking over the network's own table can be repeated after a crash. Adding a route cannot.
        routes = aws.ec2.DefaultRouteTable(
            self._name("routes"),
            default_route_table_id=vpc.default_route_table_id,
            routes=[{"cidr_block": "0.0.0.0/0", "gateway_id": gateway.id}],
            tags=tags,
            opts=self.options(),
        )
        return vpc, routes

    def subnet(self, zone: str) -> aws.ec2.Subnet:
        """The stack's subnet in a zone. The first call declares it."""
        if zone not in self._subnets:
            vpc, routes = self._network
            self._subnets[zone] = aws.ec2.Subnet(
                self._name(f"subnet.{zone}"),
                vpc_id=vpc.id,
                availability_zone=zone,
                cidr_block=f"10.77.{(ord(zone[-1]) - ord('a')) % 16 * 16}.0/20",
                tags=self.context.tags(),
                opts=self.options(depends_on=[routes]),
            )
        return self._subnets[zone]

    def firewall(self, name: str, located: LocatedGroup) -> aws.ec2.SecurityGroup:
        """A pool's security group. EFA needs the rules that name the group itself, both ways."""
        anything = {"protocol": "-1", "from_port": 0, "to_port": 0}
        return aws.ec2.SecurityGroup(
            name,
            name=f"gpupool-{self.context.id}-{located.label}",
            description="SSH from outside, and everything inside the pool",
            vpc_id=located.location.details.get("vpc") or self._network[0].id,
            ingress=[
                {"protocol": "tcp", "from_port": 22, "to_port": 22, "cidr_blocks": located.spec.ssh_from},
                {**anything, "self": True},
            ],
            egress=[{**anything, "cidr_blocks": ["0.0.0.0/0"], "self": True}],
            tags=self.context.tags(located),
            opts=self.options(),
        )


def declare_interfaces(
    region: AwsRegion,
    name: str,
    physical_name: str,
    located: LocatedGroup,
    subnet: pulumi.Input[str],
    firewall: pulumi.Input[str],
) -> aws.ec2.LaunchTemplate:
    """The launch template that gives a group's nodes EFA. With several cards, AWS gives no public address by itself."""
    cards = efa_interfaces(located.machine.name, located.machine.efa_interfaces)
    each = {"subnet_id": subnet, "security_groups": [firewall], "delete_on_termination": "true"}
    if not located.spec.private and len(cards) == 1:
        each["associate_public_ip_address"] = "true"
    return aws.ec2.LaunchTemplate(
        name,
        name=physical_name,
        network_interfaces=[{**card, **each} for card in cards],
        tags=region.context.tags(located),
        # Never a second version: that would replace the nodes at any change, even of a tag.
        opts=region.options(replace_on_changes=["networkInterfaces"], delete_before_replace=True),
    )


def efa_interfaces(machine_type: str, count: int) -> list[dict[str, object]]:
    """A machine's network interfaces with EFA. Card 0 has the address, and on a p5 so does every fourth card."""
    plain_first = machine_type.startswith("p6-b300")
    cards: list[dict[str, object]] = [
        {"network_card_index": 0, "device_index": 0, "interface_type": "interface" if plain_first else "efa"}
    ]
    total = count + 1 if plain_first else count
    for card in range(1, total):
        kind = "efa" if machine_type == "p5.48xlarge" and card % 4 == 0 else "efa-only"
        cards.append({"network_card_index": card, "device_index": 1, "interface_type": kind})
    return cards
