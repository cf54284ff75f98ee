"""Finds out whether a TCP connection was opened by one of a job's own processes. Linux only."""

from __future__ import annotations

import contextlib
import os
import socket
import struct

from gpupool.node.hardware import family_of
from gpupool.node.job import processes

Endpoint = tuple[str, int]

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_INODE_OFFSET = _HEADER.size + 68
_ALL_BITS = 0xFFFFFFFF


def is_ours(source: Endpoint, destination: Endpoint) -> bool:
    """Whether a descendant of this process holds the connection from `source` to `destination`."""
    inode = _ask_kernel(source, destination) or _search_tables(source, destination)
    return bool(inode) and any(_holds(pid, f"socket:[{inode}]") for pid in processes.descendants())


def _holds(pid: int, target: str) -> bool:
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") == target:
                    return True
    return False


def _packed(address: str) -> bytes:
    return socket.inet_pton(family_of(address), address)


def _ask_kernel(source: Endpoint, destination: Endpoint) -> int:
    """The socket's inode, or 0. It is a hundred times quicker than the tables, and some sandboxes lack it."""
    request = struct.pack("=BBxxI", family_of(source[0]), socket.IPPROTO_TCP, _ALL_BITS)
    request += struct.pack("!HH16s16s", source[1], destination[1], _packed(source[0]), _packed(destination[0]))
    request += struct.pack("=III", 0, _ALL_BITS, _ALL_BITS)
    header = _HEADER.pack(_HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0)
    with contextlib.suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        answer = kernel.recv(4096)
        if _HEADER.unpack_from(answer)[1] == SOCK_DIAG_BY_FAMILY:
            # With no such connection the kernel gives a socket that listens on the port, which has no peer.
            (peer_port,) = struct.unpack_from("!H", answer, _HEADER.size + 6)
            return struct.unpack_from("=I", answer, _INODE_OFFSET)[0] if peer_port == destination[1] else 0
    return 0


def _search_tables(source: Endpoint, destination: Endpoint) -> int:
    """The socket's inode, or 0."""

    def as_listed(endpoint: Endpoint, prefix: str) -> str:
        words = memoryview(_packed(prefix + endpoint[0])).cast("I")
        return "".join(f"{word:08X}" for word in words) + f":{endpoint[1]:04X}"

    # torch reaches IPv4 addresses through an IPv6 socket.
    tables = {"tcp6": ""} if family_of(source[0]) == socket.AF_INET6 else {"tcp6": "::ffff:", "tcp": ""}
    for table, prefix in tables.items():
        wanted = [as_listed(source, prefix), as_listed(destination, prefix)]
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            for fields in map(str.split, rows):
                if fields[1:3] == wanted:
                    return int(fields[9])
    return 0
