"""Decides when the files of an attempt's nodes together make a state, and commits it.

Nobody can see from outside where a checkpoint ends. So a state is committed when no node has changed a file for some
seconds, when all ranks ask for it, and when they have ended cleanly.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gpupool.node.head.active_job import ActiveJob
from gpupool.node.head.states import States
from gpupool.node.job_threads import in_job_thread
from gpupool.node.storage.store import StoreError
from gpupool.protocol import parts
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.request import JobKind
from gpupool.util.units import show_duration

log = logging.getLogger(__name__)

# A job that never pauses would otherwise have no state at all.
LONGEST_WAIT_SECONDS = 600
# After a round that failed, so that a store which is down is not asked with every heartbeat.
PAUSE_SECONDS = 5


@dataclass
class _Round:
    """One try to commit a state."""

    order: parts.Commit
    answers: dict[str, parts.Committed] = field(default_factory=dict)


def is_clean_end(
    last_saves: list[parts.LastSave | None], have_written: list[bool], failure: Failure | None, shared: bool
) -> bool:
    """Whether the files that an attempt has left are a state. A node that left no last save has None."""
    saves = [save for save in last_saves if save]
    if len(saves) < len(last_saves):
        # The others' own files count only if they answered SIGTERM with a checkpoint, and the lost nodes write none.
        lost_any = any(has_written for save, has_written in zip(last_saves, have_written, strict=True) if not save)
        answered = any(save.wrote_after_stop for save in saves) and all(save.ended_by_itself for save in saves)
        return answered and not (lost_any or shared)
    if all(save.was_quiet for save in saves):
        return True
    # A rank that is killed may not have begun its share of a checkpoint.
    if failure and (failure.was_killed or failure.kind is FailureKind.NODE):
        return all(save.wrote_after_stop and save.ended_by_itself for save in saves if not save.was_quiet)
    return all(save.ended_by_itself or (save.was_quiet and not shared) for save in saves)


class Committer:
    """Hears from each node's own thread. `order` sends a node an order, and does not wait."""

    def __init__(
        self, job: ActiveJob, nodes: list[str], states: States, order: Callable[[str, parts.Order], None]
    ) -> None:
        self._job = job
        self._nodes = nodes
        self._states = states
        self._order = order
        self._heard = dict.fromkeys(nodes, parts.Heartbeat())
        self._last_saves: dict[str, parts.LastSave] = {}
        self._over: set[str] = set()
        self._round: _Round | None = None
        self._rounds = 0
        # By node, since those of a Ray job do not all call equally often.
        self._calls_served = dict.fromkeys(nodes, 0)
        self._news_since: float | None = None
        self._not_before = 0.0
        self._lock = threading.Lock()
        self._storing = threading.Lock()

    def on_heartbeat(self, node: str, heartbeat: parts.Heartbeat) -> None:
        """Start a round if it is time for one."""
        with self._lock:
            is_same = self._heard[node] == heartbeat
            self._heard[node] = heartbeat
            # With many nodes, it is enough that one of them prompts a look while nothing changes.
            if not self._round and not (is_same and node != self._nodes[0]):
                self._start_if_due()

    def _start_if_due(self) -> None:
        heard, now = self._heard.values(), time.monotonic()
        callers = [each.calls > self._calls_served[node] for node, each in self._heard.items()]
        all_wait = all(has_called or each.is_done for has_called, each in zip(callers, heard, strict=True))
        if any(callers) and (all_wait or self._over or self._job.request.kind is JobKind.RAY):
            self._calls_served = {node: each.calls for node, each in self._heard.items()}
            self._start(even_if_busy=True, is_called_for=True)
        elif any(each.has_news for each in heard) and not self._over and now >= self._not_before:
            self._news_since = self._news_since or now
            if all(each.is_quiet for each in heard):
                self._start(even_if_busy=False, is_called_for=False)
            elif now - self._news_since >= LONGEST_WAIT_SECONDS:
                if self._job.request.retries:
                    self._job.remark_once(
                        f"The job's files have not stood still for {show_duration(LONGEST_WAIT_SECONDS)}, so they are "
                        "committed as they are. Call gp.runtime.commit() after each checkpoint to choose the moment."
                    )
                self._start(even_if_busy=True, is_called_for=False)

    def _start(self, even_if_busy: bool, is_called_for: bool) -> None:
        self._rounds += 1
        self._round = _Round(parts.Commit(self._rounds, even_if_busy, is_called_for))
        for node in self._nodes:
            if node in self._over:
                self._answer(node, parts.Committed(self._rounds, None, "has ended"))
            else:
                self._order(node, self._round.order)

    def on_committed(self, node: str, answer: parts.Committed) -> None:
        """Take a node's share of the round's state."""
        with self._lock:
            self._answer(node, answer)

    def _answer(self, node: str, answer: parts.Committed) -> None:
        current = self._round
        if current and answer.number == current.order.number and node not in current.answers:
            current.answers[node] = answer
            if len(current.answers) == len(self._nodes):
                in_job_thread(self._conclude, current)

    def _conclude(self, over: _Round) -> None:
        answers = [over.answers[node] for node in self._nodes]
        problems = [f"node {node} {each.problem}" for node, each in over.answers.items() if not each.state]
        problem = problems[0] if problems else self._store([each.state for each in answers if each.state])
        keep = [key for state in self._states.kept for key in state.manifests]
        for node, answer in zip(self._nodes, answers, strict=True):
            part = (answer.state and answer.state.manifest or "").rpartition("/")[0]
            own = [key for key in keep if key.startswith(f"{part}/")]
            self._order(node, parts.CommitOver(over.order.number, problem, own, over.order.is_called_for))
        with self._lock:
            self._round = None
            self._not_before = time.monotonic() + PAUSE_SECONDS
            self._news_since = self._news_since if problem else None
            self._start_if_due()

    def _store(self, shares: list[parts.PartState]) -> str | None:
        """Add a state, if a retry may need it. Returns what went wrong."""
        try:
            with self._storing:
                if self._job.request.retries:
                    self._states.add(shares)
        except (StoreError, OSError) as error:
            log.warning("A state of job %s could not be committed: %s", self._job.id, error)
            self._job.remark_once(f"The job's files could not be committed: {error}")
            return str(error).rstrip(".")
        return None

    @property
    def holds_ranks(self) -> bool:
        """Whether the ranks are waiting in `gp.runtime.commit()` for a state to be stored."""
        current = self._round
        return bool(current and current.order.is_called_for)

    def on_last_save(self, node: str, save: parts.LastSave) -> None:
        """Note what a node has left."""
        self._last_saves[node] = save

    def on_part_over(self, node: str) -> None:
        """Wait no more for a node."""
        with self._lock:
            self._over.add(node)
            self._answer(node, parts.Committed(self._rounds, None, "has ended"))

    @property
    def written_bytes(self) -> int:
        """How much the nodes that have ended wrote in this attempt, logs aside."""
        return sum(save.state.written_bytes for save in self._last_saves.values())

    def finish(self, failure: Failure | None) -> None:
        """Commit what the attempt has left, if it ended cleanly."""
        saves = [self._last_saves.get(node) for node in self._nodes]
        have_written = [self._heard[node].has_written for node in self._nodes]
        if is_clean_end(saves, have_written, failure, bool(self._job.request.shared) and len(saves) > 1):
            self._store([save.state for save in saves if save])
