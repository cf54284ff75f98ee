"""The way to one node's agent and ports: its socket for a local node, and else channels over one SSH command."""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
import threading
import weakref
from pathlib import Path

from gpupool import forks
from gpupool.inventory import Node, Pool
from gpupool.node import channels
from gpupool.node.members import connect_socket
from gpupool.node.retire import tombstone_of
from gpupool.node.wire import Link, LinkLost, Message
from gpupool.runner import program
from gpupool.runner.faults import Dropped, Ended, NotSetUp, Unfit, Unreachable
from gpupool.session import NoAnswer, Session
from gpupool.ssh import command_line, ssh_command


class Connection:
    """Logs in, and starts the node's agent if there is none.

    `patient` waits for a cloud node's set-up. `noisy` is for a login that goes on printing, and is slower.
    """

    def __init__(self, pool: Pool, node: Node, client_key: str, patient: bool, noisy: bool) -> None:
        self.pool, self.node, self._client_key = pool, node, client_key
        self._streams: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._offered: set[tuple[str, ...]] = set()
        self._channels: channels.Channels | None = None
        forks.watch(self)
        self._session = Session(pool, node, program.source("bootstrap"), client_key)
        try:
            self._found = self._bootstrap(patient, noisy)
        except BaseException:
            self.close()
            raise
        if node.host:
            self._start_channels()
        else:
            self._session.close()

    def _bootstrap(self, patient: bool, noisy: bool) -> Message:
        node, session = self.node, self._session
        order = {"root": node.root, "program": program.digest(), "boots": self.pool.on_cloud, "patient": patient}
        order["tombstone"] = tombstone_of(node.root, node.generation)
        if node.host:
            order["channels"] = program.source("channels")
            order["body_size"] = channels.SMALL_BODY if noisy else channels.LARGE_BODY
        session.send_line(order)
        while True:
            try:
                answer = session.receive()
            except NoAnswer as silence:
                fault = Dropped if silence.dropped else Unreachable
                raise fault(f"Node {node.name} ({node.host or 'local'}) cannot be reached: {silence}") from None
            if answer.get("send"):
                session.send(b"%d\n%s" % (len(program.archive()), program.archive()))
            elif answer.get("kind") == "retired":
                raise Ended(f"Node {node.name} {answer['error']} `gpupool up` brings it back.")
            elif "error" in answer:
                unfit = NotSetUp if answer["kind"] == "not set up" else Unfit
                raise unfit(f"Node {node.name} is unfit: {answer['error']}")
            elif "socket" in answer:
                return answer

    def _start_channels(self) -> None:
        # The thread must not refer to this object, which closes its session when it is dropped.
        stream, offered = self._session.stream, self._offered

        def dial(target: channels.Target) -> socket.socket:
            if tuple(target) not in offered:
                raise PermissionError("A node reaches only the ports that `reverse` has offered it.")
            return channels.connect(target[0], int(target[1]))

        def read_into(view: memoryview) -> int:
            # ssh writes small pieces, and waking for each would take the GIL as often.
            return stream.recv_into(view, 0, socket.MSG_WAITALL)

        stream.settimeout(None)
        self._channels = channels.Channels(read_into, stream.sendall, dial, is_client=True)
        threading.Thread(target=self._channels.run, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return bool(self._channels and self._channels.ended)

    @property
    def was_garbled(self) -> bool:
        """Whether it ended because the login printed into it."""
        return bool(self._channels and self._channels.garbled)

    def close(self) -> None:
        if self._channels:
            self._channels.end()
        self._session.close()

    def after_fork(self) -> None:
        for stream in list(self._streams):
            stream.close()
        if self._channels:
            self._channels.after_fork()

    def link(self, timeout: float) -> Link:
        """A new link to the agent."""
        if self.node.host:
            link = Link(self._open(["agent"], timeout))
        else:
            link = connect_socket(self._found["socket"], timeout)
        self._streams.add(link.stream)
        return link

    def _open(self, target: channels.Target, timeout: float) -> socket.socket:
        if not self._channels or self._channels.ended:
            raise LinkLost("the connection closed")
        ours, theirs = socket.socketpair()
        ours.settimeout(timeout)
        self._channels.open(target, theirs)
        return ours

    def forward(self, local_port: int, host: str, port: int) -> int:
        """Lead a port of this machine to `host:port` as the node sees it. For 0, returns a free one."""
        assert self._channels, "A local node needs no tunnel."
        try:
            return self._channels.listen(local_port, ["port", host, str(port)])
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise Unreachable(f"Port {local_port} here cannot be used: {cause}. Choose another.") from None

    def reverse(self, node_port: int, host: str, port: int) -> int:
        """Lead a port of the node to `host:port` as this machine sees it. For 0, returns a free one."""
        self._offered.add((host, str(port)))
        with (
            contextlib.suppress(LinkLost, OSError, ValueError),
            self._open(["listen", str(node_port), host, str(port)], channels.CONNECT_SECONDS) as answer,
        ):
            return int(answer.recv(16))
        raise Unreachable(f"Node {self.node.name} would not open a port for a tunnel. Check that it is up.")

    def shell(self, command: list[str]) -> list[str]:
        """The command that opens a shell on the node, or runs `command` there. One word alone is a line of shell."""
        if not self.node.host:
            shell = os.environ.get("SHELL") or "sh"
            return [shell, "-c", command_line(command, shell)] if len(command) == 1 else command or [shell]
        self._keys = tempfile.TemporaryDirectory(prefix="gp-")
        line = command_line(command, self._found["shell"]) if command else None
        terminal = os.isatty(0) and os.isatty(1)
        return ssh_command(self.pool, self.node, line, (self._client_key, Path(self._keys.name)), terminal)
