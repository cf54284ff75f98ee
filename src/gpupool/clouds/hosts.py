"""Pools on machines that already exist: this one, and SSH hosts."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

import pulumi
import pulumi.dynamic

from gpupool.clouds.contract import group_name
from gpupool.clouds.dynamic import HostProvider
from gpupool.errors import NodeError
from gpupool.home import home
from gpupool.inventory import Node, Pool
from gpupool.node import retire as retirement
from gpupool.placement import PoolPlacement
from gpupool.session import NoAnswer, Session
from gpupool.spec.cluster import split_address
from gpupool.ssh import host_settings

# Environments hold many files, and a home folder is often on a slow network disk.
REMOVAL_SECONDS = 900


class Host(pulumi.dynamic.Resource, module="gpupool", name="Host"):
    root: pulumi.Output[str]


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
        props |= {"gpus": pool.gpus_per_node, **spec.model_dump(include={"python", "identity_file", "jump"})}
        logical = f"{cluster}.{group_name(pool.name, None)}.node.{name}"
        made = Host(HostProvider(), logical, props, pulumi.ResourceOptions(parent=parent))
        nodes.append({**node, "root": made.root})
    return nodes


def _real_name(address: str) -> str:
    """An alias from the user's SSH settings means nothing to the other hosts."""
    user, host, port = split_address(address)
    return host_settings(host, user, port).get("hostname", host)


def retire(props: dict[str, Any]) -> None:
    """A host that cannot be reached is let go, or one dead machine would make its stack indestructible."""
    if not props.get("host"):
        return retirement.retire(props["root"])
    node = Node.model_validate({**props, "name": props["host"]})
    pool = Pool.model_validate({**props, "name": "", "cloud": "ssh", "nodes": []})
    for _ in range(3):
        try:
            return _retire_over_ssh(pool, node)
        except (NoAnswer, NodeError) as error:
            cause = str(error)
            if not (isinstance(error, NoAnswer) and error.dropped):
                break
    print(f"gpupool: ~/{node.root} stays on {node.host}: {cause}", file=sys.stderr, flush=True)


def _retire_over_ssh(pool: Pool, node: Node) -> None:
    with contextlib.closing(Session(pool, node, Path(retirement.__file__).read_text())) as session:
        session.send_line(node.root)
        session.receive()
        session.receive(REMOVAL_SECONDS)
