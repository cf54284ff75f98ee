"""`GpuCluster`: a whole definition as one Pulumi component, whose output is the inventory."""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Mapping
from typing import Any

import pulumi

from gpupool.catalog.kinds import KINDS
from gpupool.clouds.access import declare_access
from gpupool.clouds.context import ClusterContext, Declaration, Fields, LocatedGroup
from gpupool.clouds.handover import BootImage, Handover, boot_image_key
from gpupool.clouds.limits import declare_limits
from gpupool.clouds.location import Location
from gpupool.clouds.names import CLUSTER_TYPE, group_name, name_part
from gpupool.clouds.own_keys import require_own_key
from gpupool.clouds.plain_run import ClusterName, PlainRun
from gpupool.clouds.provider import Provider, provider_for
from gpupool.clouds.registry import check_folder, register, remember_places
from gpupool.clouds.sticky import StickyValue
from gpupool.clouds.volumes import locate_volumes
from gpupool.errors import ProvisionError
from gpupool.placement import Placement, PoolPlacement, place
from gpupool.protocol import inventory
from gpupool.protocol.codec import decode
from gpupool.spec import ClusterSpec
from gpupool.util.files import digest_of
from gpupool.util.keys import new_link_key, ssh_key
from gpupool.util.owner import owner
from gpupool.util.units import finite


class GpuCluster(pulumi.ComponentResource):
    """A definition's pools as one component, for a Pulumi program of your own.

    `pulumi up` ends when the nodes can take a job. `gp.attach` then finds them by the name of the Pulumi stack.

    Args:
        name: The component's name, with which the names of all its resources start.
        spec: The pools and their limits.
        opts: Pulumi's options for the component.
    """

    inventory: dict[str, Any]
    """The pools and their nodes, as plain data with Outputs in it. Only its `keys` entry is secret."""
    groups: list[LocatedGroup]
    """Each group of cloud nodes, with the zone and the machine type that it got."""

    def __init__(self, name: str, spec: ClusterSpec, opts: pulumi.ResourceOptions | None = None) -> None:
        placement = place(spec)
        providers = _providers_of(placement)
        for provider in providers.values():
            provider.check_installed()
        require_own_key(spec)
        super().__init__(CLUSTER_TYPE, name, None, opts)
        context, link_key = self._identify(name_part(name), placement)
        handover = Handover.received()
        plain = None if handover else PlainRun(spec, ClusterName(context.id, context.cluster))
        if plain and not context.is_new:
            plain.make_way()
        handover = handover or Handover()
        self.groups = []
        for pool in placement.pools:
            self.groups += providers[pool.spec.cloud].locate(context, pool, handover.locations)
        self._choose_disks(
            plain.boot_images(locations_of(self.groups)) if plain else handover.images, handover.builder_setup
        )
        region = self.groups[0].location.region if self.groups else None
        context.volumes = locate_volumes(
            pulumi.get_stack(), placement, region, make_bucket=not pulumi.runtime.is_dry_run()
        )
        declared: dict[str, Declaration] = {}
        for kind, provider in providers.items():
            pools = [pool for pool in placement.pools if pool.spec.cloud == kind]
            groups = [located for located in self.groups if located.spec.cloud == kind]
            declared[kind] = provider.declare(context, pools, groups)
        # Stored, since OpenSSH's format writes the same key differently each time.
        fresh_key = ssh_key(context.seed, "client")[0]
        basis = [context.id, context.key_changes] if context.key_changes else context.id
        client_key = StickyValue(context.name_of("client-key"), fresh_key, self, basis, secret=True).read()
        storage = {kind: each.storage for kind, each in declared.items() if each.storage}
        self.inventory = {
            "format": inventory.FORMAT,
            "name": pulumi.get_stack(),
            "id": context.id,
            "pools": [_describe_pool(spec, pool, declared[pool.spec.cloud]) for pool in placement.pools],
            "keys": pulumi.Output.secret({"client": "" if spec.users else client_key, "link": link_key}),
            "storage": storage,
            "volumes": {name: dataclasses.asdict(volume) for name, volume in context.volumes.items()},
            "users": spec.users,
            "limits": {"ttl_seconds": finite(spec.ttl), "budget_usd": placement.fixed_budget},
            "images": _images_of(_working(self.groups)),
        }
        on_clouds = [each for kind, each in declared.items() if KINDS[kind].on_cloud]
        access = declare_access(context, self.inventory, client_key, [id for each in on_clouds for id in each.running])
        limits = declare_limits(context, self.inventory, on_clouds, access)
        if not pulumi.runtime.is_dry_run():
            buckets = {kind: decode(inventory.Storage, each) for kind, each in storage.items()}
            remember_places(context.id, buckets, [located.scope for located in self.groups])
        # With the digest, the next plain `pulumi up` can tell that it removes no node.
        self.register_outputs({inventory.OUTPUT: self.inventory, "definition": digest_of(spec.to_data())})
        if plain:
            running = sum(len(each.running) for each in on_clouds)
            if running < sum(len(each.group.nodes) for each in self.groups):
                plain.name_the_remedy([each.location for each in self.groups])
            plain.wait_for_nodes(self.inventory, limits or access)

    def _choose_disks(self, images: Mapping[str, BootImage], builder_setup: str | None) -> None:
        for located in _working(self.groups):
            located.builder_setup = builder_setup
            located.baked = images.get(
                boot_image_key(located.pool.name, located.location.machine_type, located.location.region)
            )
            if located.spec.bake and not (located.baked or pulumi.runtime.is_dry_run()):
                raise ProvisionError(
                    f"Pool {located.pool.name} now goes to {located.location}, which was not planned. Run `up` again."
                )

    def _identify(self, prefix: str, placement: Placement) -> tuple[ClusterContext, str]:
        """Make or read the stack's id and keys, and register it. Returns its context and its nodes' link key."""
        new_id = secrets.token_hex(6)
        identity = StickyValue(f"{prefix}.identity", {"id": new_id, "owner": owner()}, self)
        fresh = {"seed": secrets.token_hex(32), "link": new_link_key()}
        keys = StickyValue(f"{prefix}.keys", fresh, self, secret=True, known_to=placement.spec.user_keys)
        who = identity.read()
        secret = keys.read()
        check_folder(who["id"], os.getcwd())
        if not pulumi.runtime.is_dry_run():
            register(who["id"], os.getcwd(), pulumi.get_stack())
        context = ClusterContext(prefix, who["id"], who["owner"], secret["seed"], placement, self, [identity, keys])
        context.is_new = who["id"] == new_id
        context.key_changes = keys.read_changes()
        return context, secret["link"]


def locations_of(groups: list[LocatedGroup]) -> dict[str, Location]:
    """Where each group of cloud nodes is, by the group's name."""
    return {group_name(each.pool.name, each.group.region): each.location for each in groups}


def _working(groups: list[LocatedGroup]) -> list[LocatedGroup]:
    """The groups that run jobs: in place of a head, those that it launches."""
    return [each for located in groups for each in located.launches or [located]]


def _providers_of(placement: Placement) -> dict[str, Provider]:
    """The providers of a definition's pools, by kind. Clouds come first, since only they can refuse."""
    used = {pool.spec.cloud for pool in placement.pools}
    kinds = sorted(KINDS.values(), key=lambda kind: not kind.on_cloud)
    return {kind.name: provider_for(kind.name) for kind in kinds if kind.name in used}


def _images_of(groups: list[LocatedGroup]) -> list[str]:
    """The groups' baked images and pushed containers."""
    baked = [each.baked.name for each in groups if each.baked]
    pushed = [
        each.spec.image.container for each in groups if each.spec.image and each.repository and each.repository.is_own
    ]
    return sorted(filter(None, {*baked, *pushed}))


def _describe_pool(spec: ClusterSpec, pool: PoolPlacement, declared: Declaration) -> Fields:
    """A pool as the inventory has it."""
    return {
        **pool.spec.model_dump(include={"cloud", "python", "identity_file", "jump", "project", "cache"}),
        "name": pool.name,
        "gpu": pool.gpu,
        "gpus_per_node": pool.gpus_per_node,
        "image": pool.spec.image and pool.spec.image.to_data(),
        "idle_seconds": finite(spec.idle_seconds(pool.spec)),
        "cache_gib": pool.spec.cache_size,
        **declared.pools[pool.name],
        "nodes": [declared.nodes[name] for name in pool.node_names],
    }
