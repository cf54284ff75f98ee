"""What the providers of all clouds share: choosing a zone, and describing rented nodes for the inventory."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpupool.catalog.machine import Machine
from gpupool.clouds.location import Location, Scope
from gpupool.clouds.names import group_name
from gpupool.clouds.provider import Provider, provider_for
from gpupool.images.compatibility import boots_plain_ubuntu
from gpupool.node.cloud_config import NODE_ROOT, NODE_USER
from gpupool.placement.ceiling import ceiling_usd_per_hour
from gpupool.spec import ImageSpec, PoolSpec

if TYPE_CHECKING:
    from gpupool.clouds.account import CloudAccount
    from gpupool.clouds.context import ClusterContext, Declaration, Fields, LocatedGroup
    from gpupool.clouds.handover import Capture
    from gpupool.placement import PoolPlacement
    from gpupool.protocol.inventory import Node


class CloudProvider(Provider):
    """A kind of pool that rents its machines. Pulumi and the cloud's SDK are slow to import, so methods do that."""

    @abc.abstractmethod
    def account(self, project: str | None) -> CloudAccount:
        """The user's account with the cloud."""

    @abc.abstractmethod
    def scope_of(self, node: Node) -> Scope:
        """The region or project in which a node's instance is listed."""

    @abc.abstractmethod
    def declare_resources(self, context: ClusterContext, groups: list[LocatedGroup]) -> Declaration:
        """Declare the groups' instances and all that they need. Of each node, give what only the cloud knows."""

    @abc.abstractmethod
    def stock_image(self, ubuntu: str, with_driver: bool) -> str:
        """The name of the newest machine image of an Ubuntu release: plain, or the vendor's with NVIDIA's driver."""

    @abc.abstractmethod
    def declare_image(self, capture: Capture) -> None:
        """Declare the resource that makes a baked image."""

    def base_image(self, pool: PoolSpec, machine: Machine) -> str:
        """The machine image that a pool's set-up starts from."""
        with_driver = not boots_plain_ubuntu(pool.image, machine)
        return pool.machine_image or self.stock_image((pool.image or ImageSpec()).release, with_driver)

    def locate(
        self, context: ClusterContext, pool: PoolPlacement, forced: Mapping[str, Location]
    ) -> list[LocatedGroup]:
        """Keep each group where it is, or send it to the first offer that the account can use."""
        from gpupool.clouds.locating import locate_group

        return [
            locate_group(context, pool, group, forced.get(group_name(pool.name, group.region))) for group in pool.groups
        ]

    def declare(self, context: ClusterContext, pools: list[PoolPlacement], groups: list[LocatedGroup]) -> Declaration:
        """Declare the cloud's resources, and add what is the same on every cloud to their description."""
        declared = self.declare_resources(context, groups)
        for pool in pools:
            own = [located for located in groups if located.pool is pool]
            declared.pools.setdefault(pool.name, {}).update(_pool_fields(pool, own[0].launches or own, declared))
        for located in groups:
            for name in located.group.nodes:
                declared.nodes[name] |= _node_fields(context, located, name)
        return declared


def cloud_provider_for(cloud: str) -> CloudProvider:
    """The provider of the cloud that has this name."""
    provider = provider_for(cloud)
    assert isinstance(provider, CloudProvider), f"{cloud} is not a cloud"
    return provider


def _pool_fields(pool: PoolPlacement, groups: list[LocatedGroup], declared: Declaration) -> Fields:
    reservation = None
    if any(located.location.capacity == "reserved" for located in groups):
        reservation = declared.reservations.get(pool.name, pool.spec.reservation)
    return {
        "gpu": groups[0].machine.gpu,
        "gpus_per_node": int(min(located.machine.gpus for located in groups)),
        "machine_type": groups[0].machine.name,
        "reservation": reservation,
    }


def _node_fields(context: ClusterContext, located: LocatedGroup, name: str) -> Fields:
    location = located.location
    fields: Fields = {
        "name": name,
        "region": location.region,
        "zone": location.zone,
        "capacity": location.capacity,
        "root": NODE_ROOT,
        "user": NODE_USER,
        "host_key": context.host_key(name)[1],
        "usd_per_hour": located.machine.usd_per_hour,
        "ceiling_usd_per_hour": ceiling_usd_per_hour(located.machine, location.region, located.spec.disk),
    }
    if located.is_head:
        fields["machine_type"] = located.machine.name
        fields["ceiling_usd_per_hour"] = located.pool.head_usd_per_hour(location.region)
        fields["budget_usd"] = context.placement.share_of([located.pool])
    return fields
