"""Stands in for a head that runs on another login node. A cluster's name often leads to any of several.

They share the head's folder but not its socket. So this listens in the socket's place, and carries each connection to
the port on which the head takes other nodes.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import time
from pathlib import Path

from gpupool.node.peers import connect_peer, tls_context
from gpupool.node.relay import relay
from gpupool.node.retire import is_locked, machine_of
from gpupool.node.server import listen_locally
from gpupool.protocol.wire import Link, LinkLost
from gpupool.util.files import read_cache
from gpupool.util.log import ignoring
from gpupool.util.threads import in_background

log = logging.getLogger(__name__)

UNUSED_SECONDS = 30


class HeadElsewhere:
    """The way to the agent of `root`, which last ran on the machine `host`."""

    def __init__(self, root: Path, host: str) -> None:
        self._root = root
        self._host = host
        self._carrying: set[socket.socket] = set()

    @classmethod
    def find(cls, root: Path) -> HeadElsewhere | None:
        """The head of `root`, if it runs on another machine. It ends this process if that one is out of reach."""
        if not (host := machine_of(str(root))):
            return None
        head = cls(root, host)
        try:
            head._connect().close()
        except LinkLost as lost:
            if is_locked(str(root)):
                here = socket.gethostname()
                remedy = f"Set the pool's `login` to {host}, or work there"
                raise SystemExit(f"Its head runs on {host}, which {here} cannot reach: {lost}. {remedy}.") from None
            return None
        return head

    def _connect(self) -> Link:
        if not (port := read_cache(self._root / "port", 0)):
            raise LinkLost("it has no port yet")
        return connect_peer(self._host, port, tls_context(self._root / "link.pem", server=False))

    def stand_in(self, socket_path: str) -> None:
        """Carry connections, until the head is gone or none has come for a while."""
        used = time.monotonic()
        with listen_locally(socket_path) as listener:
            listener.settimeout(1)
            while (self._root / "agent.lock").exists() and time.monotonic() - used < UNUSED_SECONDS:
                if self._carrying:
                    used = time.monotonic()
                try:
                    client = listener.accept()[0]
                except TimeoutError:
                    continue
                self._carrying.add(client)
                in_background(self._carry, client, socket_path)
            Path(socket_path).unlink(missing_ok=True)

    def _carry(self, client: socket.socket, socket_path: str) -> None:
        with client:
            try:
                link = self._connect()
            except (LinkLost, OSError) as lost:
                log.info("The head on %s is gone: %s", self._host, lost)
                # At once, so that the client's next try starts a head here.
                Path(socket_path).unlink(missing_ok=True)
                os._exit(0)
            with contextlib.closing(link), ignoring("carrying a connection to the head", LinkLost):
                relay(link, client)
        self._carrying.discard(client)
