"""Talking to one node's agent, over a connection that is opened again when it drops."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gpupool import forks
from gpupool.errors import NodeError
from gpupool.inventory import Inventory, Node, Pool
from gpupool.node.wire import PROTOCOL, Link, LinkLost, Links, Message, Refused
from gpupool.runner import program
from gpupool.runner.connection import Connection
from gpupool.runner.faults import Dropped, Ended, Misfit, UnknownJob, Unreachable

T = TypeVar("T")
ANSWER_SECONDS = 120
_REFUSALS = {"ended": Ended, "unknown": UnknownJob, "misfit": Misfit}


class Door:
    """The client of one node's agent. Threads may share it, and a forked child makes its own connection."""

    def __init__(self, inventory: Inventory, pool: Pool, node: Node, patient: bool = True) -> None:
        self.inventory, self.pool, self.node = inventory, pool, node
        self.patient = patient
        self.facts: Message = {}
        self._open: tuple[Connection, Links] | None = None
        self._noisy = False
        # Each tunnel's port, and the host and port that it leads to. A new connection opens them again.
        self._forwards: dict[int, tuple[str, int]] = {}
        self._reverses: dict[int, tuple[str, int]] = {}
        self._lock = forks.Lock()
        forks.watch(self)

    def after_fork(self) -> None:
        self._open = None
        self._forwards, self._reverses = {}, {}

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def identity(self) -> list[str]:
        """Tells this node from an earlier one of its name."""
        return [self.node.name, f"{self.node.instance_id or self.node.private_host}/{self.pool.gpus_per_node}"]

    def member(self) -> Message:
        """What a head has to know of this node."""
        self.open()
        name, identity = self.identity
        known = {key: self.facts[key] for key in ("port", "slots", "real_gpus")}
        return {
            "name": name,
            "id": identity,
            "host": self.node.private_host,
            "usd_per_hour": self.node.usd_per_hour,
            "launch_protocol": self.facts.get("launch_protocol"),
        } | known

    def talk(self, dialogue: Callable[[Link], T]) -> T:
        """It is repeated once on a new connection, so it must be safe to repeat."""
        for _ in range(2):
            opened = self.open()
            try:
                with opened[1].conversation() as link:
                    return dialogue(link)
            except LinkLost as lost:
                cause = lost
                with self._lock:
                    if opened is self._open:
                        self.close()
            except Refused as refusal:
                raise self._error_for(refusal) from None
        raise Unreachable(f"Node {self.node.name} stopped answering: {cause}. Check that it is up.")

    def _error_for(self, refusal: Refused) -> NodeError:
        text = str(refusal) if refusal.kind == "unknown" else f"Node {self.node.name} {refusal}"
        return _REFUSALS.get(refusal.kind, NodeError)(text.rstrip(".") + ".")

    def ask(self, op: str, **fields: Any) -> Message:
        return self.talk(lambda link: link.ask(op, **fields))

    def greet(self, afresh: bool) -> None:
        """`afresh` brings back a local or ssh node that a limit has ended."""
        self.facts = self.ask("hello", settings=self._settings(), program=None, afresh=afresh)

    def open(self) -> tuple[Connection, Links]:
        with self._lock:
            if self._open and self._open[0].has_ended:
                self.close()
            for attempt in range(50):
                try:
                    self._open = self._open or self._connect()
                except Dropped:
                    if attempt >= 2:
                        raise
                except LinkLost as lost:
                    if attempt >= 2:
                        problem = f"Node {self.node.name}'s agent does not answer: {lost}"
                        raise Unreachable(f"{problem}. See {self.node.root}/agent.log there.") from None
                if self._open:
                    return self._open
                time.sleep(0.05 * bool(attempt))
            raise NodeError(f"Node {self.node.name} did not finish upgrading its agent. Try again.")

    def close(self) -> None:
        with self._lock:
            opened, self._open = self._open, None
            if opened:
                connection, links = opened
                links.close()
                self._hang_up(connection)

    def _hang_up(self, connection: Connection) -> None:
        self._noisy = self._noisy or connection.was_garbled
        connection.close()

    def _connect(self) -> tuple[Connection, Links] | None:
        """None if the agent is of another release, and leaves to make way for this one's."""
        with contextlib.ExitStack() as unless_kept:
            connection = Connection(self.pool, self.node, self.inventory.keys.client, self.patient, self._noisy)
            unless_kept.callback(self._hang_up, connection)
            links = Links(lambda: connection.link(ANSWER_SECONDS))
            unless_kept.callback(links.close)
            try:
                facts = links.ask("hello", settings=self._settings(), program=program.digest(), afresh=False)
            except Refused as refusal:
                raise self._error_for(refusal) from None
            if facts.get("leaving_for_upgrade"):
                return None
            if facts["protocol"] != PROTOCOL:
                raise NodeError(f"Node {self.node.name} is busy under another gpupool release. Use that, or wait.")
            self.facts = facts
            for tunnels, reopen in [(self._forwards, connection.forward), (self._reverses, connection.reverse)]:
                for port, target in tunnels.items():
                    with contextlib.suppress(Unreachable):
                        reopen(port, *target)
            unless_kept.pop_all()
        return connection, links

    def _settings(self) -> Message:
        inventory, pool, node = self.inventory, self.pool, self.node
        sharing = [each for each in inventory.pools if each.cloud == "local" and not each.devices]
        local = sum(len(each.nodes) * (each.gpus_per_node or 0) for each in sharing)
        storage = inventory.storage.get(pool.cloud)
        return {
            "name": node.name,
            "pool": pool.name,
            "host": node.private_host,
            "peers": len(pool.nodes) > 1,
            "key": inventory.keys.link,
            "gpus": pool.gpus_per_node,
            "cloud": pool.cloud,
            "devices": pool.devices,
            "first_device": node.first_device,
            "machine_gpus": local if pool.cloud == "local" else pool.gpus_per_node,
            "boots": pool.on_cloud,
            "storage": storage and storage.model_dump(),
            "lifetime": inventory.limits.ttl_seconds,
            "idle_seconds": pool.idle_seconds,
            "usd_per_hour": node.usd_per_hour,
        }

    def forward(self, port: int, local_port: int | None = None, host: str = "127.0.0.1") -> int:
        """The port on this machine that leads to `host:port` as the node sees it."""
        if not self.node.host:
            return port
        with self._lock:
            local_port = self.open()[0].forward(local_port or 0, host, port)
            self._forwards[local_port] = (host, port)
        return local_port

    def reverse(self, host: str, port: int) -> int:
        """The port on the node's loopback that leads to `host:port` as this machine sees it."""
        with self._lock:
            connection, _ = self.open()
            for node_port, target in self._reverses.items():
                if target == (host, port):
                    return node_port
            node_port = connection.reverse(0, host, port)
            self._reverses[node_port] = (host, port)
        return node_port

    def shell(self, command: list[str]) -> list[str]:
        """The command line of a shell on the node, or of `command` there."""
        return self.open()[0].shell(command)
