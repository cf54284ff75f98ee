"""Tunnels to the nodes that only their head reaches. `OpenTunnel` says how one begins."""

from __future__ import annotations

import contextlib
import socket
from typing import NoReturn

from gpupool.node.head.members import Member
from gpupool.node.relay import relay
from gpupool.protocol.failures import Refused
from gpupool.protocol.rpc import OpenTunnel
from gpupool.protocol.wire import Empty, Link, LinkLost


def begin_tunnel(link: Link, request: OpenTunnel) -> socket.socket:
    """Ask an agent for a tunnel, and return the socket that carries it from now on."""
    link.ask(request)
    link.write(b".")
    assert isinstance(link.stream, socket.socket), "An agent is reached through a socket."
    return link.stream


def serve_tunnel(link: Link, request: OpenTunnel, member: Member | None, own_name: str) -> NoReturn:
    """Join a link to a port here, or to that of `member`. It ends with LinkLost, since no message can follow."""
    with contextlib.ExitStack() as opened:
        if member:
            target = begin_tunnel(opened.enter_context(contextlib.closing(member.connect())), request)
        elif request.node == own_name:
            target = opened.enter_context(socket.create_connection(("localhost", request.port)))
        else:
            raise Refused(f"has no node {request.node} now")
        link.send(Empty())
        # Until the answer has been read, a link would take the port's first bytes for part of it.
        link.stream.recv_into(memoryview(bytearray(1)))
        relay(link, target)
    raise LinkLost("its tunnel has closed")
