"""What a caller does while it waits for one job."""

from __future__ import annotations

import io

from gpupool.errors import NodeError
from gpupool.protocol.records import JobRecord, JobState
from gpupool.runner.jobs.debugging import Debugging
from gpupool.runner.jobs.printing import Printer
from gpupool.runner.jobs.summary import failure_text, summary
from gpupool.runner.jobs.tracker import JobTracker
from gpupool.util.polling import holds_within
from gpupool.util.terminal import say
from gpupool.util.units import NEVER

LOOK_SECONDS = 0.1


def show_until_over(tracker: JobTracker) -> str:
    """Show a job's log until it is over, and lend its debugger this terminal. Returns the last of what it printed."""
    printer = Printer()
    _mention_wait(tracker)
    Debugging(tracker, printer).follow()
    say(summary(tracker.record))
    return printer.tail.decode(errors="replace")


def wait_for_ranks(tracker: JobTracker, printer: Printer | None) -> JobRecord:
    """Wait until a job's ranks have started, and return its record. Raises NodeError if it is over instead."""

    def is_settled() -> bool:
        state = tracker.follow(printer, wait=False)
        tracker.bring_nodes_back()
        attempts = tracker.record.attempts
        return not state.is_active or (state is JobState.RUNNING and bool(attempts and attempts[-1].ranks_started))

    _mention_wait(tracker)
    holds_within(NEVER, is_settled, LOOK_SECONDS)
    record = tracker.record
    if record.error:
        raise NodeError(failure_text(record, record.error))
    if not record.state.is_active:
        raise NodeError(f"Job {record.id} is over. `gpupool rerun` starts it again.")
    return record


def _mention_wait(tracker: JobTracker) -> None:
    """Say that a job is queued, if it is, and what it waits for unless its log is about to."""
    if tracker.record.state is JobState.QUEUED:
        logged = io.BytesIO()
        tracker.refresh(Printer(logged))
        waiting = tracker.record.waiting or ""
        say(f"Job {tracker.record.id} is queued. {'' if waiting.encode() in logged.getvalue() else waiting}".strip())
