"""A pool's nodes in one zone, and the one among them that is head."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from gpupool import forks
from gpupool.errors import NodeError
from gpupool.inventory import Pool
from gpupool.node.job.plan import LAUNCH_PROTOCOL
from gpupool.node.wire import Message
from gpupool.runner.door import Door
from gpupool.runner.faults import Ended, NotSetUp, Unfit, Unreachable
from gpupool.terminal import say, step

T = TypeVar("T")
BOOT_SECONDS = 900
MUSTER_SECONDS = 30


class CloudView(Protocol):
    """What the runner is told of the clouds, which it does not know itself."""

    def launched(self) -> dict[str, float] | None:
        """When each of the stack's live instances started, by id. None if the cloud cannot be asked."""

    def credentials(self, cloud: str) -> dict[str, str]:
        """For the stack's bucket."""


def on_each(doors: Iterable[Door], work: Callable[[Door], T]) -> dict[Door, T | NodeError]:
    def attempt(door: Door) -> T | NodeError:
        try:
            return work(door)
        except NodeError as error:
            return error

    doors = list(doors)
    threads = ThreadPoolExecutor(16)
    try:
        return dict(zip(doors, threads.map(attempt, doors), strict=True))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def on_all(doors: Iterable[Door], work: Callable[[Door], T]) -> dict[Door, T]:
    """Like `on_each`, but the first node's failure is raised."""
    answers = {}
    for door, answer in on_each(doors, work).items():
        if isinstance(answer, NodeError):
            raise answer
        answers[door] = answer
    return answers


class Group:
    """Finds the head, and keeps it told of the other nodes."""

    def __init__(self, pool: Pool, doors: list[Door], cloud: CloudView | None) -> None:
        self.pool, self.doors, self._cloud = pool, doors, cloud
        self.members: list[Message] = []
        self.silent = False
        """No node answered, the last time that one was looked for."""
        self._head: Door | None = None
        self._mustered: float | None = None
        self._lock = forks.Lock()

    def age(self, door: Door) -> float | None:
        """Seconds since the node started: None if that is not known, and negative if it is gone."""
        launched = self._cloud.launched() if self._cloud and self.pool.on_cloud else None
        if launched is None:
            return None
        started = launched.get(door.node.instance_id or "")
        return -1 if started is None else max(time.time() - started, 0)

    def is_up(self, door: Door) -> bool:
        return (self.age(door) or 0) > 0

    def gone(self, door: Door) -> bool:
        return not door.is_open and (self.age(door) or 0) < 0

    def reach(self, door: Door, booting: bool = False) -> Door:
        """Open a door, waiting for a cloud node that has only just started."""
        began = time.monotonic()
        while not door.is_open:
            if (age := self.age(door)) is not None and age < 0:
                raise Ended(f"Node {door.node.name} has ended. `gpupool up` brings it back.")
            try:
                door.open()
            except Unfit:
                raise
            except Unreachable:
                if age is None:
                    age = time.monotonic() - began if booting and self.pool.on_cloud else BOOT_SECONDS
                # A node that has answered before is not booting.
                if age >= BOOT_SECONDS or door.facts or not door.patient:
                    raise
                time.sleep(1)
        return door

    def head(self) -> Door:
        """The first node that answers and is not on its way out."""
        with self._lock:
            if self._head is None:
                with step(f"Connecting to pool {self.pool.name}"):
                    self.silent = True
                    self._head = self._elect()
                    self.silent = False
            return self._head

    def _elect(self) -> Door:
        passed: dict[Door, Door | NodeError] = {}
        for batch in (self.doors[:1], self.doors[1:]):
            passed |= on_each(batch, self.reach)
            answering = [door for door in passed.values() if isinstance(door, Door)]
            if staying := [door for door in answering if not door.facts["leaving"]]:
                break
        failed = {door: error for door, error in passed.items() if isinstance(error, NodeError)}
        if not answering:
            errors = failed.values()
            if all(isinstance(error, Ended) for error in errors):
                raise Ended(f"Pool {self.pool.name} has ended: its nodes are gone. `gpupool up` brings it back.")
            # The error that leaves the most unknown.
            raise min(errors, key=lambda error: (isinstance(error, Ended), isinstance(error, NotSetUp)))
        head = (staying or answering)[0]
        self._muster(head, failed)
        return head

    def has_ended(self) -> bool:
        """Whether all its nodes are known to have ended. One that cannot be reached has not."""
        try:
            self.on_head(lambda head: head.greet(afresh=False))
            if self.head().facts["leaving"]:
                self.depose()
            return bool(self.head().facts["leaving"])
        except NodeError as error:
            return isinstance(error, Ended)

    def muster(self, pause: float = MUSTER_SECONDS) -> None:
        """Bring back the nodes that the head has lost, such as one that was rebooted."""
        with self._lock, contextlib.suppress(NodeError):
            if time.monotonic() - (self._mustered or 0) >= pause:
                self._muster(self.head(), failed={})

    def _muster(self, head: Door, failed: dict[Door, NodeError]) -> None:
        """`failed` holds the nodes that have just been tried."""
        # Only a fresh inventory may drop members: another client may have grown the pool since.
        roster = None if self._mustered else [door.identity for door in self.doors]
        answer = head.ask("enlist", roster=roster, arrivals=[head.member()])
        present = [member["name"] for member in answer["members"] if not member["trouble"]]
        missing = [door for door in self.doors if door.node.name not in present and door not in (head, *failed)]
        outcomes = on_each(missing, self._arrive)
        if arrivals := [member for member in outcomes.values() if isinstance(member, dict)]:
            answer = head.ask("enlist", roster=None, arrivals=arrivals)
        self._tell_other_heads(answer, roster)
        if not self._mustered:
            for error in [*failed.values(), *outcomes.values()]:
                if isinstance(error, NodeError):
                    say(f"Going on without it: {error}")
            for door in self.doors:
                if unfit := door.facts.get("unfit"):
                    say(f"Going on without it: Node {door.node.name} {unfit}.")
        self.members, self._mustered = answer["members"], time.monotonic()
        if self.pool.cloud in head.inventory.storage:
            head.ask("adopt", absent=[door.node.name for door in self.doors if self.gone(door)])

    def enlist_all(self) -> None:
        """Tell the heads what every node has just said of itself, and end the jobs that those are too few for."""
        arrivals = [door.member() for door in self.doors]
        answer = self.ask("enlist", roster=None, arrivals=arrivals)
        self.members = answer["members"]
        self._tell_other_heads(answer, [door.identity for door in self.doors])
        for door in [self.head(), *self._other_heads(answer)]:
            if door.facts.get("launch_protocol") == LAUNCH_PROTOCOL:
                for job in door.ask("fail_stranded")["jobs"]:
                    say(f"Job {job} was waiting for more than its pool now has, so it has failed.")

    def _other_heads(self, answer: Message) -> list[Door]:
        return [door for door in self.doors if door.node.name in answer.get("other_heads", [])]

    def _tell_other_heads(self, answer: Message, roster: list[list[str]] | None) -> None:
        """A node that stood in for the head keeps the jobs that it took, and those may wait for the new nodes."""
        arrivals = [{key: each[key] for key in each.keys() - {"trouble"}} for each in answer["members"]]
        on_each(self._other_heads(answer), lambda door: door.ask("enlist", roster=roster, arrivals=arrivals))

    def _arrive(self, door: Door) -> Message:
        self.reach(door).greet(afresh=False)
        return door.member()

    def on_head(self, work: Callable[[Door], T]) -> T:
        head = self.head()
        try:
            return work(head)
        except (Unreachable, Ended):
            self.depose(head)
            return work(self.head())

    def depose(self, head: Door | None = None) -> None:
        with self._lock:
            if self._head and head in (None, self._head):
                self._head.close()
                self._head = None

    def ask(self, op: str, **fields: Any) -> Message:
        return self.on_head(lambda head: head.ask(op, **fields))

    def sizes(self, slot: str) -> dict[str, int]:
        """The slots of each node that can take work."""
        self.head()
        return {member["name"]: member["slots"][slot] for member in self.members if not member["trouble"]}
