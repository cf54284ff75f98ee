"""One run of a job, as the head drives it across its nodes."""

from __future__ import annotations

import base64
import dataclasses
import logging
import os
import queue
import shutil
import threading
import time
from dataclasses import dataclass

from gpupool.errors import GpuPoolError
from gpupool.node.head.active_job import ActiveJob
from gpupool.node.head.allotment import Slots
from gpupool.node.head.collector import Collector
from gpupool.node.head.members import Member
from gpupool.node.job_threads import in_job_thread
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol import parts
from gpupool.protocol.failures import Failure, FailureKind, Refused, failure_of
from gpupool.protocol.job_folder import UNFINISHED
from gpupool.protocol.transfer import send_files
from gpupool.protocol.tree import scan
from gpupool.protocol.wire import BEAT_SECONDS, Empty, Link, LinkLost, Message
from gpupool.util.log import ignoring
from gpupool.util.threads import in_background

log = logging.getLogger(__name__)

# Seconds between SIGTERM and SIGKILL. After any other failure it is 1.
GRACE = {FailureKind.PREEMPTED: 20, FailureKind.ENDED: 20, FailureKind.CANCELLED: 2, FailureKind.TIMEOUT: 2}
# How long a broken connection between ranks waits for the failure that caused it.
CAUSE_SECONDS = 1.0

_FROM_WORKER = (
    *parts.SUPERVISOR_REPORTS,
    *(parts.Heartbeat, parts.SendingFiles, parts.Synced, parts.Finishing, parts.PartOver),
)


@dataclass(frozen=True)
class _Alarm:
    """A failure that stops the attempt at a certain moment, unless something else has by then."""

    at: float
    failed: parts.Failed


class Attempt:
    """Starts a part on each node, and follows them to their end.

    A thread for each node talks to its worker, and puts what concerns the whole attempt in the inbox of `run`.
    """

    def __init__(
        self, job: ActiveJob, slots: Slots, members: list[Member], snapshots: SnapshotStore, more_jobs: bool
    ) -> None:
        """`members` are the nodes of `slots`, in the same order."""
        self.job = job
        self.members = members
        self.number = job.record.attempt
        self.kept_on: set[str] = set()
        """The nodes that may hold files of this attempt which the head lacks."""
        self._slots = slots
        self._head = job.record.head
        self._snapshots = snapshots
        self._more_jobs = more_jobs
        self._token = os.urandom(32).hex()
        self._ranks = [job.request.ranks_for(len(names)) for names in slots.values()]
        self._hosts = [member.info.host for member in members] if len(members) > 1 else ["127.0.0.1"]
        self._inbox: queue.SimpleQueue[tuple[Member | None, Message]] = queue.SimpleQueue()
        self._failures: list[parts.Failed] = []
        self._stop: parts.Stop | None = None
        self._alarm: _Alarm | None = None
        self._port = self._ready = self._done = self._over = 0
        self._own_part_is_over = threading.Event()
        if self._head not in slots:
            self._own_part_is_over.set()

    def interrupt(self, why: Failure) -> None:
        """Stop the attempt, from any thread."""
        self._inbox.put((None, parts.Failed(why)))

    def run(self) -> Failure | None:
        """Run it, and return the failure that ended it, if any. By then no reachable node has a process of it."""
        if self.number > 1:
            shutil.rmtree(self.job.folder.results, ignore_errors=True)
        is_only_on_head = list(self._slots) == [self._head]
        collector = None if is_only_on_head else Collector(self.job, list(self._slots))
        for node_rank, member in enumerate(self.members):
            in_job_thread(self._drive, member, node_rank, collector)
        while self._over < len(self.members):
            timeout = max(self._alarm.at - time.monotonic(), 0) if self._alarm else None
            try:
                sender, report = self._inbox.get(timeout=timeout)
            except queue.Empty:
                self._on_alarm()
            else:
                self._on_report(sender, report)
        return self._earliest()

    def abandon(self) -> None:
        """End the parts of an attempt that a fault of the head's own has cut short."""
        self._stop = parts.Stop(grace=1)
        self._order(self.members, self._stop)

    def _on_report(self, member: Member | None, report: Message) -> None:
        match report:
            case parts.Failed():
                self._on_failure(report)
            case parts.Stacks(by_rank):
                self._keep_stacks(by_rank)
            case parts.Claimed() if member and self._stop:
                self._order([member], self._stop)
            case parts.Ready(port):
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
        # A supervisor that is alone waits for no order, here or when it is done.
        if len(self.members) > 1:
            self._order(self.members, parts.Go(self._port))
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
        if self._alarm:
            self._fail_with(self._alarm.failed)

    def _on_failure(self, failed: parts.Failed) -> None:
        failure = failed.failure
        first = self._failures[0].failure if self._failures else None
        if first and (first.kind, failure.kind) == (FailureKind.DIED, FailureKind.NODE) and first.node == failure.node:
            # A machine that shuts down may kill a rank a moment before it goes itself.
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
        kind = failed.failure.kind
        self._failures.append(failed)
        self._alarm = None
        self._stop = parts.Stop(GRACE.get(kind, 1), with_stacks=kind is FailureKind.TIMEOUT)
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

    def _order(self, members: list[Member], order: parts.Go | parts.Stop) -> None:
        def tell(member: Member) -> None:
            # The part's own link notices a node that is really gone.
            for _ in range(2):
                with ignoring(f"sending an order to {member.name}", LinkLost):
                    member.links.ask(parts.OrderPart(self._token, order))
                    return

        for member in members:
            in_background(tell, member)

    def _keep_stacks(self, by_rank: dict[str, str]) -> None:
        folder = self.job.folder.output / "stacks"
        with ignoring(f"storing the stacks of job {self.job.id}", OSError):
            folder.mkdir(parents=True, exist_ok=True)
            for rank, text in by_rank.items():
                (folder / f"rank-{rank}.txt").write_text(text, "utf-8")
                self.job.remark(f"Rank {rank} was here:\n{text.rstrip()}")

    # The rest runs in each node's own thread.

    def _drive(self, member: Member, node_rank: int, collector: Collector | None) -> None:
        failure = None
        try:
            with member.links.conversation() as link:
                self._start(member, node_rank, link)
                self._follow(member, link, collector)
        except LinkLost as lost:
            member.lose(str(lost))
            failure = Failure(FailureKind.NODE, f"was lost: {lost}", member.name)
        except (Refused, GpuPoolError) as refusal:
            failure = failure_of(refusal, member.name)
        except Exception as error:
            log.exception("A fault in job %s", self.job.id)
            failure = failure_of(error, self._head)
        finally:
            if member.name == self._head:
                self._own_part_is_over.set()
            if failure:
                self._inbox.put((member, parts.Failed(failure)))
            self._inbox.put((member, parts.PartOver(kept=member.name in self.kept_on)))

    def _start(self, member: Member, node_rank: int, link: Link) -> None:
        order = parts.RunPart(
            job=self.job.id,
            attempt=self.number,
            head=self._head,
            request=self.job.request,
            secrets=self.job.secrets,
            token=self._token,
            slots=self._slots[member.name],
            node_rank=node_rank,
            ranks=self._ranks,
            hosts=self._hosts,
            more_jobs=self._more_jobs,
        )
        link.send(order)
        self._inbox.put((member, link.receive(parts.Claimed)))
        if member.name == self._head:
            return
        self.kept_on.add(member.name)
        self._snapshots.offer(link)
        folder = self.job.folder
        earlier = scan(folder.path, ["output"])
        names = [name for name in earlier.files if not name.endswith(UNFINISHED)]
        send_files(link, folder.path, [folder.call.name, *names])
        link.send(parts.InputsSent(earlier.layout))

    def _follow(self, member: Member, link: Link, collector: Collector | None) -> None:
        while not isinstance(report := link.receive(*_FROM_WORKER), parts.PartOver):
            try:
                self._answer(member, link, collector, report)
            except OSError as error:
                self._inbox.put((member, parts.Failed(failure_of(error, self._head))))
        if not report.kept:
            self.kept_on.discard(member.name)

    def _answer(self, member: Member, link: Link, collector: Collector | None, report: Message) -> None:
        match report:
            case parts.Heartbeat():
                link.send(Empty())
            case parts.Log(body):
                self.job.log(body)
            case parts.Usage():
                self.job.add_usage(member.name, report)
            case parts.SendingFiles(layout) if collector:
                collector.receive(member.name, link, layout)
            case parts.Synced(deleted, missing) if collector:
                collector.remove(member.name, deleted)
                self.job.note_sync(member.name, missing)
            case parts.Finishing() if collector:
                # The head's own ranks go first, so that their files keep their names.
                if self._own_part_is_over.wait(BEAT_SECONDS):
                    link.send(parts.LastCopy(wait=False, again=collector.overwritten(member.name)))
                else:
                    link.send(parts.LastCopy(wait=True, again=[]))
            case parts.Failed(failure):
                if failure.kind in (FailureKind.PREEMPTED, FailureKind.ENDED):
                    member.report(failure.message)
                located = dataclasses.replace(failure, node=member.name)
                self._inbox.put((member, dataclasses.replace(report, failure=located)))
            case _:
                self._inbox.put((member, report))
