"""A pool's nodes in one zone, and the one among them that is head."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from gpupool.errors import NodeError
from gpupool.protocol.inventory import Pool
from gpupool.protocol.nodes import MemberInfo, MemberStatus, SlotCounts
from gpupool.protocol.rpc import AdoptJobs, FailStranded, MemberList, UpdateMembers
from gpupool.protocol.wire import Rpc
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.errors import Ended, NodeUnusable, NotSetUp, Unreachable
from gpupool.util import forks
from gpupool.util.log import ignoring
from gpupool.util.terminal import say, step

log = logging.getLogger(__name__)

S = TypeVar("S")
T = TypeVar("T")
BOOT_SECONDS = 900
REFRESH_SECONDS = 30


class CloudView(Protocol):
    """What the runner is told of the clouds, which it does not know itself."""

    def launched(self) -> dict[str, float] | None:
        """When each of the stack's live instances started, by id. None if the cloud cannot be asked."""

    def credentials(self, cloud: str) -> dict[str, str]:
        """The user's credentials for the stack's bucket on a cloud."""


def on_each(subjects: Iterable[S], work: Callable[[S], T], at_once: int = 16) -> dict[S, T | NodeError]:
    """Do something with several nodes or jobs at once. Gives each one's answer, or its error."""

    def attempt(subject: S) -> T | NodeError:
        try:
            return work(subject)
        except NodeError as error:
            log.info("%s", error)
            return error

    subjects = list(subjects)
    threads = ThreadPoolExecutor(at_once)
    try:
        return dict(zip(subjects, threads.map(attempt, subjects), strict=True))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def on_all(subjects: Iterable[S], work: Callable[[S], T], at_once: int = 16) -> dict[S, T]:
    """Like `on_each`, but the first one's failure is raised."""
    answers = {}
    for subject, answer in on_each(subjects, work, at_once).items():
        if isinstance(answer, NodeError):
            raise answer
        answers[subject] = answer
    return answers


class NodeGroup:
    """Finds the head, and keeps it told of the other nodes."""

    def __init__(self, pool: Pool, agents: list[AgentClient], cloud: CloudView | None) -> None:
        self.pool = pool
        self.agents = agents
        self.members: list[MemberStatus] = []
        """The nodes as the head last described them."""
        self.is_silent = False
        """No node answered, the last time that one was looked for."""
        self._cloud = cloud
        self._head: AgentClient | None = None
        self._refreshed_at: float | None = None
        self._lock = forks.Lock()
        for agent in agents[1:]:
            agent.may_upgrade = self._first_node_is_current

    @property
    def node_names(self) -> list[str]:
        """The nodes that run its jobs: where the pool sizes itself, those that it has when it is full."""
        return self.pool.scaling.names if self.pool.scaling else [agent.node.name for agent in self.agents]

    def _first_node_is_current(self) -> bool:
        """Whether the others may be upgraded. A head of an earlier release needs nodes of its own for its queue."""
        with ignoring("asking the first node for its release", NodeError):
            return self.agents[0].facts.is_current
        return True

    def _age(self, agent: AgentClient) -> float | None:
        """Seconds since a node started: None if that is not known, and negative if it is gone."""
        launched = self._cloud.launched() if self._cloud and self.pool.on_cloud else None
        if launched is None:
            return None
        started = launched.get(agent.node.instance_id or "")
        return -1 if started is None else max(time.time() - started, 0)

    def gone(self, agent: AgentClient) -> bool:
        """Whether a node's cloud says that it is no more."""
        return not agent.is_open and (self._age(agent) or 0) < 0

    def reach(self, agent: AgentClient, booting: bool = False) -> AgentClient:
        """Connect to a node, waiting for a cloud node that has only just started."""
        began = time.monotonic()
        while not agent.is_open:
            age = self._age(agent)
            if age is not None and age < 0:
                raise Ended(f"Node {agent.node.name} has ended. `gpupool up` brings it back.")
            try:
                agent.open()
            except NodeUnusable:
                raise
            except Unreachable as error:
                if age is None:
                    age = time.monotonic() - began if booting and self.pool.on_cloud else BOOT_SECONDS
                # A node that has answered before is not booting.
                if age >= BOOT_SECONDS or agent.last_facts or not agent.wait_for_boot:
                    raise
                log.debug("Waiting for node %s to boot: %s", agent.node.name, error)
                time.sleep(1)
        return agent

    def head(self) -> AgentClient:
        """The first node that answers and is not on its way out."""
        with self._lock:
            if self._head is None:
                with step(f"Connecting to pool {self.pool.name}"):
                    self.is_silent = True
                    self._head = self._elect()
                    self.is_silent = False
            return self._head

    def _elect(self) -> AgentClient:
        tried: dict[AgentClient, AgentClient | NodeError] = {}
        for batch in (self.agents[:1], self.agents[1:]):
            tried |= on_each(batch, self.reach)
            answering = [agent for agent in tried.values() if isinstance(agent, AgentClient)]
            if staying := [agent for agent in answering if not agent.facts.leaving]:
                break
        failed = {agent: error for agent, error in tried.items() if isinstance(error, NodeError)}
        if not answering:
            errors = failed.values()
            if all(isinstance(error, Ended) for error in errors):
                raise Ended(f"Pool {self.pool.name} has ended: its nodes are gone. `gpupool up` brings it back.")
            # The error that leaves the most unknown.
            raise min(errors, key=lambda error: (isinstance(error, Ended), isinstance(error, NotSetUp)))
        head = (staying or answering)[0]
        log.info("Node %s is the head of pool %s.", head.node.name, self.pool.name)
        self._refresh_members(head, failed)
        return head

    def require_current_head(self) -> None:
        """Raise NodeError if the head is still busy under another release, and so takes no job from this one."""
        if self.head().facts.is_current:
            return
        # It may have become idle since.
        for agent in self.agents:
            agent.close_if_outdated()
        self.forget_head()
        head = self.head()
        if not head.facts.is_current:
            if head.upgrade_obstacle:
                raise NodeError(head.upgrade_obstacle)
            raise NodeError(
                f"Pool {self.pool.name} is running jobs under another release of gpupool. They can be followed and "
                "fetched. Submit this one when they are over, or with that release."
            )

    def has_ended(self) -> bool:
        """Whether all its nodes are known to have ended. One that cannot be reached has not."""
        try:
            if self.on_head(AgentClient.greet).leaving:
                self.forget_head()
            return bool(self.head().facts.leaving)
        except NodeError as error:
            log.info("Pool %s did not answer: %s", self.pool.name, error)
            return isinstance(error, Ended)

    def refresh_members(self, pause: float = REFRESH_SECONDS) -> None:
        """Bring back the nodes that the head has lost, unless that was tried within the last `pause` seconds."""
        with self._lock, ignoring(f"looking for the missing nodes of pool {self.pool.name}", NodeError):
            if time.monotonic() - (self._refreshed_at or 0) >= pause:
                self._refresh_members(self.head(), failed={})

    def _refresh_members(self, head: AgentClient, failed: dict[AgentClient, NodeError]) -> None:
        """Tell a head of every node that answers. `failed` holds those that have just been tried."""
        is_first_time = self._refreshed_at is None
        # Only a fresh inventory may drop members: another client may have grown the pool since.
        keep_only = [agent.identity for agent in self.agents] if is_first_time else None
        answer = self._members_at_greeting(head) if is_first_time else None
        answer = answer or head.ask(UpdateMembers(keep_only, add=[head.member_info()]))
        available = {member.name for member in answer.members if not member.unavailable}
        tried = {head, *failed}
        missing = [agent for agent in self.agents if agent.node.name not in available and agent not in tried]
        outcomes = on_each(missing, self._reconnect)
        if found := [info for info in outcomes.values() if isinstance(info, MemberInfo)]:
            answer = head.ask(UpdateMembers(keep_only=None, add=found))
        self._tell_other_heads(answer, keep_only)
        if is_first_time:
            self._mention_missing([*failed.values(), *outcomes.values()])
        self.members = answer.members
        self._refreshed_at = time.monotonic()
        if self.pool.cloud in head.inventory.storage:
            head.ask(AdoptJobs(absent=[agent.node.name for agent in self.agents if self.gone(agent)]))

    def _members_at_greeting(self, head: AgentClient) -> MemberList | None:
        """The members that a head has named unasked, if there is nothing to tell it about them."""
        members = head.facts.members or []
        is_same = {(each.name, each.id) for each in members} == {agent.identity for agent in self.agents}
        return MemberList(members) if is_same and head.member_info() in [each.info for each in members] else None

    def _reconnect(self, agent: AgentClient) -> MemberInfo:
        agent.close_if_outdated()
        self.reach(agent).greet()
        return agent.member_info()

    def _mention_missing(self, outcomes: list[MemberInfo | NodeError]) -> None:
        for outcome in outcomes:
            if isinstance(outcome, NodeError):
                say(f"Going on without it: {outcome}")
        for agent in self.agents:
            if agent.last_facts and agent.last_facts.unfit:
                say(f"Going on without it: Node {agent.node.name} {agent.last_facts.unfit}.")

    def register_all(self) -> None:
        """Tell the heads what every node has just said of itself, and end the jobs that those are too few for."""
        answer = self.ask(UpdateMembers(keep_only=None, add=[agent.member_info() for agent in self.agents]))
        self.members = answer.members
        self._tell_other_heads(answer, [agent.identity for agent in self.agents])
        for agent in [self.head(), *self._other_heads(answer)]:
            if agent.facts.is_current:
                for job in agent.ask(FailStranded()).jobs:
                    say(f"Job {job} was waiting for more than its pool now has, so it has failed.")

    def _other_heads(self, answer: MemberList) -> list[AgentClient]:
        return [agent for agent in self.agents if agent.node.name in answer.other_heads]

    def _tell_other_heads(self, answer: MemberList, keep_only: list[tuple[str, str]] | None) -> None:
        """Pass the members on to the nodes that stood in for the head, whose jobs may wait for the new ones."""
        if others := self._other_heads(answer):
            update = UpdateMembers(keep_only, add=[member.info for member in answer.members])
            on_each(others, lambda agent: agent.ask(update))

    def on_head(self, work: Callable[[AgentClient], T]) -> T:
        """Do something with the head. If that is lost or has ended, do it once more with the next."""
        head = self.head()
        try:
            return work(head)
        except (Unreachable, Ended) as error:
            log.info("Looking for another head of pool %s: %s", self.pool.name, error)
            self.forget_head(head)
            return work(self.head())

    def forget_head(self, head: AgentClient | None = None) -> None:
        """Have the head looked for again. With `head`, only if that is still the one."""
        with self._lock:
            if self._head and head in (None, self._head):
                self._head.close()
                self._head = None

    def ask(self, rpc: Rpc[T]) -> T:
        """Send the head a request that has one answer, and return that."""
        return self.on_head(lambda head: head.ask(rpc))

    def has_real_gpus(self) -> bool:
        """Whether it has GPU slots, and they are cards. Where they are not, ranks run on the CPU."""
        head = self.head()
        if not (scaling := self.pool.scaling):
            return all(member.real_gpus or member.unavailable for member in self.members)
        if not scaling.gpus:
            return False
        return not self.pool.is_local or len(head.facts.devices) >= scaling.most * scaling.gpus

    def available_slots(self) -> dict[str, SlotCounts]:
        """The slots of each node that can take work, or that the head would launch for it."""
        self.head()
        if scaling := self.pool.scaling:
            return dict.fromkeys(scaling.names, SlotCounts(scaling.gpus, scaling.cpus))
        return {member.name: member.slots for member in self.members if not member.unavailable}
