"""A whole definition as one Pulumi component, whose output is the inventory."""

from __future__ import annotations

import importlib
import os
import secrets
from typing import Any

import pulumi

from gpupool import inventory
from gpupool.clouds import hosts
from gpupool.clouds.context import Context, Declared, Placed
from gpupool.clouds.contract import CLUSTER_TYPE, group_name, name_part, require_extra
from gpupool.clouds.landing import land
from gpupool.clouds.limits import declare_limits
from gpupool.clouds.memory import Memory
from gpupool.clouds.owner import owner
from gpupool.clouds.registry import check_folder, register, remember
from gpupool.images.user_data import NODE_ROOT, NODE_USER
from gpupool.keys import new_link_key, ssh_key
from gpupool.placement import PoolPlacement, place
from gpupool.placement.ceiling import ceiling_usd_per_hour
from gpupool.spec import ClusterSpec
from gpupool.spec.cluster import CLOUDS
from gpupool.units import finite


class GpuCluster(pulumi.ComponentResource):
    """`gp.attach` finds it in any stack. `landings` is for failover, by group name."""

    inventory: dict[str, Any]
    """With Outputs in it. Only its keys are secret."""

    def __init__(
        self,
        name: str,
        spec: ClusterSpec,
        opts: pulumi.ResourceOptions | None = None,
        landings: dict[str, Any] | None = None,
    ) -> None:
        placement = place(spec)
        clouds = [cloud for cloud in CLOUDS if any(pool.cloud == cloud for pool in spec.pools.values())]
        for cloud in clouds:
            require_extra(cloud)
        super().__init__(CLUSTER_TYPE, name, None, opts)
        prefix = name_part(name)
        fresh = {"id": secrets.token_hex(6), "owner": owner()}
        identity = Memory(f"{prefix}.identity", fresh, self)
        keys = Memory(f"{prefix}.keys", {"seed": secrets.token_hex(32), "link": new_link_key()}, self, secret=True)
        who, secret = identity.recall(), keys.recall()
        check_folder(who["id"], os.getcwd())
        if not pulumi.runtime.is_dry_run():
            register(who["id"], os.getcwd(), pulumi.get_stack())
        self._context = context = Context(
            prefix, who["id"], who["owner"], secret["seed"], placement, self, [identity, keys]
        )
        self.placed = [
            land(context, pool, group, (landings or {}).get(group_name(pool.name, group.region)))
            for pool in placement.pools
            for group in pool.groups
            if group.sites
        ]
        self._declared: dict[str, Declared] = {
            cloud: importlib.import_module(f"gpupool.clouds.{cloud}.resources").declare(
                context, [placed for placed in self.placed if placed.spec.cloud == cloud]
            )
            for cloud in clouds
        }
        self._local_devices = 0
        # Remembered, since OpenSSH's format writes the same key differently each time.
        client = Memory(f"{prefix}.client-key", ssh_key(secret["seed"], "client")[0], self, who["id"], secret=True)
        stored: dict[str, Any] = {
            "format": inventory.FORMAT,
            "name": pulumi.get_stack(),
            "id": who["id"],
            "pools": [self._pool(pool) for pool in placement.pools],
            "keys": pulumi.Output.secret({"client": client.recall(), "link": secret["link"]}),
            "storage": {cloud: each.storage for cloud, each in self._declared.items() if each.storage},
            "limits": {"ttl_seconds": finite(spec.ttl), "budget_usd": spec.budget},
        }
        declare_limits(context, stored, [*self._declared.values()])
        if not pulumi.runtime.is_dry_run():
            remember(who["id"], storage=stored["storage"], places=[placed.place for placed in self.placed])
        self.inventory = stored
        self.register_outputs({inventory.OUTPUT: stored})

    def _pool(self, pool: PoolPlacement) -> dict[str, Any]:
        spec, context = pool.spec, self._context
        stored = {
            **spec.model_dump(include={"cloud", "gpu", "python", "identity_file", "jump", "project"}),
            "name": pool.name,
            "gpus_per_node": pool.gpus_per_node,
            "image": spec.image and spec.image.to_data(),
            "idle_seconds": finite(context.placement.spec.idle_seconds(spec)),
        }
        if spec.cloud not in CLOUDS:
            # Local pools share out this machine's GPUs in order. One with `devices` counts within its own list.
            first_device = 0 if spec.devices else self._local_devices
            nodes = hosts.declare(context.cluster, context.id, pool, first_device, self)
            if spec.cloud == "local" and not spec.devices:
                self._local_devices += spec.nodes * (pool.gpus_per_node or 0)
            return {**stored, **spec.model_dump(include={"devices"}, exclude_defaults=True), "nodes": nodes}
        groups = [placed for placed in self.placed if placed.pool is pool]
        reserved = any(placed.landing.capacity == "reserved" for placed in groups)
        reservation = self._declared[spec.cloud].reservations.get(pool.name, spec.reservation)
        return {
            **stored,
            "gpu": groups[0].machine.gpu,
            "gpus_per_node": int(min(placed.machine.gpus for placed in groups)),
            "machine_type": groups[0].machine.name,
            "reservation": reservation if reserved else None,
            "nodes": [self._node(placed, name) for placed in groups for name in placed.group.nodes],
        }

    def _node(self, placed: Placed, name: str) -> dict[str, Any]:
        return {
            **self._declared[placed.spec.cloud].nodes[name],
            **{key: getattr(placed.landing, key) for key in ("region", "zone", "capacity")},
            "name": name,
            "root": NODE_ROOT,
            "user": NODE_USER,
            "host_key": self._context.host_key(name)[1],
            "usd_per_hour": placed.machine.usd_per_hour,
            "ceiling_usd_per_hour": ceiling_usd_per_hour(placed.machine, placed.landing.region, placed.spec.disk),
        }
