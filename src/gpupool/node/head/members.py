"""The nodes that a head drives: the links to them, and whether each takes work."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpupool.node.head.event_log import EventLog
from gpupool.node.head.queue_state import QueueNode
from gpupool.node.host.lifetime import Lifetime
from gpupool.protocol.codec import BadData, decode, encode
from gpupool.protocol.events import EventKind
from gpupool.protocol.failures import CLOSED_MESSAGE, Refused
from gpupool.protocol.nodes import MemberInfo, MemberStatus
from gpupool.protocol.rpc import Ping, Pong, SurveyNode
from gpupool.protocol.wire import LAUNCH_PROTOCOL, Link, LinkLost, LinkPool
from gpupool.util.files import read_cache, write_json
from gpupool.util.log import ignoring
from gpupool.util.threads import in_background, logging_faults

log = logging.getLogger(__name__)

PING_SECONDS = 2
MOST_PINGS_A_SECOND = 200
# A firewall may forget a connection that has been quiet for some minutes, and tell neither end.
IDLE_LINK_SECONDS = 60


def _tune_interpreter(nodes: int) -> None:
    """Keep the threads of a large pool, two for each node, from using up the CPU by waiting.

    Each thread that waits for the interpreter's lock wakes once in every switch interval, which is 5 ms by default.
    """
    sys.setswitchinterval(max(0.005, nodes / 10_000))


def _why_unavailable(pong: Pong) -> str | None:
    if pong.leaving:
        return pong.leaving.message
    if pong.closed:
        return CLOSED_MESSAGE
    # The next client connects to a node that is unavailable, and so upgrades it.
    if pong.launch_protocol != LAUNCH_PROTOCOL:
        return "runs another release of gpupool"
    return pong.unfit


class Member:
    """A node, as its head sees it."""

    def __init__(
        self,
        info: MemberInfo,
        connect: Callable[[], Link],
        head: str,
        on_change: Callable[[Member], None],
        events: EventLog,
    ) -> None:
        """`on_change` is called when what the queue knows of the node has changed."""
        self.info = info
        self.name = info.name
        self.connect = connect
        self.links = LinkPool(connect)
        self.unavailable: str | None = None
        """Why it takes no work now."""
        self.unfit: str | None = None
        self.gpu_notes: list[str] = []
        """These two are as in `NodeFacts`."""
        self.is_reachable = True
        self.is_a_head = False
        """It has jobs of its own, from a time when it was head."""
        self.is_removed = False
        self.checked = threading.Event()
        """Set once the queue knows how its first ping went."""
        self.for_queue = QueueNode(info.slots, is_available=None)
        # The node takes an open ping link for a sign of life, and would not see one close that is busy with a job.
        self._ping_links = LinkPool(connect)
        self._head = head
        self._on_change = on_change
        self._events = events
        self._reporting = threading.RLock()

    @property
    def status(self) -> MemberStatus:
        """What clients are told of it."""
        return MemberStatus(**vars(self.info), unavailable=self.unavailable)

    def ping(self, lifetime: Lifetime) -> None:
        """Ask the node how it is, and share the pool's idle time with it."""
        try:
            # An agent of an earlier release would refuse a sender, which it does not know of.
            is_current = self.info.launch_protocol == LAUNCH_PROTOCOL
            if not is_current:
                pong = self._ping_links.ask(Ping(self.name, lifetime.idle_for))
            if is_current or pong.launch_protocol == LAUNCH_PROTOCOL:
                pong = self._ping_links.ask(Ping(self.name, lifetime.idle_for, sender=self._head))
        except (LinkLost, Refused) as error:
            self.lose(str(error))
        else:
            lifetime.renew(pong.idle_for)
            self.is_reachable = True
            self.is_a_head = pong.is_a_head
            self._note_health(pong)
            self.report(_why_unavailable(pong), pong.occupied)
        self.checked.set()

    def _note_health(self, pong: Pong) -> None:
        with self._reporting:
            known, self.gpu_notes, self.unfit = self.gpu_notes, pong.gpu_notes or [], pong.unfit
            for note in self.gpu_notes:
                if note not in known:
                    self._events.add(EventKind.GPU, self.name, note)

    def survey(self) -> list[str]:
        """Have the node look at its GPUs now. Returns the slots that other programs are using."""
        with ignoring(f"surveying the GPUs of {self.name}", LinkLost):
            occupied = self.links.ask(SurveyNode()).slots[self.name]
            with self._reporting:
                self.report(self.unavailable, occupied)
        return sorted(self.for_queue.occupied)

    def lose(self, cause: str) -> None:
        """Take it for unreachable, until a ping gets through."""
        self.is_reachable = False
        self._close_idle_links()
        self.report(f"cannot be reached at {self.info.host}: {cause}")

    def report(self, unavailable: str | None, occupied: list[str] | None = None) -> None:
        """Record what has been learnt of the node. The queue knows it when this returns."""
        with self._reporting:
            self.unavailable = unavailable
            in_use = self.for_queue.occupied if occupied is None else frozenset(occupied)
            seen = QueueNode(self.info.slots, not unavailable, in_use)
            if seen != self.for_queue:
                self.for_queue = seen
                self._on_change(self)

    def watch(self, lifetime: Lifetime, pause: Callable[[], float]) -> None:
        """Ping the node for as long as it is a member. `pause` gives the seconds between two pings."""
        renewed = time.monotonic()
        while not self.is_removed:
            with logging_faults(f"watching {self.name}"):
                self.ping(lifetime)
            if time.monotonic() - renewed >= IDLE_LINK_SECONDS:
                renewed = time.monotonic()
                self.links.close()
            time.sleep(pause())
        self._close_idle_links()

    def _close_idle_links(self) -> None:
        self.links.close()
        self._ping_links.close()


class Members:
    """A head's nodes, itself first. They are stored as `members.json`.

    Where a pool sizes itself, they are the nodes that its head has launched, and its scaler keeps the record.
    """

    def __init__(
        self,
        root: Path,
        lifetime: Lifetime,
        events: EventLog,
        connect: Callable[[MemberInfo], Link],
        tell_queue: Callable[[dict[str, QueueNode]], object],
    ) -> None:
        self._path = root / "members.json"
        self._lifetime = lifetime
        self._events = events
        self._connect = connect
        self._tell_queue = tell_queue
        self._by_name: dict[str, Member] = {}
        self._last_event: dict[str, EventKind] = {}
        self._has_news = False
        self._updating = threading.Lock()
        self._telling = threading.Lock()

    def __iter__(self) -> Iterator[Member]:
        # The mapping is replaced and never altered, so any thread can read it.
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def get(self, name: str) -> Member | None:
        """The member of that name, if there is one."""
        return self._by_name.get(name)

    def load(self, head: str) -> None:
        """Take up the members that an earlier agent had."""
        with ignoring("reading the members, which the next client sends again", BadData):
            self.replace(head, [decode(MemberInfo, each) for each in read_cache(self._path, list[object]())])

    def update(self, head: str, keep_only: list[tuple[str, str]] | None, add: list[MemberInfo]) -> None:
        """Drop the members that `keep_only` does not name, add others, and wait until all have been pinged."""
        with self._updating:
            before = [member.info for member in self]
            staying = set(keep_only or ())
            infos = {info.name: info for info in before if not staying or (info.name, info.id) in staying}
            infos |= {info.name: info for info in add}
            if list(infos.values()) != before:
                write_json(self._path, [encode(info) for info in infos.values()])
                self.replace(head, list(infos.values()))
        for info in add:
            member = self.get(info.name)
            if member and member.unavailable:
                member.ping(self._lifetime)
        self.wait_until_checked()

    def wait_until_checked(self) -> None:
        """Wait until the queue knows how the first ping of every member went."""
        for member in self:
            member.checked.wait()

    def survey(self) -> dict[str, list[str]]:
        """Have the available nodes look at their GPUs now. Gives each one's slots that other programs are using."""
        available = [member for member in self if not member.unavailable]
        with ThreadPoolExecutor(16) as threads:
            occupied = threads.map(Member.survey, available)
            return {member.name: slots for member, slots in zip(available, occupied, strict=True)}

    def replace(self, head: str, infos: list[MemberInfo]) -> None:
        """Make these the members, and store nothing."""
        before = self._by_name
        members = {}
        for info in sorted(infos, key=lambda info: info.name != head):
            known = before.get(info.name)
            members[info.name] = known if known and known.info == info else self._new_member(info, head)
        self._by_name = members
        _tune_interpreter(len(members))
        for name, member in before.items():
            member.is_removed = members.get(name) is not member
            if name not in members:
                self._record(EventKind.REMOVED, name, "is no longer in the pool")
        self._publish()
        for name, member in members.items():
            if member is not before.get(name):
                in_background(member.watch, self._lifetime, self._ping_pause)

    def _ping_pause(self) -> float:
        return max(PING_SECONDS, len(self) / MOST_PINGS_A_SECOND)

    def _new_member(self, info: MemberInfo, head: str) -> Member:
        return Member(info, lambda: self._connect(info), head, self._on_change, self._events)

    def _on_change(self, member: Member) -> None:
        if member.is_removed:
            return
        if member.unavailable:
            self._record(EventKind.UNAVAILABLE, member.name, member.unavailable)
        else:
            self._record(EventKind.AVAILABLE, member.name, "takes work")
        self._publish()

    def _record(self, kind: EventKind, name: str, detail: str) -> None:
        if self._last_event.get(name) != kind:
            self._last_event[name] = kind
            log.info("Node %s %s.", name, detail)
            self._events.add(kind, name, detail)

    def _publish(self) -> None:
        """Tell the queue of all nodes. When many change at once, one event covers those that had to wait here."""
        self._has_news = True
        with self._telling:
            if self._has_news:
                self._has_news = False
                self._tell_queue({member.name: member.for_queue for member in self})
