"""The machine's processors and network."""

from __future__ import annotations

import os
import socket
import sys

from gpupool.util.log import ignoring

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def cpu_count() -> int:
    """The number of processors that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_port() -> int:
    """A port on loopback that nothing listens on just now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_loopback(host: str) -> bool:
    """Whether a name or address always means this machine."""
    return host in ("localhost", "::1") or host.startswith("127.")


def family_of(address: str) -> socket.AddressFamily:
    """The IP version of an address."""
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def addresses_of(host: str) -> list[str]:
    """Every address that a name stands for, in the system's order of preference."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def listen(address: str, port: int = 0) -> socket.socket:
    """A listening TCP socket. An empty address is every one, of both IP versions."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server((address, port), family=family_of(address), backlog=4096)


def listen_as_first_of(hosts: list[str]) -> socket.socket:
    """A socket at any free port, for the first of these hosts. It is on loopback alone if they are."""
    return listen(addresses_of(hosts[0])[0] if is_loopback(hosts[0]) else "")


def address_towards(host: str) -> str | None:
    """This machine's own address on the way to `host`. None if there is no way."""
    with ignoring(f"looking up {host}", socket.gaierror):
        for address in addresses_of(host):
            with (
                ignoring(f"looking for a route to {address}", OSError),
                socket.socket(family_of(address), socket.SOCK_DGRAM) as probe,
            ):
                probe.connect((address, 9))  # sends nothing
                return probe.getsockname()[0]
    return None


def interface_towards(host: str) -> str | None:
    """The network interface on which `host` is reached. Gloo and NCCL guess badly."""
    if is_loopback(host):
        return LOOPBACK_INTERFACE
    own = address_towards(host)
    if own is None:
        return None
    # Only the agent asks this. Ranks import this module too, and may have no psutil.
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        # A link-local address ends in `%` and its interface.
        if any(each.address.partition("%")[0] == own for each in addresses):
            return name
    return None
