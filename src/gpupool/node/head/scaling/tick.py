"""A tick of a pool that sizes itself: starts jobs, asks for the nodes that others wait for, and releases the rest.

Jobs go in their order, as on a fixed pool. Each starts on live nodes, or claims slots on nodes that are still to come.
An allocation that no job runs on or claims is idle.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import replace

from gpupool.node.head.allotment import NodeSlot, Slots, allot
from gpupool.node.head.fleet import Allocation, Evict, Fleet, NoteIdle, ReleaseNodes, RequestNodes, site_of
from gpupool.node.head.queue_state import Action, Demand, ExplainWait, QueueState, StartAttempt, node_slots
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.nodes import SlotCounts
from gpupool.protocol.scaling import Phase
from gpupool.util.units import show_duration

TIME_IS_UP = Failure(FailureKind.PREEMPTED, "reached the time limit of its allocation")
NO_ROOM = "Waiting for nodes that the pool has no room for yet, or whose GPUs other programs are using."


class ScalingTick:
    """Works out one tick's actions. It changes only its own copies."""

    def __init__(self, state: QueueState, fleet: Fleet, now: float) -> None:
        self._state = state
        self._fleet = fleet
        self._scaling = fleet.scaling
        self._now = now
        self._actions: list[Action] = []
        # The smallest first, so that a small job leaves a large allocation free to be used or to go.
        self._held = {each.number: each for each in sorted(fleet.allocations.values(), key=lambda it: len(it.nodes))}
        self._next_number = fleet.next_number
        self._taken = set(state.taken)
        live = [name for each in self._in_phase(Phase.LIVE) for name in each.nodes if name in state.nodes]
        self._occupied = {(name, slot) for name in live for slot in state.nodes[name].occupied}
        self._busy = {node for slots in state.running.values() for node in slots}
        self._in_use = set(self._busy)
        """The nodes that a job runs on, or has claimed."""
        self._is_blocked = False
        """A job waits for slots that others hold, so no later one starts."""
        self._cannot_start: set[Demand] = set()
        self._may_hold: dict[Demand, deque[Allocation]] = {}
        """The pending allocations that may still have room for each demand. So a sweep tries each until it is full."""

    def decide(self) -> list[Action]:
        """The actions, in the order in which they are to be carried out."""
        self._clear_leaving()
        # The next job of each line, with its place there. A line is dropped when its job gets no slots.
        heads = [(line[0], 0, demand) for demand, line in self._state.waiting.items()]
        heapq.heapify(heads)
        while heads:
            (_, job), place, demand = heapq.heappop(heads)
            nodes, line = self._scaling.nodes_for(demand.shape), self._state.waiting[demand]
            if nodes and self._serve(job, replace(demand, shape=replace(demand.shape, nodes=nodes)), nodes):
                if place + 1 < len(line):
                    heapq.heappush(heads, (line[place + 1], place + 1, demand))
            elif self._is_blocked:
                break
        self._clear_idle()
        self._keep_least()
        return self._actions

    def _serve(self, job: str, demand: Demand, nodes: int) -> bool:
        """Start a job, or claim slots for it. False if it gets neither."""
        if demand not in self._cannot_start:
            live = [each for each in self._in_phase(Phase.LIVE) if self._now + demand.seconds <= each.ends_at]
            slots = None if self._is_blocked else self._find(demand, live, self._taken)
            if slots and self._now < self._state.jobs[job].not_before:
                self._in_use.update(slots)
                self._is_blocked = True
                return False
            if slots:
                self._actions.append(StartAttempt(job, slots))
                self._busy.update(slots)
                self._take(slots)
                return True
            self._cannot_start.add(demand)
            # One that no job's end makes room for may be passed, since its nodes can take hours to come.
            self._is_blocked = self._is_blocked or bool(self._find(demand, live, frozenset()))
        backoff = self._fleet.backoff
        trying_again = f"Waiting for new nodes, which the pool keeps asking for. {backoff.problem}"
        if awaited := self._claim(demand, nodes):
            # A cloud may be out of stock all night, and each new request must not add lines to every job's log.
            is_unanswered_retry = backoff.failures and self._scaling.has_zones and awaited.site is None
            self._explain(job, trying_again if is_unanswered_retry else awaited.reason)
            return True
        if self._now < backoff.until:
            self._explain(job, trying_again)
        elif self._must_do_without(demand):
            self._explain(job, f"Waiting for the nodes that are up, since no more can be had. {backoff.problem}")
        elif not self._is_blocked:
            self._explain(job, NO_ROOM)
            self._is_blocked = True
        return False

    def _must_do_without(self, demand: Demand) -> bool:
        """Whether a job gets no new nodes: the pool has given up on those, and the live ones will do in the end."""
        return self._fleet.backoff.has_given_up and bool(self._find(demand, self._in_phase(Phase.LIVE), frozenset()))

    def _in_phase(self, phase: Phase) -> list[Allocation]:
        return [each for each in self._held.values() if each.phase is phase]

    def _find(self, demand: Demand, allocations: list[Allocation], taken: Set[NodeSlot]) -> Slots | None:
        """A job's slots, in those of these allocations that are of one site."""
        if self._occupied and not demand.shares_gpus:
            taken = taken | self._occupied
        sites = self._by_site(allocations).values()
        found = (allot(demand.shape, dict(self._sizes(demand, site)), taken) for site in sites)
        return next(filter(None, found), None)

    def _by_site(self, allocations: Iterable[Allocation]) -> dict[str, list[Allocation]]:
        sites: dict[str, list[Allocation]] = {}
        for each in allocations:
            sites.setdefault(site_of(each, self._scaling), []).append(each)
        return sites

    def _sizes(self, demand: Demand, allocations: Iterable[Allocation]) -> Iterator[tuple[str, int]]:
        promised = SlotCounts(self._scaling.gpus, self._scaling.cpus)
        for allocation in allocations:
            for name in allocation.nodes:
                node = self._state.nodes.get(name)
                if allocation.phase is Phase.PENDING:
                    yield name, promised.of(demand.shape.slot)
                elif node and node.is_available:
                    yield name, node.slots.of(demand.shape.slot)

    def _take(self, slots: Slots) -> None:
        self._taken |= node_slots(slots)
        self._in_use.update(slots)

    def _claim(self, demand: Demand, nodes: int) -> Allocation | None:
        """Set slots aside on nodes to come, which are asked for if need be. Returns an allocation that it waits for."""
        if nodes > 1 and not self._scaling.is_gang:
            return self._claim_across(demand, nodes)
        if demand not in self._may_hold:
            self._may_hold[demand] = deque(self._in_phase(Phase.PENDING))
        candidates = self._may_hold[demand]
        while candidates or self._request_for(demand, nodes):
            if candidates[0].number in self._held and (slots := self._find(demand, [candidates[0]], self._taken)):
                self._take(slots)
                return candidates[0]
            candidates.popleft()
        return None

    def _request_for(self, demand: Demand, nodes: int) -> bool:
        if self._must_do_without(demand):
            return False
        # Behind a job that is blocked, an idle node may be one that this job could use once its turn has come.
        may_release = (self._scaling.is_gang or self._scaling.has_zones) and not self._is_blocked
        return bool(self._request(nodes, may_release=may_release))

    def _claim_across(self, demand: Demand, nodes: int) -> Allocation | None:
        """Claim what is free at the site that lacks the fewest nodes, and ask only for the others."""
        beside: list[Allocation] = []
        missing = nodes
        for site in self._by_site([*self._in_phase(Phase.LIVE), *self._in_phase(Phase.PENDING)]).values():
            most = missing - 1 if self._can_grow(site[0]) else 0
            if lacking := self._lacking(demand, site, most):
                missing, slots = lacking
                beside = [each for each in site if each.nodes[0] in slots]
            if not missing:
                break
        if missing:
            if self._must_do_without(demand):
                return None
            place = beside[0].site if beside else None
            if not (new := self._request(missing, place, self._scaling.has_zones, sparing=beside)):
                return None
            beside += new
        claimed = self._find(demand, beside, self._taken) or {}
        self._take(claimed)
        return next((each for each in beside if each.phase is Phase.PENDING and each.nodes[0] in claimed), None)

    def _can_grow(self, allocation: Allocation) -> bool:
        """Whether more nodes can be asked for at an allocation's site."""
        return not self._scaling.has_zones or allocation.site not in (None, *self._fleet.full_sites)

    def _lacking(self, demand: Demand, site: list[Allocation], most: int) -> tuple[int, Slots] | None:
        """How many new nodes a job needs at a site, if `most` are enough, and the slots that it would have there."""
        for missing in range(most + 1):
            new = replace(site[0], nodes=tuple(f"new {index}" for index in range(missing)), phase=Phase.PENDING)
            if slots := self._find(demand, [*site, new], self._taken):
                return missing, slots
        return None

    def _free_names(self) -> list[str]:
        # An attempt may outlast its allocation for a moment.
        used = self._in_use.union(*(each.nodes for each in self._held.values()))
        return [name for name in self._scaling.names if name not in used]

    def _request(
        self, nodes: int, site: str | None = None, may_release: bool = False, sparing: Collection[Allocation] = ()
    ) -> list[Allocation]:
        """Ask for so many nodes, if the range has room. `may_release` gives idle allocations back to make some."""
        if self._now < self._fleet.backoff.until:
            return []
        if may_release:
            self._make_room(nodes, sparing)
        names = self._free_names()[:nodes]
        if len(names) < nodes:
            return []
        request = self._next_number
        shares = [names] if self._scaling.is_gang else [[name] for name in names]
        new = [Allocation(number, tuple(share), request, site) for number, share in enumerate(shares, request)]
        self._held |= {each.number: each for each in new}
        self._next_number += len(new)
        self._actions.append(RequestNodes(tuple(new)))
        for candidates in self._may_hold.values():
            candidates.extend(new)
        return new

    def _make_room(self, nodes: int, sparing: Collection[Allocation]) -> None:
        idle = [each for each in self._held.values() if self._in_use.isdisjoint(each.nodes) and each not in sparing]
        if len(self._free_names()) + sum(len(each.nodes) for each in idle) >= nodes:
            while idle and len(self._free_names()) < nodes:
                self._release(idle.pop(0), "a job needs its place in the range")

    def _release(self, allocation: Allocation, why: str) -> None:
        del self._held[allocation.number]
        self._actions.append(ReleaseNodes(allocation.number, why))

    def _explain(self, job: str, reason: str) -> None:
        if self._state.explained.get(job) != reason:
            self._actions.append(ExplainWait(job, reason))

    def _clear_leaving(self) -> None:
        """Stop the jobs whose time is up, and give back the allocations that take no more and have none."""
        for allocation in list(self._held.values()):
            is_over = self._now >= allocation.ends_at
            if self._in_use.isdisjoint(allocation.nodes):
                if is_over or allocation.phase is Phase.LEAVING:
                    self._release(allocation, "its time is up" if is_over else "it takes no more jobs")
            elif is_over:
                jobs = tuple(job for job, slots in self._state.running.items() if slots.keys() & allocation.nodes)
                self._actions.append(Evict(allocation.number, jobs, TIME_IS_UP))
                self._held[allocation.number] = replace(allocation, phase=Phase.LEAVING)

    def _clear_idle(self) -> None:
        for allocation in list(self._held.values()):
            is_in_use = not self._in_use.isdisjoint(allocation.nodes)
            # A claim holds a live node, but gives it no more time: a job may claim it at each try, all night long.
            is_working = is_in_use if allocation.phase is Phase.PENDING else bool(self._busy & set(allocation.nodes))
            if is_working:
                if allocation.idle_since is not None:
                    self._actions.append(NoteIdle(allocation.number, None))
            elif allocation.idle_since is None:
                self._actions.append(NoteIdle(allocation.number, self._now))
            elif self._now >= self._fleet.released_at(allocation) and not is_in_use and self._has_spare_nodes():
                self._release(allocation, f"it was idle for {show_duration(self._scaling.release_after or 0)}")

    def _has_spare_nodes(self) -> bool:
        return self._size() > self._scaling.least

    def _size(self) -> int:
        return sum(len(each.nodes) for each in self._held.values())

    def _keep_least(self) -> None:
        missing = self._scaling.least - self._size()
        # While a job waits for room, the room is that job's.
        if missing > 0 and self._state.accepts_jobs and not (self._is_blocked or self._fleet.backoff.has_given_up):
            sites = [each.site for each in self._held.values() if self._can_grow(each)]
            self._request(missing, max(sites, key=sites.count, default=None))
