"""The way to one node's agent and ports: its socket for a local node, and else channels over one SSH command."""

from __future__ import annotations

import logging
import os
import socket
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Literal, TypedDict, cast

from gpupool.node import channels
from gpupool.node.retire import tombstone_of
from gpupool.protocol.inventory import Node, Pool
from gpupool.protocol.wire import Link, LinkLost, Stream, connect_socket
from gpupool.runner.nodes import program, wheels
from gpupool.runner.nodes.errors import Dropped, Ended, NodeUnusable, NotSetUp, Unreachable
from gpupool.runner.nodes.session import NoAnswer, NodeSession
from gpupool.runner.nodes.ssh import command_line, ssh_command
from gpupool.util import forks
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)


class BootstrapOrder(TypedDict):
    """The one line that the client sends to the bootstrap."""

    root: str
    tombstone: str
    program: str
    """The program's name on the node."""
    pins: dict[str, str]
    """The version of each library that the agent needs."""
    adds_libraries: bool
    """An agent that is running gets them too."""
    is_cloud_node: bool
    is_on_cluster: bool
    wait_for_boot: bool
    channels: str | None
    """The source of `node.channels`, for a node that is reached over SSH."""
    body_size: int


class BootstrapAnswer(TypedDict, total=False):
    """A line from the bootstrap. One with none of these keys only shows that it is alive."""

    send_program: bool
    send_library: str
    python: wheels.PythonFields
    """What `send_library` or `lacks` is for. It is null if the node lacks nothing."""
    error: str
    kind: Literal["retired", "not set up"] | None
    socket: str
    """Where the agent listens. This is the last answer, and has the login's `shell` too."""
    shell: str
    lacks: list[str]
    """In the last answer: the libraries that the node would ask for, to start an agent of this release."""


class Connection:
    """One login to a node, which starts its agent if there is none, and carries links and tunnels to it.

    `wait_for_boot` waits for a cloud node's set-up. `noisy` is for a login that goes on printing, and is slower.
    `bucket_scheme` is a kind of bucket, other than the pool's own, whose libraries the agent is to get.
    """

    def __init__(
        self,
        pool: Pool,
        node: Node,
        client_key: str,
        wait_for_boot: bool,
        noisy: bool,
        bucket_scheme: str | None = None,
    ) -> None:
        self.pool = pool
        self.node = node
        self._client_key = client_key
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._offered: set[tuple[str, ...]] = set()
        self._channels: channels.Channels | None = None
        forks.watch(self)
        log.info("Connecting to node %s (%s)", node.name, node.host or "local")
        self._session = NodeSession(pool, node, program.source("bootstrap"), client_key)
        try:
            self._session.send_line(self._order(wait_for_boot, noisy, bucket_scheme))
            self._found = self._bootstrap()
        except BaseException:
            self.close()
            raise
        if node.host:
            self._start_channels()
        else:
            self._session.close()

    def _order(self, wait_for_boot: bool, noisy: bool, bucket_scheme: str | None) -> BootstrapOrder:
        return BootstrapOrder(
            root=self.node.root,
            tombstone=tombstone_of(self.node.root, self.node.generation),
            program=program.name_after(self.pool.setup),
            # `up` may give a pool a bucket while its agents run, so every pool that can have one is ready for it.
            pins=wheels.pins(bucket_scheme or self.pool.kind.bucket_scheme),
            adds_libraries=bool(bucket_scheme),
            is_cloud_node=self.pool.on_cloud,
            is_on_cluster=self.pool.kind.is_cluster,
            wait_for_boot=wait_for_boot,
            channels=program.source("channels") if self.node.host else None,
            body_size=channels.SMALL_BODY if noisy else channels.LARGE_BODY,
        )

    def _bootstrap(self) -> BootstrapAnswer:
        """Send the bootstrap what it asks for, and return its last answer."""
        node = self.node
        while True:
            try:
                answer = cast(BootstrapAnswer, self._session.receive())
            except NoAnswer as silence:
                fault = Dropped if silence.dropped else Unreachable
                raise fault(f"Node {node.name} ({node.host or 'local'}) cannot be reached: {silence}") from None
            if "send_program" in answer:
                self._send_archive("the program", program.archive())
            elif "send_library" in answer:
                self._send_library(answer["send_library"], answer["python"])
            elif answer.get("kind") == "retired":
                raise Ended(f"Node {node.name} {answer['error']} `gpupool up` brings it back.")
            elif "error" in answer:
                unfit = NotSetUp if answer["kind"] == "not set up" else NodeUnusable
                raise unfit(f"Node {node.name} is unfit: {answer['error']}")
            elif "socket" in answer:
                return answer

    def prepare_libraries(self) -> None:
        """Get ready every library that the node would ask for to start a new agent, or raise NoWheel."""
        for name in self._found["lacks"]:
            self._library(name, self._found["python"])

    def _library(self, name: str, python: wheels.PythonFields) -> bytes:
        return wheels.archive(name, wheels.NodePython(**python) if self.node.host else None)

    def _send_library(self, name: str, python: wheels.PythonFields) -> None:
        try:
            archive = self._library(name, python)
        except wheels.NoWheel as problem:
            raise NodeUnusable(f"Node {self.node.name} cannot be used: {problem}") from None
        self._send_archive(name, archive)

    def _send_archive(self, what: str, archive: bytes) -> None:
        log.info("Sending %s to node %s, in %d bytes", what, self.node.name, len(archive))
        self._session.send(b"%d\n%s" % (len(archive), archive))

    def _start_channels(self) -> None:
        # The thread must not refer to this object, which closes its session when it is dropped.
        stream = self._session.stream
        offered = self._offered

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
        """Whether the SSH command is over, so that a new connection is needed."""
        return bool(self._channels and self._channels.ended)

    @property
    def was_garbled(self) -> bool:
        """Whether it ended because the login printed into it."""
        return bool(self._channels and self._channels.garbled)

    def close(self) -> None:
        """End the login, with its links and tunnels. The agent stays."""
        if self._channels:
            self._channels.end()
        self._session.close()

    def after_fork(self) -> None:
        """Close the child's copies of the parent's sockets."""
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

    def join_to_agent(self, stream: socket.socket) -> None:
        """Make a socket of another process a link to the agent."""
        assert self._channels, "A local node's agent has a socket of its own."
        self._channels.open(["agent"], stream)

    @property
    def open_channels(self) -> int:
        """How many links and tunnelled connections it carries."""
        return self._channels.count if self._channels else 0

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
            ignoring("asking a node to listen for a tunnel", LinkLost, OSError, ValueError),
            self._open(["listen", str(node_port), host, str(port)], channels.CONNECT_SECONDS) as answer,
        ):
            return int(answer.recv(16))
        raise Unreachable(f"Node {self.node.name} would not open a port for a tunnel. Check that it is up.")

    def shell(self, command: list[str], node: Node) -> list[str]:
        """The command that opens a shell on this node or a like one, or runs `command`. One word is a line of shell."""
        if not node.host:
            shell = os.environ.get("SHELL") or "sh"
            if len(command) == 1:
                return [shell, "-c", command_line(command, shell)]
            return command or [shell]
        self._keys = tempfile.TemporaryDirectory(prefix="gp-")
        line = command_line(command, self._found["shell"]) if command else None
        terminal = os.isatty(0) and os.isatty(1)
        return ssh_command(self.pool, node, line, (self._client_key, Path(self._keys.name)), terminal)
