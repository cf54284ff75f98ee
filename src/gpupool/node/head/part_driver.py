"""The head's side of the conversation with one node of an attempt."""

from __future__ import annotations

import dataclasses
import logging
import queue

from gpupool.errors import GpuPoolError
from gpupool.node.head.active_job import ActiveJob
from gpupool.node.head.committer import Committer
from gpupool.node.head.members import Member
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol import parts
from gpupool.protocol.failures import Failure, FailureKind, Refused, failure_of
from gpupool.protocol.transfer import receive_files, send_files
from gpupool.protocol.wire import Empty, Link, LinkLost, Message

log = logging.getLogger(__name__)

Inbox = queue.SimpleQueue[tuple[Member | None, Message]]
"""The reports that concern a whole attempt, each with the node that it came from."""

_FROM_WORKER = (
    *parts.SUPERVISOR_REPORTS,
    *(parts.Heartbeat, parts.Committed, parts.HasOutput, parts.LastSave, parts.SendingResults, parts.PartOver),
)


class PartDriver:
    """Starts one node's part, and takes its reports until it is over."""

    def __init__(self, job: ActiveJob, member: Member, snapshots: SnapshotStore, inbox: Inbox) -> None:
        self.member = member
        self.may_keep_files = False
        """The node may hold files of this part which the store lacks."""
        self._job = job
        self._head = job.record.head
        self._snapshots = snapshots
        self._inbox = inbox

    def run(self, order: parts.RunPart, committer: Committer) -> None:
        """Do so, in a thread of its own. Whatever goes wrong, the inbox gets `PartOver` last."""
        member, failure = self.member, None
        try:
            with member.links.conversation() as link:
                self._start(order, link)
                self._follow(link, committer)
        except LinkLost as lost:
            member.lose(str(lost))
            failure = Failure(FailureKind.NODE, f"was lost: {lost}", member.name)
        except (Refused, GpuPoolError) as refusal:
            failure = failure_of(refusal, member.name)
        except Exception as error:
            log.exception("A fault in job %s", self._job.id)
            failure = failure_of(error, self._head)
        finally:
            committer.on_part_over(member.name)
            if failure:
                self._pass_on(parts.Failed(failure))
            self._pass_on(parts.PartOver(kept=self.may_keep_files))

    def _pass_on(self, report: Message) -> None:
        self._inbox.put((self.member, report))

    def _start(self, order: parts.RunPart, link: Link) -> None:
        link.send(order)
        self._pass_on(link.receive(parts.Claimed))
        self.may_keep_files = not order.in_place
        if self.member.name != self._head:
            self._snapshots.offer(link)
            send_files(link, self._job.folder.path, [self._job.folder.call.name])

    def _follow(self, link: Link, committer: Committer) -> None:
        while not isinstance(report := link.receive(*_FROM_WORKER), parts.PartOver):
            try:
                self._answer(link, committer, report)
            except OSError as error:
                self._pass_on(parts.Failed(failure_of(error, self._head)))
        self.may_keep_files &= report.kept

    def _answer(self, link: Link, committer: Committer, report: Message) -> None:
        job, node = self._job, self.member.name
        match report:
            case parts.Heartbeat():
                link.send(Empty())
                committer.on_heartbeat(node, report)
            case parts.Log(body):
                job.log(body)
            case parts.Usage():
                self._pass_on(report)
                job.add_usage(node, report)
            case parts.Committed():
                committer.on_committed(node, report)
            case parts.LastSave():
                committer.on_last_save(node, report)
            case parts.HasOutput():
                job.change(lambda record: dataclasses.replace(record, has_saved=True))
            case parts.SendingResults():
                receive_files(link, job.folder.path)
            case parts.Failed(failure):
                if failure.kind in (FailureKind.PREEMPTED, FailureKind.ENDED):
                    self.member.report(failure.message)
                self._pass_on(dataclasses.replace(report, failure=dataclasses.replace(failure, node=node)))
            case _:
                self._pass_on(report)
