"""The machine's processors and network."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct
import sys

SIOCGIFADDR = 0x8915
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def cpu_count() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def addresses_of(host: str) -> list[str]:
    """Every address that a name stands for, in the system's order of preference."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def listen(address: str, port: int = 0) -> socket.socket:
    """An empty address is every one, of both IP versions."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server((address, port), family=family_of(address), backlog=4096)


def address_towards(host: str) -> str | None:
    """This machine's own address on the way to `host`."""
    with contextlib.suppress(socket.gaierror):
        for address in addresses_of(host):
            with contextlib.suppress(OSError), socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
                probe.connect((address, 9))  # sends nothing
                return probe.getsockname()[0]
    return None


def interface_towards(host: str) -> str | None:
    """The network interface on which `host` is reached. Gloo and NCCL guess badly."""
    if is_loopback(host):
        return LOOPBACK_INTERFACE
    own = address_towards(host)
    if own is None or sys.platform != "linux":
        return None
    if family_of(own) == socket.AF_INET6:
        packed = socket.inet_pton(socket.AF_INET6, own).hex()
        with open("/proc/net/if_inet6") as listed:
            return next((line.split()[-1] for line in listed if line.startswith(packed)), None)
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == own:
                    return name
    return None
