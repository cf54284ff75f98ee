"""Finds out whether a TCP connection was opened by one of a job's own processes. Linux only.

Every rank's connection to torch's store waits for this answer. psutil reads the machine's whole table of sockets
for it, which took 13 ms where asking the kernel for the one socket took 0.5 ms. So psutil is the second choice.
"""

from __future__ import annotations

import os
import socket
import struct

from gpupool.node.job import processes
from gpupool.util.hardware import family_of
from gpupool.util.log import ignoring

Endpoint = tuple[str, int]

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
_HEADER = struct.Struct("=IHHII")
_PEER_PORT_OFFSET = _HEADER.size + 6
_INODE_OFFSET = _HEADER.size + 68
_ALL_BITS = 0xFFFFFFFF


def is_ours(source: Endpoint, destination: Endpoint) -> bool:
    """Whether a descendant of this process holds the connection from `source` to `destination`."""
    if inode := _socket_inode(source, destination):
        return any(_holds(pid, inode) for pid in processes.descendants())
    # Some sandboxes answer no such question, in the same words as for a socket that is not there.
    return _owner(source, destination) in processes.descendants()


def _socket_inode(source: Endpoint, destination: Endpoint) -> int | None:
    """Ask the kernel for the inode of a connection's socket."""
    family = family_of(source[0])
    addresses = [socket.inet_pton(family, address) for address, _ in (source, destination)]
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL_BITS)
    request += struct.pack("!HH16s16s", source[1], destination[1], *addresses)
    request += struct.pack("=III", 0, _ALL_BITS, _ALL_BITS)
    header = _HEADER.pack(_HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0)
    with (
        ignoring("asking the kernel for a socket", OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(header + request)
        answer = kernel.recv(4096)
        if _HEADER.unpack_from(answer)[1] == SOCK_DIAG_BY_FAMILY:
            (peer_port,) = struct.unpack_from("!H", answer, _PEER_PORT_OFFSET)
            (inode,) = struct.unpack_from("=I", answer, _INODE_OFFSET)
            # With no such connection the kernel gives a socket that listens on the port, which has no peer.
            if peer_port == destination[1]:
                return inode
    return None


def _holds(pid: int, inode: int) -> bool:
    """Whether a process has this socket open. psutil does not tell a socket's inode."""
    with ignoring("listing a process's files", OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            try:
                target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
            except FileNotFoundError:  # it has been closed since
                continue
            if target == f"socket:[{inode}]":
                return True
    return False


def _owner(source: Endpoint, destination: Endpoint) -> int | None:
    """The process that holds a connection, if there is one and we may know it."""
    for connection in processes.load_psutil().net_connections("tcp"):
        if not connection.raddr:
            continue
        # torch reaches IPv4 addresses through an IPv6 socket.
        ends = [(address.removeprefix("::ffff:"), port) for address, port in (connection.laddr, connection.raddr)]
        if ends == [source, destination]:
            return connection.pid
    return None
