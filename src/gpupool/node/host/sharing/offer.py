"""The first node's side of a shared folder: counts its users, decides how they reach it, and serves it."""

from __future__ import annotations

import logging
import socket
import subprocess
import threading
from pathlib import Path
from typing import NoReturn

from gpupool.node.host.sharing import programs
from gpupool.node.host.sharing.probe import write_probe
from gpupool.node.host.sharing.waiting import LEAVE_SECONDS
from gpupool.node.relay import relay
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.sharing import Probed, SftpStarted, ShareBeat, ShareDecided
from gpupool.protocol.wire import BEAT_SECONDS, Link, LinkLost
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

END_SECONDS = 5


def not_offered() -> Refused:
    """The refusal of a folder that is not, or no longer, on offer."""
    return Refused("no longer shares it", FailureKind.NODE)


def exchange_beats(link: Link) -> None:
    """Tell the other end that this one is alive, and hear the same."""
    link.send(ShareBeat())
    link.receive(ShareBeat)


class Offer:
    """One attempt's folder, while the first node shares it. Each conversation runs in its connection's thread."""

    def __init__(self, folder: Path, nodes: int) -> None:
        self._folder = folder
        self._probe = write_probe(folder)
        self._unproven = nodes
        """How many nodes have yet to show that they see the folder."""
        self._decision: ShareDecided | None = None
        self._members = 0
        self._servers: set[subprocess.Popen[bytes]] = set()
        self._is_closed = False
        self._changed = threading.Condition()

    def serve_member(self, link: Link) -> NoReturn:
        """Hold the conversation of `JoinShare`, which ends with the link or with the offer."""
        with self._changed:
            self._members += 1
        try:
            if not self._decision:
                link.send(self._probe)
                self._count(link.receive(Probed))
            link.send(self._await_decision(link))
            while True:
                link.receive(ShareBeat)
                if self._is_closed:
                    raise not_offered()
                link.send(ShareBeat())
        finally:
            with self._changed:
                self._members -= 1
                self._changed.notify_all()

    def _count(self, answer: Probed) -> None:
        with self._changed:
            self._unproven -= 1
            if self._decision or (answer.sees_folder and self._unproven):
                return
            self._remove_probe()
            self._decision = ShareDecided(str(self._folder) if answer.sees_folder else None)
            self._changed.notify_all()

    def _await_decision(self, link: Link) -> ShareDecided:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._decision or self._is_closed, BEAT_SECONDS)
                if self._is_closed:
                    raise not_offered()
                if self._decision:
                    return self._decision
            exchange_beats(link)

    def serve_sftp(self, link: Link) -> NoReturn:
        """Join the link to a new sftp-server. It ends with LinkLost, since no message can follow on that link."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                server = self._start_server(theirs)
            try:
                link.send(SftpStarted())
                relay(link, ours)
            finally:
                server.kill()
                server.wait()
                with self._changed:
                    self._servers.discard(server)
        raise LinkLost("its sftp-server ended")

    def _start_server(self, stream: socket.socket) -> subprocess.Popen[bytes]:
        program = programs.find_sftp_server()
        if not program:
            raise Refused(str(programs.obstacle(may_install=True)), FailureKind.SETUP)
        with self._changed:
            if self._is_closed:
                raise not_offered()
            # It has no umask, since the rank's own has been applied. It ends with its input, and so with the agent.
            server = subprocess.Popen(
                [program, "-e", "-u", "000"], stdin=stream.fileno(), stdout=stream.fileno(), cwd=self._folder
            )
            self._servers.add(server)
        return server

    def close(self) -> None:
        """Wait for the nodes that still use the folder, and then end its servers. No mount can write after this."""
        with self._changed:
            # Before the decision, no node has the folder.
            if self._decision and not self._changed.wait_for(lambda: not self._members, LEAVE_SECONDS):
                log.warning("%d nodes still use %s, which is no longer shared.", self._members, self._folder)
            self._is_closed = True
            self._changed.notify_all()
            servers = list(self._servers)
        self._remove_probe()
        for server in servers:
            server.kill()
        for server in servers:
            with ignoring("waiting for an sftp-server to end", subprocess.TimeoutExpired):
                server.wait(END_SECONDS)

    def _remove_probe(self) -> None:
        with ignoring("removing a probe", OSError):
            Path(self._probe.path).unlink(missing_ok=True)
