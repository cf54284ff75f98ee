"""Runs the attempts that the queue has started, each in a thread of its own, and tells the queue how they ended."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from gpupool.node.head import queue_state as q
from gpupool.node.head.active_job import ActiveJob
from gpupool.node.head.allotment import Slots
from gpupool.node.head.attempt import Attempt
from gpupool.node.head.event_log import EventLog
from gpupool.node.head.job_saves import JobSaves
from gpupool.node.head.job_store import JobStore
from gpupool.node.head.members import Member, Members
from gpupool.node.head.record_changes import after_attempt, price_of, started
from gpupool.node.head.suspicion import Suspicion
from gpupool.node.host.part_terminals import NO_RANKS
from gpupool.node.host.worker import Worker
from gpupool.node.job_threads import in_job_thread
from gpupool.node.tunnel import pass_tunnel_on, serve_tunnel
from gpupool.protocol.events import EventKind
from gpupool.protocol.failures import Failure, FailureKind, Refused, failure_of
from gpupool.protocol.records import AttemptRecord, JobState
from gpupool.protocol.rpc import Undrain
from gpupool.protocol.terminals import START_SECONDS, OpenPartTerminal, OpenTerminal
from gpupool.protocol.wire import Link, LinkLost
from gpupool.util.log import ignoring
from gpupool.util.polling import holds_soon
from gpupool.util.threads import in_background

log = logging.getLogger(__name__)


class Runs:
    """A head's attempts. `post` tells the queue of an event, and `finish` records the end of a job."""

    def __init__(
        self,
        worker: Worker,
        jobs: JobStore,
        members: Members,
        saves: JobSaves,
        events: EventLog,
        post: Callable[[q.QueueEvent], list[q.Action]],
        finish: Callable[[ActiveJob, JobState, Failure | None, float], None],
    ) -> None:
        self.attempts: dict[str, Attempt] = {}
        """By job. Only the scheduler's thread changes it."""
        self._worker = worker
        self._jobs = jobs
        self._members = members
        self._saves = saves
        self._events = events
        self._post = post
        self._finish = finish
        self._suspicion: Suspicion[Member] = Suspicion()

    def dump(self, job: str) -> str:
        """Where a job's ranks are, in words. Empty if it has none now."""
        attempt = self.attempts.get(job)
        return attempt.lookout.dump() if attempt else ""

    def attend(self, job: str) -> None:
        """Tell a job's nodes that someone is at a terminal of its."""
        if attempt := self.attempts.get(job):
            attempt.attend()

    def open_terminal(self, link: Link, request: OpenTerminal) -> NoReturn:
        """Join a client's link to a terminal on one of a job's nodes."""
        node = request.node or self._wait_for_first_node(request.job)
        attempt = self.attempts.get(request.job)
        member = self._members.get(node)
        if not (attempt and member):
            raise Refused(NO_RANKS)
        if node == self._worker.name:
            # A second relay in this process would only copy every byte again.
            serve_tunnel(link, self._worker.connect_terminal(attempt.token, request.socket))
        pass_tunnel_on(link, member.connect, OpenPartTerminal(attempt.token, request.socket))

    def _wait_for_first_node(self, job: str) -> str:
        """The first node of a job, when its ranks have started. Raises Refused if they do not soon."""

        def first_node() -> str | None:
            attempt = self.attempts.get(job)
            attempts = attempt.job.record.attempts if attempt else []
            return attempts[-1].nodes[0] if attempts and attempts[-1].ranks_started else None

        holds_soon(START_SECONDS, lambda: first_node() or job not in self._jobs.active)
        if node := first_node():
            return node
        raise Refused(NO_RANKS)

    def start(self, job: ActiveJob, slots: Slots, more_jobs: bool) -> None:
        """Begin an attempt on these slots. `more_jobs` says that others are in the queue."""
        worker = self._worker
        try:
            members = [self._member(name) for name in slots]
            price = price_of(slots, job.request.slot, [member.info for member in members])
            # With nowhere else to save to and no retry to come, a copy on the same disk would serve nothing.
            in_place = worker.name in slots and not (worker.settings.storage or job.request.retries)
            begun = AttemptRecord(number=job.record.attempt, nodes=list(slots), usd_per_hour=price, started=time.time())
            job.change(lambda record: started(record, begun, in_place))
            attempt = Attempt(job, slots, members, worker.snapshots, self._saves, self._events, more_jobs)
            self.attempts[job.id] = attempt
            in_job_thread(self._run, attempt)
        except Exception as error:
            in_background(self._post, q.AttemptEnded(job.id, self._own_fault(job, error)))

    def _member(self, name: str) -> Member:
        if member := self._members.get(name):
            return member
        # The queue is about to hear of it.
        raise Refused(f"has just lost {name} from its pool", FailureKind.BUSY)

    # The rest runs in an attempt's own thread.

    def _run(self, attempt: Attempt) -> None:
        """Run an attempt. Whatever goes wrong, its slots are freed and the job does not stay running."""
        job = attempt.job
        began = job.record.started or 0
        try:
            failure = self._attempt(attempt)
        except Refused as refusal:
            failure = failure_of(refusal, self._worker.name)
        except Exception as error:
            attempt.abandon()
            failure = self._own_fault(job, error)
        now = time.time()
        job.change(lambda record: after_attempt(record, failure, attempt.committed, now))
        job.change(lambda record: replace(record, seconds=record.seconds + max(now - began, 0)))
        try:
            self._post(q.AttemptEnded(job.id, failure, attempt.fell_back, attempt.has_advanced))
        except Exception as error:
            fault = self._own_fault(job, error)
            if not self._post(q.AttemptEnded(job.id, fault)):
                self._finish(job, JobState.FAILED, fault, time.time())
        if job.record.state is JobState.SUCCEEDED:
            self._saves.after_success(job)

    def _attempt(self, attempt: Attempt) -> Failure | None:
        job = attempt.job
        self._events.add(EventKind.STARTED, job.id, f"attempt {attempt.number} on {', '.join(job.record.nodes)}")
        self._jobs.save(job)
        failure = attempt.run()
        kept_on, unsaved_on = sorted({*job.record.kept_on, *attempt.kept_on}), sorted(attempt.kept_on)
        job.change(lambda record: replace(record, kept_on=kept_on, unsaved_on=unsaved_on))
        if not failure:
            return None
        job.flush_files()
        failure = self._blame_job(attempt) or failure
        # What the failure did to the nodes must be known before they get the next job.
        for member in attempt.members:
            if member.is_reachable and member.info.real_gpus:
                member.ping(self._worker.lifetime)
        return failure

    def _blame_job(self, attempt: Attempt) -> Failure | None:
        """If a GPU fault has followed the job from node to node, undrain those nodes, and return the job's failure."""
        record, now = attempt.job.record, time.time()
        # An attempt that saved nothing is run again from the same point, and takes as long to come to the same fault.
        replay_seconds = 0 if attempt.has_advanced else now - (record.started or now)
        followed = self._suspicion.note(attempt.job.request.name, attempt.symptoms, now, replay_seconds)
        if not followed:
            return None
        symptom, members = followed
        for member in members:
            if not member.is_removed:
                with ignoring(f"undraining {member.name}", LinkLost, Refused):
                    member.links.ask(Undrain(symptom))
                member.ping(self._worker.lifetime)
        nodes = ", ".join(dict.fromkeys(member.name for member in members))
        cause = f"met {symptom} on several machines ({nodes}), so the fault is taken for the job's own"
        return Failure(FailureKind.FOLLOWED, f"{cause}. Try it with another version of torch, CUDA or the driver")

    def _own_fault(self, job: ActiveJob, error: Exception) -> Failure:
        """Log a fault of the head's own, and return it as the job's failure."""
        log.exception("A fault in job %s", job.id)
        return failure_of(error, self._worker.name)
