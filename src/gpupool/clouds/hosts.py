"""Pools on machines that already exist: this one, and SSH hosts."""

from __future__ import annotations

from typing import Any

import pulumi
import pulumi.dynamic

from gpupool.clouds.contract import group_name
from gpupool.clouds.dynamic import HostProvider
from gpupool.home import home
from gpupool.placement import PoolPlacement
from gpupool.spec.cluster import split_address
from gpupool.ssh import host_settings


class Host(pulumi.dynamic.Resource, module="gpupool", name="Host"):
    root: pulumi.Output[str]
    generation: pulumi.Output[str | None]


def declare(
    cluster: str, stack_id: str, pool: PoolPlacement, first_device: int, parent: pulumi.Resource
) -> list[dict[str, Any]]:
    spec, nodes = pool.spec, []
    for index, name in enumerate(pool.groups[0].nodes):
        node: dict[str, Any] = {"name": name, "usd_per_hour": 0}
        if spec.cloud == "local":
            node["root"] = str(home("nodes") / stack_id / name)
            node["first_device"] = first_device + index * (pool.gpus_per_node or 0)
        else:
            node["user"], node["host"], node["port"] = split_address(spec.hosts[index])
            node["root"] = f".gpupool/nodes/{stack_id}/{name}"
            node["private_host"] = spec.private_hosts[index] if spec.private_hosts else _real_name(spec.hosts[index])
        props = {key: node.get(key) for key in ("root", "user", "host", "port")}
        props |= {"generation": None, "gpus": pool.gpus_per_node}
        props |= spec.model_dump(include={"python", "identity_file", "jump"})
        logical = f"{cluster}.{group_name(pool.name, None)}.node.{name}"
        made = Host(HostProvider(), logical, props, pulumi.ResourceOptions(parent=parent))
        nodes.append({**node, "root": made.root, "generation": made.generation})
    return nodes


def _real_name(address: str) -> str:
    """An alias from the user's SSH settings means nothing to the other hosts."""
    user, host, port = split_address(address)
    return host_settings(host, user, port).get("hostname", host)
