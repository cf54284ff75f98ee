"""Addresses other than loopback's, in the tests' own network namespace."""

import contextlib

from tests.support.commands import run


@contextlib.contextmanager
def lan():
    """eth1 has 198.51.100.1 and 2001:db8::1, and eth10 has 198.51.100.2."""
    steps = [
        "link add eth1 type veth peer name eth10",
        "link set eth1 up",
        "link set eth10 up",
        "address add 198.51.100.1/24 dev eth1",
        "address add 2001:db8::1/64 dev eth1 nodad",
        "address add 198.51.100.2/24 dev eth10",
    ]
    run("ip", "-batch", "-", input="\n".join(steps))
    try:
        yield
    finally:
        run("ip", "link", "delete", "eth1")
