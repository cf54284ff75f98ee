"""Carries out the queue's requests for nodes, and tells it what becomes of them."""

from __future__ import annotations

import functools
import logging
import math
import os
import queue
import time
from collections.abc import Callable
from dataclasses import replace

from gpupool.node.head import fleet
from gpupool.node.head.event_log import EventLog
from gpupool.node.head.members import Member, Members
from gpupool.node.head.scaling.allocator import Allocator, AllocatorError, Report
from gpupool.node.head.scaling.records import AllocationRecord, load_records, save_records, template_of
from gpupool.node.head.scaling.tracking import ENDED, Tracked
from gpupool.node.host.worker import Worker
from gpupool.protocol.events import EventKind
from gpupool.protocol.scaling import AllocationStatus, Phase
from gpupool.util.log import ignoring
from gpupool.util.threads import logging_faults, repeat

log = logging.getLogger(__name__)

# How often it sees whether nodes have joined: for a while after a change, and from then on.
EAGER_SECONDS, EAGER_PAUSE, CALM_PAUSE = 30, 0.1, 2
PAUSE_GROWTH = 4


class Scaler:
    """One thread owns the allocations, and is the only one to call the allocator. Others hand it work."""

    def __init__(
        self,
        worker: Worker,
        allocator: Allocator,
        members: Members,
        events: EventLog,
        post: Callable[[fleet.ScalingEvent], object],
    ) -> None:
        """It reads the allocations of an earlier agent. The first `configure` tells the queue of them."""
        self.allocator = allocator
        self.problem: str | None = None
        """Why the allocator could not be asked, the last time."""
        self._worker = worker
        self._scaling = worker.scaling
        self._template = template_of(worker.scaling, worker.settings)
        self._members = members
        self._events = events
        self._post = post
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._looked_at = -math.inf
        self._changed_at = self._look_at = time.monotonic()
        self._pause = allocator.shortest_pause
        requests: dict[str, int] = {}
        self._tracked = [
            Tracked(number, each, requests.setdefault(each.request, number), is_inherited=True)
            for number, each in enumerate(load_records(worker.root))
        ]
        """Replaced and never altered, so any thread can read it."""
        # Of two with the same node, the earlier had been released.
        latest = {node: each for each in self._tracked for node in each.record.nodes}
        for each in self._tracked:
            each.is_released = any(latest[node] is not each for node in each.record.nodes)
        self._has_started = False

    # What other threads ask.

    def configure(self) -> None:
        """Take a client's settings. Allocations of an earlier definition leave once they have no job."""
        scaling = self._worker.scaling
        self._template = template_of(scaling, self._worker.settings)
        if not self._has_started:
            self._has_started = True
            found = [
                fleet.Allocation(each.number, tuple(each.record.nodes), each.request, each.record.site)
                for each in self._held()
            ]
            self._post(fleet.RangeChanged(scaling, tuple(found)))
            repeat("scaling the pool", self._step, 0.01)
        elif scaling != self._scaling:
            self._scaling = scaling
            self._post(fleet.RangeChanged(scaling))
        self._inbox.put(lambda: None)

    def wake(self) -> None:
        """Have the allocator asked soon, since it has news."""
        self._inbox.put(self._look_soon)

    def perform(self, action: fleet.RequestNodes | fleet.ReleaseNodes) -> None:
        """Have one of the queue's actions carried out soon."""
        if isinstance(action, fleet.RequestNodes):
            self._inbox.put(functools.partial(self._request, action.allocations))
        else:
            self._inbox.put(functools.partial(self._release_number, action))

    def statuses(self) -> list[AllocationStatus]:
        """The allocations that the pool holds or waits for."""
        return [self._status_of(each) for each in self._held()]

    def _status_of(self, tracked: Tracked) -> AllocationStatus:
        members = self._members_of(tracked)
        return replace(
            tracked.status(self._worker.settings.pool, time.monotonic()),
            unfit={each.name: each.unfit for each in members if each.unfit},
            gpu_notes={each.name: each.gpu_notes for each in members if each.gpu_notes},
        )

    def _members_of(self, tracked: Tracked) -> list[Member]:
        return [member for name in tracked.members if (member := self._members.get(name))]

    @property
    def is_empty(self) -> bool:
        """Whether no allocation is left, or about to be asked for."""
        return not self._tracked and self._inbox.empty()

    def release_all(self, seconds: float) -> None:
        """Give back every allocation, as the pool ends. It waits so long at most."""
        done: queue.SimpleQueue[None] = queue.SimpleQueue()

        def release() -> None:
            for each in self._held():
                self._release(each, "its pool has ended")
            done.put(None)

        self._inbox.put(release)
        with ignoring("waiting for the allocations to be released", queue.Empty):
            done.get(timeout=seconds)

    def _held(self) -> list[Tracked]:
        return [each for each in self._tracked if not each.is_released]

    # The scaler's own thread.

    def _step(self) -> None:
        is_eager = time.monotonic() - self._changed_at < EAGER_SECONDS
        must_look = bool(self._tracked) or self.allocator.looks_for_strays
        try:
            work = self._inbox.get(timeout=(EAGER_PAUSE if is_eager else CALM_PAUSE) if must_look else None)
        except queue.Empty:
            pass
        else:
            work()
        if not self._inbox.empty():
            return
        ended = self.allocator.ended()
        for each in self._tracked:
            with ignoring("seeing whether an allocation's nodes have joined", OSError):
                self._see_to_joining(each, each.record.token in ended)
        if must_look and time.monotonic() >= self._look_at:
            self._look()
        for each in self._held():
            self._judge(each)

    def _look_soon(self, delay: float = 0) -> None:
        """Something has changed, so ask the allocator as soon as it allows, and then less and less often."""
        self._changed_at = time.monotonic()
        self._pause = self.allocator.shortest_pause
        soonest = max(self._changed_at + delay, self._looked_at + self._pause)
        self._look_at = min(self._look_at, soonest) if self._look_at > self._changed_at else soonest

    def _track(self, tracked: list[Tracked]) -> None:
        save_records(self._worker.root, [each.record for each in tracked])
        self._tracked = tracked

    def _request(self, allocations: tuple[fleet.Allocation, ...]) -> None:
        new: list[Tracked] = []
        for each in allocations:
            first = new[0].record.token if new else None
            record = AllocationRecord(os.urandom(4).hex(), list(each.nodes), self._template, first, each.site)
            new.append(Tracked(each.number, record, each.request))
            self._add_event(EventKind.REQUESTED, new[-1], "is asked for")
        try:
            self._track([*self._tracked, *new])
            self.allocator.request([each.record for each in new])
        except AllocatorError as error:
            self._refuse(new, error)
        except (OSError, ValueError) as error:
            self._refuse(new, AllocatorError(str(error), is_final=True))
        self._look_soon(self.allocator.shortest_pause)

    def _refuse(self, request: list[Tracked], error: AllocatorError) -> None:
        for each in request:
            # It stays tracked, since a request that seemed to fail may have got through.
            each.is_released = True
            self._add_event(EventKind.REFUSED, each, str(error))
        self._post(fleet.RequestRefused(request[0].request, str(error), error.is_final))

    def _release_number(self, action: fleet.ReleaseNodes) -> None:
        for each in self._held():
            if each.number == action.number:
                self._release(each, action.why)

    def _release(self, tracked: Tracked, why: str) -> None:
        tracked.is_released = True
        self._add_event(EventKind.RELEASED, tracked, f"{tracked.title} is given back: {why}")
        self._publish_members()
        self._end(tracked)
        self._look_soon(self.allocator.shortest_pause)

    def _end(self, tracked: Tracked) -> None:
        # The next look finds it still there, and tries again.
        with ignoring("releasing an allocation", AllocatorError):
            self.allocator.release(tracked.record)

    def _see_to_joining(self, tracked: Tracked, has_end_mark: bool) -> None:
        if has_end_mark and not tracked.has_end_mark:
            tracked.has_end_mark = True
            self._look_soon()
        if tracked.is_released or tracked.has_joined:
            return
        missing = [node for node in tracked.record.nodes if node not in tracked.members]
        if joined := {node: info for node in missing if (info := self.allocator.joined(tracked.record, node))}:
            tracked.members = tracked.members | joined
            self._publish_members()
            self._look_soon()

    def _publish_members(self) -> None:
        infos = [info for each in self._held() for info in each.members.values()]
        self._members.replace(self._worker.name, infos)

    def _look(self) -> None:
        now = self._looked_at = time.monotonic()
        self._pause = min(self._pause * PAUSE_GROWTH, self.allocator.longest_pause)
        self._look_at = now + self._pause
        try:
            reports = self.allocator.look([each.record for each in self._tracked])
        except AllocatorError as error:
            log.warning("The allocations could not be listed: %s", error)
            self.problem = str(error)
            return
        self.problem = None
        for each in self._tracked:
            report = reports.get(each.record.token)
            if report is None:
                with logging_faults("clearing up after an allocation"):
                    self._forget(each)
                continue
            self._note(each, report, now)
            if each.is_released and report.phase is not Phase.LEAVING:
                self._end(each)

    def _note(self, tracked: Tracked, report: Report, now: float) -> None:
        """Take in a report. What it says of a request reaches the queue for all of that request at once."""
        told = len(tracked.report.tried) if tracked.report else 0
        # A refusal lists them all itself.
        for line in () if report.refusal else report.tried[told:]:
            self._add_event(EventKind.REFUSED, tracked, line)
        tracked.note(report, now)
        is_placed = report.site and not tracked.record.site
        if tracked.is_released or not (report.refusal or is_placed):
            return
        request = [each for each in self._held() if each.request == tracked.request]
        if report.refusal:
            self._refuse(request, report.refusal)
        elif report.site:
            for each in request:
                each.record = replace(each.record, site=report.site)
            self._track(self._tracked)
            self._post(fleet.RequestPlaced(tracked.request, report.site))

    def _forget(self, tracked: Tracked) -> None:
        if not tracked.is_released:
            self._lose(tracked, ENDED)
        self.allocator.forget(tracked.record)
        self._track([each for each in self._tracked if each is not tracked])

    def _lose(self, tracked: Tracked, fault: str) -> None:
        """Tell the queue of an allocation that is of no more use."""
        tracked.is_released = True
        problem = None
        is_excused = tracked.is_inherited or (fault == ENDED and tracked.may_be_taken_back)
        if tracked.phase is Phase.PENDING and not is_excused:
            advice = self.allocator.advice_on(tracked.record)
            problem = f"{tracked.title} {fault}, before it took a job. {advice or ''}".strip()
        self._add_event(EventKind.RELEASED, tracked, problem or f"{tracked.title} {fault}")
        self._post(fleet.AllocationEnded(tracked.number, problem))
        self._publish_members()

    def _judge(self, tracked: Tracked) -> None:
        """Work out an allocation's phase, and tell the queue if anything is new."""
        now, record = time.monotonic(), tracked.record
        members = self._members_of(tracked)
        unavailable = next((f"node {each.name} {each.unavailable}" for each in members if each.unavailable), None)
        if unavailable and tracked.troubled_since is None:
            self._look_soon()
        fault = tracked.fault(unavailable, now, self.allocator.start_seconds)
        for each in members:
            if fault and each.unfit:
                self.allocator.avoid(record, each.name, each.unfit)
        is_ready = tracked.has_joined and all(each.for_queue.is_available for each in members)
        is_current = record.template == self._template and set(record.nodes) <= set(self._scaling.names)
        if fault and tracked.phase is Phase.PENDING:
            self._lose(tracked, fault)
            self._end(tracked)
            return
        if fault or not is_current:
            tracked.phase = Phase.LEAVING
        elif tracked.phase is Phase.PENDING and is_ready and tracked.running_since is not None:
            tracked.phase = Phase.LIVE
        news = tracked.news(now)
        if news != tracked.told:
            tracked.told = news
            self._post(news)

    def _add_event(self, kind: EventKind, tracked: Tracked, detail: str) -> None:
        log.info("%s: %s", ", ".join(tracked.record.nodes), detail)
        for node in tracked.record.nodes:
            self._events.add(kind, node, detail)
