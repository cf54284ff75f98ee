"""The keeper: a process that stays logged in to one node, so that the user's next commands need no login."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import socket
import sys
import time

from gpupool.errors import NodeError
from gpupool.protocol.codec import decode
from gpupool.protocol.wire import LinkLost
from gpupool.runner.nodes.connection import Connection
from gpupool.runner.nodes.shortcuts import KeptLogin
from gpupool.util.log import ignoring

IDLE_SECONDS = 600
LOOK_SECONDS = 5


def _serve(connection: Connection, listener: socket.socket) -> None:
    """Join each client to the agent, until that is gone or no client has come for a while."""
    # Nothing is said on this link, so it becomes readable only by ending.
    agent = connection.link(LOOK_SECONDS).stream
    used = time.monotonic()
    while time.monotonic() - used < IDLE_SECONDS:
        readable = select.select([agent, listener], [], [], LOOK_SECONDS)[0]
        if agent in readable:
            return
        if readable:
            connection.join_to_agent(listener.accept()[0])
        if connection.open_channels > 1:
            used = time.monotonic()


def _keep(login: KeptLogin) -> None:
    connection = Connection(login.pool, login.node, login.client_key, wait_for_boot=False, noisy=False)
    with contextlib.closing(connection), socket.socket(socket.AF_UNIX) as listener:
        # So that it does not keep the user's disk from being unmounted.
        os.chdir("/")
        with ignoring("removing the socket of a keeper that was killed", FileNotFoundError):
            os.unlink(login.path)
        listener.bind(login.path)
        try:
            listener.listen(socket.SOMAXCONN)
            _serve(connection, listener)
        finally:
            os.unlink(login.path)


def main() -> None:
    """Keep the login that standard input describes. A client that finds no keeper logs in itself, and tells why not."""
    login = decode(KeptLogin, json.load(sys.stdin))
    lock_path = f"{login.path}.lock"
    with ignoring("keeping a connection", NodeError, LinkLost, OSError), open(lock_path, "w") as lock:
        # Of two that start at once, one leaves here.
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            _keep(login)
        finally:
            os.unlink(lock_path)
