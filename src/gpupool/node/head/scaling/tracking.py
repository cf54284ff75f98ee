"""What a head has learnt of one allocation, and what follows from that."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from gpupool.node.head.fleet import Allocation, AllocationChanged
from gpupool.node.head.scaling.allocator import Report
from gpupool.node.head.scaling.records import AllocationRecord
from gpupool.protocol.nodes import MemberInfo
from gpupool.protocol.scaling import AllocationStatus, Phase, saving_seconds
from gpupool.util.units import show_duration

# A node that is out of reach for less keeps its allocation, which may have been waited for long.
SILENT_SECONDS = 20
ENDED = "has ended"


@dataclass
class Tracked:
    """An allocation from its request until it is gone. Times are by the monotonic clock."""

    number: int
    record: AllocationRecord
    request: int
    """The number of the first allocation of its request."""
    is_inherited: bool = False
    """An earlier agent asked for it, so it may have run for long, or have ended for lack of a head."""
    phase: Phase = Phase.PENDING
    is_released: bool = False
    """The queue knows it no more."""
    has_end_mark: bool = False
    report: Report | None = None
    reported_at: float = 0
    running_since: float | None = None
    troubled_since: float | None = None
    members: dict[str, MemberInfo] = field(default_factory=dict)
    told: AllocationChanged | None = None
    """What the queue last heard of it."""

    @property
    def title(self) -> str:
        """Its name in a sentence."""
        return self.report.title if self.report else "A new allocation"

    @property
    def has_joined(self) -> bool:
        """Whether all its nodes' agents listen."""
        return len(self.members) == len(self.record.nodes)

    @property
    def may_be_taken_back(self) -> bool:
        """Whether it is spot capacity, whose end is no fault of its own."""
        return bool(self.report and self.report.machine and self.report.machine.capacity == "spot")

    def note(self, report: Report, now: float) -> None:
        """Take in its allocator's latest report."""
        self.report = report
        self.reported_at = now
        if report.phase is Phase.LIVE and self.running_since is None:
            self.running_since = now

    def fault(self, unavailable: str | None, now: float, start_seconds: float) -> str | None:
        """Why it is to be given up, if it is. `unavailable` is what keeps one of its nodes from taking work."""
        if not unavailable:
            self.troubled_since = None
        elif self.troubled_since is None:
            self.troubled_since = now
        if self.has_end_mark or (self.report and self.report.phase is Phase.LEAVING):
            return ENDED
        if self.report and self.report.fault:
            return self.report.fault
        if self.troubled_since is not None and now - self.troubled_since > SILENT_SECONDS:
            return f"cannot be used: {unavailable}"
        if not self.has_joined and self.running_since is not None and now - self.running_since > start_seconds:
            return f"did not start its agents in {show_duration(start_seconds)}"
        return None

    def news(self, now: float) -> AllocationChanged:
        """What the queue should know of it now."""
        report, reason = self.report, Allocation.reason
        if report and report.reason:
            reason = f"Waiting for {report.title}: {report.reason}."
        if not (report and report.time_limit and report.seconds_left is not None):
            return AllocationChanged(self.number, self.phase, reason)
        saving = saving_seconds(report.time_limit)
        if self.phase is Phase.PENDING:
            return AllocationChanged(self.number, self.phase, reason, longest_job=report.time_limit - saving)
        ends_at = self.reported_at + report.seconds_left - saving
        # Only as it becomes live does it show how much of the limit a start takes.
        is_new = not self.is_inherited and (self.told is None or self.told.phase is Phase.PENDING)
        return AllocationChanged(self.number, self.phase, reason, ends_at, ends_at - now if is_new else math.inf)

    def status(self, pool: str, now: float) -> AllocationStatus:
        """What clients are told of it."""
        report = self.report or Report(title=self.title, phase=Phase.PENDING)
        is_pending = self.phase is Phase.PENDING
        left = None if is_pending or report.seconds_left is None else self.reported_at + report.seconds_left - now
        return AllocationStatus(
            title=report.title,
            pool=pool,
            phase=self.phase,
            hosts={name: self.members[name].host if name in self.members else None for name in self.record.nodes},
            reason=(report.reason or "its nodes are starting") if is_pending else None,
            starts_at=report.starts_at,
            seconds_left=left and max(left, 0),
            machine=report.machine,
        )
