"""The ways from this machine to the nodes that a head has launched."""

from __future__ import annotations

import contextlib
import os
import socket
from dataclasses import replace

from gpupool.errors import NodeError, SpecError
from gpupool.node.relay import relay
from gpupool.node.tunnel import begin_tunnel
from gpupool.protocol.failures import Refused
from gpupool.protocol.inventory import Node
from gpupool.protocol.rpc import GetAllocations, OpenTunnel
from gpupool.protocol.wire import LinkLost
from gpupool.runner.nodes.client import ANSWER_SECONDS, AgentClient
from gpupool.runner.nodes.errors import Unreachable
from gpupool.util.log import ignoring
from gpupool.util.threads import in_background


def launched_nodes(head: AgentClient) -> dict[str, Node]:
    """The nodes that a cloud pool's head has now, by name, with the addresses and the host keys that it knows."""
    allocations = head.ask(GetAllocations()).allocations
    machines = {node: each.machine for each in allocations for node in each.hosts if each.machine}
    return {
        name: replace(head.node, name=name, host=machine.host, host_key=machine.host_key)
        for name, machine in machines.items()
    }


def launched_node(head: AgentClient, name: str) -> Node:
    """One of those."""
    machines = launched_nodes(head)
    if name not in machines:
        have = f"It has {', '.join(machines)}." if machines else "Nodes come as jobs need them."
        raise SpecError(f"Pool {head.pool.name} has no node {name} now. {have}")
    return machines[name]


def forward_through(head: AgentClient, node: str, port: int, local_port: int | None) -> int:
    """Lead a port of this machine to one on a launched node's loopback, while this process lives. Returns the port."""
    if head.pool.is_local:
        return port
    if head.pool.shares_callers_disk and not head.pool.trusts_network:
        raise SpecError(
            f"A tunnel would open port {port} to everyone on this login node. Open it from your own machine, "
            "or set the pool's `trusted_network: true` if you trust them."
        )
    try:
        listener = socket.create_server(("127.0.0.1", local_port or 0))
    except OSError as error:
        raise Unreachable(
            f"Port {local_port} here cannot be used: {os.strerror(error.errno or 0)}. Choose another."
        ) from None

    def carry(client: socket.socket) -> None:
        with (
            client,
            ignoring(f"carrying a connection to port {port} of {node}", LinkLost, Refused, NodeError),
            contextlib.closing(head.open().connection.link(ANSWER_SECONDS)) as link,
        ):
            begin_tunnel(link, OpenTunnel(node, port))
            relay(link, client)

    def accept() -> None:
        while True:
            in_background(carry, listener.accept()[0])

    in_background(accept)
    return listener.getsockname()[1]
