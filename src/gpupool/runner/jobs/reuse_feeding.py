"""The caller's end of one item server. `protocol/items.py` has what they say to each other."""

from __future__ import annotations

import pickle
import threading
import time
from collections.abc import Callable, Iterable

from gpupool.errors import GpuPoolError, JobError, NodeError, SpecError
from gpupool.protocol.failures import JOB_FAULTS, Failure
from gpupool.protocol.items import MOST_HELD_BYTES, Batch, Outcome, Outcomes, receive_pickle, send_pickles
from gpupool.protocol.terminals import ITEMS_SOCKET
from gpupool.protocol.wire import BEAT_SECONDS, SILENCE_SECONDS, Link
from gpupool.runner.jobs import map_windows
from gpupool.runner.jobs.job import Job
from gpupool.runner.jobs.printing import beside_other_jobs
from gpupool.runner.jobs.reuse_items import Items
from gpupool.runner.jobs.terminals import open_terminal
from gpupool.runner.packing.hints import missing_file_hint
from gpupool.util.log import ignoring
from gpupool.util.terminal import printable
from gpupool.util.threads import in_background

RECONNECT_PAUSE = 0.1


class Feeder:
    """Sends one job its items, takes in their outcomes, and shows its log."""

    def __init__(self, job: Job[object], items: Items, dump_item: Callable[[int], bytes], retry_on_error: bool) -> None:
        self.job = job
        self.has_served = False
        """The job has got as far as taking items."""
        self.is_dismissed = False
        self._items = items
        self._dump_item = dump_item
        self._retry_on_error = retry_on_error
        self._is_over = threading.Event()
        self._lost: Exception | None = None
        self._sizes: dict[int, int] = {}
        """Of the pickles of the items that the job holds."""
        self._window = 1
        self._item_seconds = 0.0
        self._number = 0
        self._unanswered: tuple[Batch, list[bytes]] | None = None

    def run(self) -> None:
        """Feed the job until it is over, through dropped connections. Raises what `Job.result` does."""
        in_background(self._follow)
        while not (self._is_over.is_set() or self.is_dismissed):
            with ignoring(f"reaching the item server of job {self.job.id}", NodeError):
                with open_terminal(self.job.tracker, None, ITEMS_SOCKET) as link:
                    self._converse(link)
                break
            self._is_over.wait(RECONNECT_PAUSE)
        self._is_over.wait()
        if self._lost:
            raise self._lost
        self._take_remainder(self.job.collect())

    def dismiss_if_unused(self) -> None:
        """Cancel the job, unless it has begun to take items. This does not wait."""
        with self._items.changed:
            if self.has_served or self.is_dismissed:
                return
            self.is_dismissed = True
        in_background(self.cancel)

    def cancel(self) -> None:
        """Begin to end the job. One that cannot be told ends by itself, when it has had no caller for a while."""
        with ignoring(f"cancelling job {self.job.id}", GpuPoolError):
            self.job.tracker.copy().cancel()

    def _follow(self) -> None:
        beside_other_jobs.set(True)
        try:
            self.job.follow()
        except Exception as error:
            self._lost = error
        finally:
            self._is_over.set()

    def _converse(self, link: Link) -> None:
        with self._items.changed:
            if self.is_dismissed:
                return
            self.has_served = True
        link.stream.settimeout(SILENCE_SECONDS)
        while True:
            batch, pickles = self._unanswered = self._unanswered or self._next_batch()
            began = time.monotonic()
            link.send(batch)
            send_pickles(link, pickles)
            answer = link.receive(Outcomes)
            results = [receive_pickle(link, size) for size in answer.sizes]
            self._unanswered = None
            if batch.is_last:
                return
            self._adapt(answer, delay=time.monotonic() - began - answer.answer_seconds)
            failures = {each.position: each.failure for each in answer.failures}
            self._take_in(map(Outcome, answer.positions, results, map(failures.get, answer.positions)))
            for position in answer.handed_back:
                del self._sizes[position]
            self._items.hand_back(self, answer.handed_back)

    def _next_batch(self) -> tuple[Batch, list[bytes]]:
        """As many items as the job should hold. It is the last if the job holds none, and none is likely to come."""
        if not self._sizes:
            self._items.wait_for_work(BEAT_SECONDS, until_drained=True)
        pickles: dict[int, bytes] = {}
        held_bytes = sum(self._sizes.values())
        while len(self._sizes) < self._window and (held_bytes < MOST_HELD_BYTES or len(self._sizes) < 2):
            position = self._items.take(self)
            if position is None:
                break
            try:
                pickles[position] = self._dump_item(position)
            except SpecError as error:
                self._items.fail(self, position, error)
                continue
            self._sizes[position] = len(pickles[position])
            held_bytes += self._sizes[position]
        self._number += 1
        sizes = [len(each) for each in pickles.values()]
        hold = map_windows.hold_seconds(self._window, self._item_seconds)
        is_last = not self._sizes and self._items.is_drained
        return Batch(self._number, list(pickles), sizes, hold, is_last), list(pickles.values())

    def _adapt(self, answer: Outcomes, delay: float) -> None:
        if answer.handed_back:
            self._window = 1
        elif answer.positions:
            self._item_seconds = answer.item_seconds / len(answer.positions)
            self._window = map_windows.items_held(self._window, self._item_seconds, delay)

    def _take_in(self, outcomes: Iterable[Outcome]) -> None:
        results = {}
        for position, pickled, failure in outcomes:
            del self._sizes[position]
            if failure:
                may_retry = self._retry_on_error and failure.kind in JOB_FAULTS
                self._items.fail(self, position, self._error_of(failure, pickled), may_retry)
                continue
            try:
                results[position] = pickle.loads(pickled)
            except Exception as cause:
                error = GpuPoolError(f"Its result cannot be loaded here: {cause!r}. Install what it needs.")
                error.__cause__ = cause
                self._items.fail(self, position, error)
        self._items.succeed(self, results)

    def _take_remainder(self, remainder: object) -> None:
        """Take the outcomes that a job has left as its result, because it had not heard from us for too long."""
        assert isinstance(remainder, list), "An item server returns outcomes."
        self._take_in([outcome for outcome in remainder if outcome.position in self._sizes])
        self._items.hand_back(self, sorted(self._sizes))

    def _error_of(self, failure: Failure, pickled: bytes | bytearray) -> JobError:
        record = self.job.record
        lines = [f"Job {record.id} ({record.name}): the item's process on {failure.subject} {failure.message}."]
        cause = None
        if failure.traceback:
            with ignoring("loading the exception of an item", Exception):
                cause = pickle.loads(pickled)
            lines += [f"\n{failure.traceback.rstrip()}", missing_file_hint(failure.traceback) or ""]
            if cause is None:
                lines.append("The exception itself could not be rebuilt here.")
        error = JobError(printable("\n".join(filter(None, lines)), keep="\n\t"), 0, failure.node, failure.exit_code)
        error.__cause__ = cause if isinstance(cause, BaseException) else None
        return error
