"""The provider of pools on this machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from gpupool.catalog.local import KIND
from gpupool.clouds.context import Fields
from gpupool.clouds.hosts import FolderProvider
from gpupool.node import retire as program
from gpupool.placement import PoolPlacement
from gpupool.protocol.scaling import Scaling
from gpupool.util import hardware
from gpupool.util.home import home


class LocalProvider(FolderProvider):
    """Pools whose nodes are folders under gpupool's home."""

    kind = KIND

    def describe_nodes(self, stack_id: str, pools: list[PoolPlacement]) -> dict[str, Fields]:
        """Share out this machine's GPUs among the nodes, in order. A pool with `devices` counts within its own list."""
        nodes: dict[str, Fields] = {}
        taken = 0
        for pool in pools:
            device = 0 if pool.spec.devices else taken
            for name in pool.node_names:
                nodes[name] = {"root": str(home("nodes") / stack_id / name), "first_device": device}
                # A head stands for all the nodes that it may launch.
                device += (pool.gpus_per_node or 0) * (pool.spec.max_nodes or 1)
            if not pool.spec.devices:
                taken = device
        return nodes

    def scaling(self, stack_id: str, pool: PoolPlacement) -> Scaling | None:
        """The pool's range. Each node has all of this machine's CPUs."""
        return pool.scaling and replace(pool.scaling, cpus=hardware.cpu_count())

    def retire(self, props: Mapping[str, object]) -> None:
        """End the node's agent and remove its folder, from this process."""
        root = str(props["root"])
        generation = cast("str | None", props.get("generation"))
        program.retire(root, program.tombstone_of(root, generation))


PROVIDER = LocalProvider()
