"""The nodes that a head drives, and the links to them."""

from __future__ import annotations

import socket
import ssl
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpupool.node.job.plan import LAUNCH_PROTOCOL
from gpupool.node.lifetime import Lifetime
from gpupool.node.threads import logging_faults
from gpupool.node.wire import SILENCE_SECONDS, Link, LinkLost, Links, Message, Refused

PING_SECONDS = 2
# A firewall may forget a connection that has been quiet for some minutes, and tell neither end.
IDLE_LINK_SECONDS = 60
CLOSED = "takes no new job, because a `down` or `up` is removing it. If that was cut short, run it again"


def tls_context(key: Path, server: bool) -> ssl.SSLContext:
    """Each side must hold the stack's link key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(key)
    context.load_verify_locations(key)
    return context


def connect_socket(path: str, timeout: float | None = None) -> Link:
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.connect(path)
    except OSError as error:
        stream.close()
        raise LinkLost(str(error)) from None
    stream.settimeout(timeout)
    return Link(stream)


def connect_peer(host: str, port: int, context: ssl.SSLContext) -> Link:
    try:
        stream = socket.create_connection((host, port), timeout=SILENCE_SECONDS)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return Link(context.wrap_socket(stream))
    except OSError as error:
        raise LinkLost(str(error)) from None


def _trouble(answer: Message) -> str | None:
    if answer["leaving"]:
        return answer["leaving"]["message"]
    if answer.get("closed"):
        return CLOSED
    # The next client connects to a node that is in trouble, and so upgrades it.
    if answer.get("launch_protocol") != LAUNCH_PROTOCOL:
        return "runs another release of gpupool"
    return answer["unfit"]


class Member:
    """A node, as its head sees it."""

    def __init__(self, facts: dict[str, Any], connect: Callable[[], Link], head: str) -> None:
        self.facts, self._head = facts, head
        self.name: str = facts["name"]
        self.links = Links(connect)
        # The node takes an open ping link for a sign of life, and would not see one close that is busy with a job.
        self._ping_links = Links(connect)
        self.trouble: str | None = None
        """Why it takes no work now."""
        self.occupied: list[str] = []
        """The slots whose cards others are using."""
        self.is_a_head = False
        """It has jobs of its own, from a time when it was head."""
        self.reachable = True
        self.enlisted = True
        self.checked = threading.Event()

    def ping(self, lifetime: Lifetime) -> None:
        """Also shares the lease both ways: one busy node keeps all of them."""
        try:
            # An agent of another release would refuse a field that it does not know.
            sender = {"sender": self._head} if self.facts.get("launch_protocol") == LAUNCH_PROTOCOL else {}
            answer = self._ping_links.ask("ping", name=self.name, idle_for=lifetime.idle_for, **sender)
            lifetime.renew(answer["idle_for"])
            self.reachable, self.trouble = True, _trouble(answer)
            self.occupied = answer.get("occupied", [])
            self.is_a_head = answer.get("is_a_head", False)
        except (LinkLost, Refused) as error:
            self.lose(str(error))
        self.checked.set()

    def lose(self, cause: str) -> None:
        self.reachable, self.trouble = False, f"cannot be reached at {self.facts['host']}: {cause}"
        self._close_idle_links()

    def _close_idle_links(self) -> None:
        self.links.close()
        self._ping_links.close()

    def watch(self, lifetime: Lifetime, changed: Callable[[], None]) -> None:
        renewed = time.monotonic()
        while self.enlisted:
            with logging_faults(f"watching {self.name}"):
                self.ping(lifetime)
                changed()
            if time.monotonic() - renewed >= IDLE_LINK_SECONDS:
                renewed = time.monotonic()
                self.links.close()
            time.sleep(PING_SECONDS)
        self._close_idle_links()
