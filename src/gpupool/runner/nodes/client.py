"""Talks to one node's agent, over a connection that is opened again when it drops."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from gpupool.errors import GpuPoolError, NodeError, SpecError
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.inventory import Inventory, Node, Pool
from gpupool.protocol.nodes import MemberInfo, NodeFacts, NodeSettings
from gpupool.protocol.rpc import Hello, Upgrading
from gpupool.protocol.wire import PROTOCOL, Link, LinkLost, LinkPool, Message, Rpc
from gpupool.runner.nodes import program, shortcuts
from gpupool.runner.nodes.errors import Dropped, Ended, Misfit, UnknownJob, Unreachable
from gpupool.runner.nodes.settings import settings_of
from gpupool.util import forks
from gpupool.util.log import ignoring
from gpupool.util.terminal import say_once

if TYPE_CHECKING:
    # Imported only for a login, which most commands do without.
    from gpupool.runner.nodes.connection import Connection

log = logging.getLogger(__name__)

T = TypeVar("T")

ANSWER_SECONDS = 120
CONNECT_TRIES = 3
UPGRADE_TRIES = 50
# Each holds a link, and so a thread of the agent's, whose disk may be slower than a map's jobs.
MOST_UNCONFIRMED = 8

_ERRORS: dict[FailureKind, type[GpuPoolError]] = {
    FailureKind.ENDED: Ended,
    FailureKind.UNKNOWN_JOB: UnknownJob,
    FailureKind.TOO_LARGE: Misfit,
    FailureKind.DATA: SpecError,
}


@functools.cache
def _logged_in() -> weakref.WeakSet[AgentClient]:
    """The clients that have run ssh. Made after the first has, so that its exit hook runs before ssh is ended."""
    clients: weakref.WeakSet[AgentClient] = weakref.WeakSet()

    @atexit.register
    def leave() -> None:
        for client in list(clients):
            client.at_exit()

    return clients


class _Open(NamedTuple):
    """A connection, and the links that it carries."""

    connection: Connection | shortcuts.Shortcut
    links: LinkPool


class AgentClient:
    """The client of one node's agent. Threads may share it, and a forked child makes its own connection."""

    keeps_logins = False
    """Set by a process that is soon over, and is likely to be followed by another: see `shortcuts`."""

    def __init__(self, inventory: Inventory, pool: Pool, node: Node, wait_for_boot: bool = True) -> None:
        self.inventory = inventory
        self.pool = pool
        self.node = node
        self.wait_for_boot = wait_for_boot
        self.may_upgrade: Callable[[], bool] = lambda: True
        """Asked before an idle agent of an earlier release is replaced."""
        self.upgrade_obstacle: str | None = None
        """Why this release's agent could not start on the node, if that is why another release's was kept."""
        self.last_facts: NodeFacts | None = None
        """What the agent last said of its node, if it has ever answered."""
        self._open: _Open | None = None
        self._login_is_noisy = False
        self._needs_own_login = False
        self._told: list[Rpc[object]] = []
        self._bucket_schemes: set[str] = set()
        # Each tunnel's port, and the host and port that it leads to. A new connection opens them again.
        self._forwards: dict[int, tuple[str, int]] = {}
        self._reverses: dict[int, tuple[str, int]] = {}
        self._lock = forks.Lock()
        forks.watch(self)

    def after_fork(self) -> None:
        """Let go of the parent's connection and tunnels."""
        self._open = None
        self._told = []
        self._forwards = {}
        self._reverses = {}

    @property
    def is_open(self) -> bool:
        """Whether it is connected."""
        return self._open is not None

    @property
    def facts(self) -> NodeFacts:
        """What the agent last said of its node. It is asked if it has never answered."""
        return self.last_facts or self.greet()

    @property
    def identity(self) -> tuple[str, str]:
        """The node's name, and what tells it from an earlier node of that name."""
        return self.node.name, f"{self.node.instance_id or self.node.private_host}/{self.pool.gpus_per_node}"

    def member_info(self) -> MemberInfo:
        """What a head has to know of this node."""
        self.open()
        return MemberInfo(
            name=self.node.name,
            id=self.identity[1],
            host=self.node.private_host,
            port=self.facts.port,
            slots=self.facts.slots,
            real_gpus=self.facts.real_gpus,
            usd_per_hour=self.node.usd_per_hour,
            launch_protocol=self.facts.launch_protocol,
        )

    def talk(self, dialogue: Callable[[Link], T], opening: Message | None = None) -> T:
        """Hold a conversation with the agent. It is repeated once on a new connection, so that must be safe.

        `opening` is its request, if that may have been sent ahead.
        """
        for _ in range(2):
            opened = self.open()
            try:
                with opened.links.conversation(opening) as link:
                    return dialogue(link)
            except LinkLost as lost:
                log.info("Lost the link to node %s: %s", self.node.name, lost)
                cause = lost
                with self._lock:
                    if opened is self._open:
                        self._drop()
            except Refused as refusal:
                raise self._error_for(refusal) from None
        raise Unreachable(f"Node {self.node.name} stopped answering: {cause}. Check that it is up.")

    def _error_for(self, refusal: Refused) -> GpuPoolError:
        text = str(refusal) if refusal.kind is FailureKind.UNKNOWN_JOB else f"Node {self.node.name} {refusal}"
        return _ERRORS.get(refusal.kind, NodeError)(text.rstrip(".") + ".")

    def ask(self, rpc: Rpc[T]) -> T:
        """Send a request that has one answer, and return that. It comes after all that the agent was told."""
        self.wait_until_told()
        return self.talk(lambda link: link.ask(rpc))

    def tell(self, rpc: Rpc[object]) -> None:
        """Send a request whose answer nobody needs, and do not wait for that. Its failure is only logged."""
        if opened := self._open:
            self._confirm([told for told in self._told if opened.links.is_answered(told)])
        self._confirm(self._told[:-MOST_UNCONFIRMED])
        self.talk(lambda link: link.send_ahead(rpc))
        self._told.append(rpc)

    def wait_until_told(self) -> None:
        """Return once the agent has done what it was told."""
        self._confirm(list(self._told))

    def _confirm(self, requests: list[Rpc[object]]) -> None:
        for rpc in requests:
            try:
                self._told.remove(rpc)
            except ValueError:
                continue  # another thread has taken it
            # With no connection, it is not worth a login.
            if self.is_open:
                with ignoring(f"telling node {self.node.name} {rpc}", GpuPoolError):
                    self.talk(functools.partial(Link.ask, rpc=rpc), opening=rpc)

    def abandon(self, *requests: Message) -> None:
        """Give up those of these requests that were sent ahead."""
        if opened := self._open:
            for request in requests:
                opened.links.abandon(request)

    def greet(self, revive: bool = False) -> NodeFacts:
        """Ask for the node's facts again. `revive` brings back a host that was closed, or that a limit has ended."""

        def dialogue(link: Link) -> NodeFacts:
            link.send(Hello(self._settings(), program=None, revive=revive))
            return link.receive(NodeFacts)

        self.last_facts = self.talk(dialogue)
        return self.last_facts

    def open(self) -> _Open:
        """Connect, unless it is connected. That starts the agent if there is none, or replaces an idle older one."""
        with self._lock:
            if self._open and self._open.connection.has_ended:
                self._drop()
            for attempt in range(1, UPGRADE_TRIES + 1):
                try:
                    self._open = self._open or self._take_shortcut() or self._connect()
                except Dropped as error:
                    log.info("%s", error)
                    if attempt >= CONNECT_TRIES:
                        raise
                except LinkLost as lost:
                    problem = f"Node {self.node.name}'s agent does not answer: {lost}"
                    log.info("%s", problem)
                    if attempt >= CONNECT_TRIES:
                        raise Unreachable(f"{problem}. See {self.node.root}/agent.log there.") from None
                if self._open:
                    return self._open
                if attempt > 1:
                    time.sleep(0.05)
            raise NodeError(f"Node {self.node.name} did not finish upgrading its agent. Try again.")

    def close(self) -> None:
        """Drop the connection. The next request opens a new one."""
        self.wait_until_told()
        self._drop()

    def _drop(self) -> None:
        with self._lock:
            opened, self._open = self._open, None
            if opened:
                opened.links.close()
                if not isinstance(opened.connection, shortcuts.Shortcut):
                    self._hang_up(opened.connection)

    def close_if_outdated(self) -> None:
        """Drop the connection to an agent of another release, so that the next one replaces it if it is idle."""
        if self.last_facts and not self.last_facts.is_current:
            self.close()

    def _hang_up(self, connection: Connection) -> None:
        self._login_is_noisy = self._login_is_noisy or connection.was_garbled
        connection.close()

    @property
    def _kept_login(self) -> shortcuts.KeptLogin | None:
        # A process for each node would be too many, and most commands need only the head.
        if self.keeps_logins and self.node.host and self.node in self.pool.nodes[:1]:
            with ignoring("looking for a folder for sockets", OSError):
                return shortcuts.KeptLogin.of(self.inventory, self.pool, self.node)
        return None

    def _take_shortcut(self) -> _Open | None:
        """Reach a running agent of this very release with no login, if there is such a way."""
        if self._needs_own_login:
            return None
        kept = self._kept_login
        shortcut = shortcuts.to_local_node(self.node) if self.pool.is_local else kept and kept.shortcut()
        if not shortcut:
            return None
        links = LinkPool(lambda: shortcut.link(ANSWER_SECONDS))
        with ignoring(f"trying a shortcut to node {self.node.name}", LinkLost, Refused):
            facts = links.ask(Hello(self._settings(), program=None, revive=False))
            if isinstance(facts, NodeFacts) and facts.program == program.name_after(self.pool.setup):
                self.last_facts = facts
                return _Open(shortcut, links)
        links.close()
        return None

    def _own_login(self) -> Connection:
        """A connection that can carry tunnels, in place of any shortcut."""
        with self._lock:
            self._needs_own_login = True
            while isinstance(connection := self.open().connection, shortcuts.Shortcut):
                self._drop()
            return connection

    def at_exit(self) -> None:
        """Let what the agent was told arrive before ssh ends, and have a keeper take this login's place."""
        self.wait_until_told()
        if self.is_open and (kept := self._kept_login):
            with ignoring("starting a keeper", OSError, NodeError):
                kept.start_keeper()

    def _connect(self) -> _Open | None:
        """Make one connection. None if the agent is of another release, and leaves to make way for this one's."""
        from gpupool.runner.nodes.connection import Connection

        with contextlib.ExitStack() as unless_kept:
            key = self.inventory.keys.client
            connection = Connection(self.pool, self.node, key, self.wait_for_boot, self._login_is_noisy)
            unless_kept.callback(self._hang_up, connection)
            links = LinkPool(lambda: connection.link(ANSWER_SECONDS))
            unless_kept.callback(links.close)
            facts = self._say_hello(connection, links)
            if isinstance(facts, Upgrading):
                log.info("Replacing the agent of node %s, which is of another release.", self.node.name)
                return None
            if facts.protocol > PROTOCOL:
                raise NodeError(f"Node {self.node.name} is busy under a newer gpupool release. Upgrade, or wait.")
            self.last_facts = facts
            self._reopen_tunnels(connection)
            unless_kept.pop_all()
        if self.node.host:
            _logged_in().add(self)
        return _Open(connection, links)

    def _say_hello(self, connection: Connection, links: LinkPool) -> NodeFacts | Upgrading:
        self.upgrade_obstacle = None
        own_program = program.name_after(self.pool.setup)
        try:
            facts = links.ask(Hello(self._settings(), program=None, revive=False))
            is_another_copy = isinstance(facts, NodeFacts) and facts.program != own_program
            if is_another_copy and self.may_upgrade() and self._prepare_upgrade(connection):
                return links.ask(Hello(self._settings(), own_program, revive=False))
            return facts
        except Refused as refusal:
            raise self._error_for(refusal) from None

    def _prepare_upgrade(self, connection: Connection) -> bool:
        """Whether a new agent would get its libraries. If not, stopping the old one would leave the node with none."""
        from gpupool.runner.nodes.wheels import NoWheel

        try:
            connection.prepare_libraries()
        except NoWheel as problem:
            self.upgrade_obstacle = (
                f"Pool {self.pool.name} keeps an agent of another release of gpupool, whose jobs can be followed and "
                f"fetched. This release cannot start there: {problem}"
            )
            say_once(self.upgrade_obstacle)
            return False
        return True

    def send_bucket_libraries(self, scheme: str) -> None:
        """Give a running agent the libraries for a kind of bucket that its own pool has none of."""
        from gpupool.runner.nodes.connection import Connection

        if scheme not in self._bucket_schemes:
            Connection(self.pool, self.node, self.inventory.keys.client, False, self._login_is_noisy, scheme).close()
            self._bucket_schemes.add(scheme)

    def _reopen_tunnels(self, connection: Connection) -> None:
        for tunnels, reopen in [(self._forwards, connection.forward), (self._reverses, connection.reverse)]:
            for port, target in tunnels.items():
                with ignoring(f"opening the tunnel on port {port} again", Unreachable):
                    reopen(port, *target)

    def _settings(self) -> NodeSettings:
        return settings_of(self.inventory, self.pool, self.node)

    def forward(self, port: int, local_port: int | None = None, host: str = "127.0.0.1") -> int:
        """Open a tunnel to `host:port` as the node sees it. Returns the port on this machine."""
        if not self.node.host:
            return port
        with self._lock:
            local_port = self._own_login().forward(local_port or 0, host, port)
            self._forwards[local_port] = (host, port)
        return local_port

    def reverse(self, host: str, port: int) -> int:
        """Open a tunnel back to `host:port` as this machine sees it. Returns the port on the node's loopback."""
        with self._lock:
            connection = self._own_login()
            for node_port, target in self._reverses.items():
                if target == (host, port):
                    return node_port
            node_port = connection.reverse(0, host, port)
            self._reverses[node_port] = (host, port)
        return node_port

    def shell(self, command: list[str], launched: Node | None = None) -> list[str]:
        """The command line of a shell on the node or on one that it has `launched`, or of `command` there."""
        return self._own_login().shell(command, launched or self.node)
