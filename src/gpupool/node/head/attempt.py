"""One run of a job, as the head drives it across its nodes."""

from __future__ import annotations

import base64
import dataclasses
import math
import os
import queue
import shutil
import time
from dataclasses import dataclass

from gpupool.node.head.active_job import ActiveJob
from gpupool.node.head.allotment import Slots
from gpupool.node.head.committer import Committer
from gpupool.node.head.event_log import EventLog
from gpupool.node.head.job_saves import JobSaves
from gpupool.node.head.lookout import Lookout
from gpupool.node.head.members import Member
from gpupool.node.head.part_driver import Inbox, PartDriver
from gpupool.node.head.record_changes import with_ranks_started
from gpupool.node.head.spare_cluster import order_spare_cluster
from gpupool.node.job_threads import in_job_thread
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol import parts
from gpupool.protocol.failures import JOB_FAULTS, NODE_FAULTS, Failure, FailureKind
from gpupool.protocol.records import Pause
from gpupool.protocol.request import Launcher
from gpupool.protocol.stored import Place
from gpupool.protocol.terminals import PATIENCE_SECONDS
from gpupool.protocol.wire import LinkLost, Message
from gpupool.util.log import ignoring
from gpupool.util.threads import in_background

# Seconds between SIGTERM and SIGKILL. After any other failure it is 1.
GRACE = {FailureKind.PREEMPTED: 20, FailureKind.ENDED: 20, FailureKind.CANCELLED: 2, FailureKind.TIMEOUT: 2}
# How long a broken connection between ranks waits for the failure that caused it.
CAUSE_SECONDS = 1.0
# After these, a job like it is as likely to come as after a success.
RUN_AGAIN_AFTER = (*JOB_FAULTS, FailureKind.CANCELLED)


@dataclass(frozen=True)
class _Alarm:
    """A failure that stops the attempt at a certain moment, unless something else has by then."""

    at: float
    failed: parts.Failed


class Attempt:
    """Starts a part on each node, and follows them to their end.

    A `PartDriver` for each node talks to its worker, and puts what concerns the whole attempt in the inbox of `run`.
    """

    def __init__(
        self,
        job: ActiveJob,
        slots: Slots,
        members: list[Member],
        snapshots: SnapshotStore,
        saves: JobSaves,
        events: EventLog,
        more_jobs: bool,
    ) -> None:
        """`members` are the nodes of `slots`, in the same order."""
        self.job = job
        self.members = members
        self.number = job.record.attempt
        self.fell_back = False
        """It failed on the state that it started from, which has been dropped."""
        self.has_advanced = False
        """It has committed a state that differs from that one."""
        self.committed: float | None = None
        """When it last did."""
        self.symptoms: dict[Member, str] = {}
        """What showed on each node whose GPUs failed under it."""
        self._saves = saves
        self._slots = slots
        self._head = job.record.head
        self._more_jobs = more_jobs
        self.token = os.urandom(32).hex()
        self._ranks = [job.request.ranks_for(len(names)) for names in slots.values()]
        self._hosts = [member.info.host for member in members] if len(members) > 1 else ["127.0.0.1"]
        self.lookout = Lookout(job, members, self._ranks, self.token, events)
        self._inbox: Inbox = queue.SimpleQueue()
        self._drivers = [PartDriver(job, member, snapshots, self._inbox) for member in members]
        self._failures: list[parts.Failed] = []
        self._stop: parts.Stop | None = None
        self._alarm: _Alarm | None = None
        self._port = self._ready = self._done = self._over = 0
        self._spares: set[str | None] = set()
        """The spare Ray clusters that its nodes have offered, and None if one had none."""
        self._ranks_started = math.inf
        self._attended_at = -math.inf

    @property
    def kept_on(self) -> set[str]:
        """The nodes that may hold files of this attempt which the store lacks."""
        return {driver.member.name for driver in self._drivers if driver.may_keep_files}

    def interrupt(self, why: Failure) -> None:
        """Stop the attempt, from any thread."""
        self._inbox.put((None, parts.Failed(why)))

    def attend(self) -> None:
        """Note that someone is at a terminal of the job's, from any thread."""
        self._attended_at = time.monotonic()
        self._order(self.members, parts.Attended())

    @property
    def _is_being_debugged(self) -> bool:
        # A process that was killed in its pause never says that it is over.
        return bool(self.job.record.pauses) and time.monotonic() - self._attended_at < PATIENCE_SECONDS

    def run(self) -> Failure | None:
        """Run it, and return the failure that ended it, if any. By then no reachable node has a process of it."""
        if self.number > 1:
            shutil.rmtree(self.job.folder.results, ignore_errors=True)
        store, states = self._saves.before_attempt(self.job)
        by_name = {member.name: member for member in self.members}
        committer = Committer(self.job, list(by_name), states, lambda node, order: self._order([by_name[node]], order))
        resume_from = states.kept[-1].manifests if states.kept else []
        for node_rank, driver in enumerate(self._drivers):
            in_job_thread(driver.run, self._run_part(driver.member, node_rank, store, resume_from), committer)
        while self._over < len(self.members):
            timeout = max(self._alarm.at - time.monotonic(), 0) if self._alarm else None
            try:
                sender, report = self._inbox.get(timeout=timeout)
            except queue.Empty:
                self._on_alarm()
            else:
                self._on_report(sender, report, committer)
        failure = self._earliest()
        if failure and not self.job.record.withdrawn:
            seconds = time.monotonic() - self._ranks_started
            self.fell_back = self._saves.fall_back(self.job, states, failure, seconds, committer.written_bytes)
        if not self.fell_back and self._ranks_started < math.inf:
            committer.finish(failure)
        self.has_advanced = states.has_advanced
        self.committed = states.changed_at if self.has_advanced else None
        if self.job.request.launcher is Launcher.RAY and (not failure or failure.kind in RUN_AGAIN_AFTER):
            order_spare_cluster(self.members, self.token)
        return failure

    def _run_part(self, member: Member, node_rank: int, store: Place, resume_from: list[str]) -> parts.RunPart:
        shares_folders = self.job.request.shared and len(self.members) > 1
        return parts.RunPart(
            job=self.job.id,
            attempt=self.number,
            head=self._head,
            request=self.job.request,
            secrets=self.job.secrets,
            token=self.token,
            slots=self._slots[member.name],
            node_rank=node_rank,
            ranks=self._ranks,
            hosts=self._hosts,
            more_jobs=self._more_jobs,
            store=store,
            in_place=self.job.record.output_in_place and member.name == self._head,
            resume_from=resume_from,
            first_node=self._saves.on_node(self.members[0].name, "") if shares_folders else None,
        )

    def abandon(self) -> None:
        """End the parts of an attempt that a fault of the head's own has cut short."""
        self._stop = parts.Stop(grace=1)
        self._order(self.members, self._stop)

    def _on_report(self, member: Member | None, report: Message, committer: Committer) -> None:
        match report:
            case parts.Failed(is_gpu_fault=True) if member:
                self._on_gpu_failure(member, report)
            case parts.Failed():
                self._on_failure(report)
            case parts.Usage() if member and not (self._stop or self._failures):
                if hang := self.lookout.on_usage(member.name, report, committer.holds_ranks or self._is_being_debugged):
                    self._fail_with(parts.Failed(hang))
            case parts.Paused(socket, pid, rank) if member and not self._stop:
                self.job.set_pauses([*self.job.record.pauses, Pause(rank, member.name, pid, socket)])
            case parts.Unpaused(socket):
                self.job.set_pauses([pause for pause in self.job.record.pauses if pause.socket != socket])
            case parts.Claimed() if member and self._stop:
                self._order([member], self._stop)
            case parts.Ready(port, spare):
                self._spares.add(spare)
                self._on_ready(port)
            case parts.Done():
                self._on_done()
            case parts.PartOver() if member:
                self._over += 1
                if not (self._stop or self._failures):
                    member.lose("its agent was stopped")
                    self._on_failure(parts.Failed(Failure(FailureKind.NODE, "had its agent stopped", member.name)))

    def _on_ready(self, port: int) -> None:
        self._port = port or self._port
        self._ready += 1
        if self._ready < len(self.members) or self._stop:
            return
        self._ranks_started = time.monotonic()
        self.job.change(lambda record: with_ranks_started(record, time.time()))
        # A supervisor that is alone waits for no order, here or when it is done.
        if len(self.members) > 1:
            takes_spare = len(self._spares) == 1 and None not in self._spares
            self._order(self.members, parts.Go(self._port, takes_spare))
        if timeout := self.job.request.timeout:
            late = Failure(FailureKind.TIMEOUT, f"ran past its timeout of {timeout:g}s")
            self._alarm = _Alarm(time.monotonic() + timeout, parts.Failed(late))

    def _on_done(self) -> None:
        self._done += 1
        if self._done < len(self.members) or self._failures:
            return
        self._stop = parts.Stop(grace=0, succeeded=True)
        self._alarm = None
        if len(self.members) > 1:
            self._order(self.members, self._stop)

    def _on_alarm(self) -> None:
        if not self._alarm:
            return
        failed = self._alarm.failed
        if failed.is_secondary:
            failed = dataclasses.replace(failed, failure=self.lookout.with_early_leavers(failed.failure))
            self._failures.clear()
        else:
            self.lookout.dump_to_log()
        self._fail_with(failed)

    def _on_gpu_failure(self, member: Member, failed: parts.Failed) -> None:
        """A bad GPU makes its rank fail or hang before NVML is asked, so it takes the place of such a failure."""
        if failed.symptom:
            self.symptoms[member] = failed.symptom
        if all(each.failure.kind in (*JOB_FAULTS, FailureKind.HUNG) for each in self._failures):
            self._failures.clear()
            self._fail_with(failed)

    def _on_failure(self, failed: parts.Failed) -> None:
        failure = failed.failure
        first = self._failures[0].failure if self._failures else None
        if first and first.kind is FailureKind.DIED and failure.kind in NODE_FAULTS and first.node == failure.node:
            # A machine that shuts down or is taken back may kill a rank a moment before it goes itself.
            self._failures[0] = failed
        elif first and self._stop:
            # Stopping causes failures of its own. Only an exception from before it can be the cause.
            if first.kind is failure.kind is FailureKind.RAISED:
                self._failures.append(failed)
        elif failed.is_secondary:
            self._failures.append(failed)
            if not first:
                self._alarm = _Alarm(time.monotonic() + CAUSE_SECONDS, failed)
        elif not (self._stop and failure.kind is FailureKind.CANCELLED):
            self._fail_with(failed)

    def _fail_with(self, failed: parts.Failed) -> None:
        self._failures.append(failed)
        self._alarm = None
        self.job.set_pauses([])
        self._stop = parts.Stop(GRACE.get(failed.failure.kind, 1))
        self._order(self.members, self._stop)

    def _earliest(self) -> Failure | None:
        """The failure that caused the others. Its exception is stored for the client."""
        if not self._failures:
            return None
        failed = min(self._failures, key=lambda each: (each.is_secondary, each.failure.at or 0))
        if failed.exception:
            with ignoring(f"storing the exception of job {self.job.id}", OSError):
                self.job.folder.exception.write_bytes(base64.b64decode(failed.exception))
        return failed.failure

    def _order(self, members: list[Member], order: parts.Order) -> None:
        def tell(member: Member) -> None:
            # The part's own link notices a node that is really gone.
            for _ in range(2):
                with ignoring(f"sending an order to {member.name}", LinkLost):
                    member.links.ask(parts.OrderPart(self.token, order))
                    return

        for member in members:
            in_background(tell, member)
