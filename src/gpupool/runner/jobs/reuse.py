"""A map with `reuse=True`: one job for each slot, whose process runs many items."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

from gpupool.errors import NodeError, SpecError
from gpupool.node.job import item_values
from gpupool.node.job.item_server import serve_items
from gpupool.node.job.script import Call, main_globals
from gpupool.protocol.failures import JOB_FAULTS, FailureKind
from gpupool.protocol.request import JobKind
from gpupool.runner.jobs.map_progress import progress_bar
from gpupool.runner.jobs.map_windows import MOST_JOBS
from gpupool.runner.jobs.mapping import Zone, conclude, in_turns
from gpupool.runner.jobs.request import Work, retries_for
from gpupool.runner.jobs.reuse_feeding import Feeder
from gpupool.runner.jobs.reuse_items import Items
from gpupool.runner.options import Options
from gpupool.runner.packing.call import pack
from gpupool.util.interrupts import resending_dropped_interrupts
from gpupool.util.terminal import say

PATIENCE_SECONDS = 60
"""A job that has not heard from the map for so long ends, so that it does not bill for a caller that has died."""


class _ReusingMap:
    """The state of one map. Each lane is a thread that keeps a job on one slot, for as long as items wait."""

    def __init__(self, calls: list[Call], pickled_call: bytes, options: Options, retries: int) -> None:
        self.items = Items(len(calls), retries)
        self.given_up: list[Exception] = []
        """What has ended lanes while there may have been work for them."""
        self.has_served = False
        self._calls = calls
        self._server_call: Call = (serve_items, (pickled_call, options.timeout, PATIENCE_SECONDS), {})
        self._retries = retries
        self._retry_on_error = options.retry_on_error
        self._lanes: list[threading.Thread] = []
        self._feeders: set[Feeder] = set()
        self._is_cancelled = False
        self._call_of = functools.cache(_call_of_definition)

    def start(self, zones: list[Zone]) -> None:
        """Start a lane in each of these."""
        self._lanes = [threading.Thread(target=self._run_lane, args=[zone], daemon=True) for zone in zones]
        for lane in self._lanes:
            lane.start()

    def wait(self, show: Callable[[int], None]) -> None:
        """Wait until the items have ended and the jobs are over, and tell `show` how many items have."""
        items, is_over = self.items, False
        while not is_over:
            with items.changed:
                if not items.is_over:
                    items.changed.wait(1)
                if items.is_drained:
                    self._dismiss_unused()
                is_over = items.is_over
            show(items.done)
        self._join()

    def cancel(self) -> None:
        """End the map's jobs, the newest first, so that none starts in the place of another."""
        with self.items.changed:
            self._is_cancelled = True
            self.items.cancel()
            feeders = sorted(self._feeders, key=lambda feeder: -feeder.job.record.submitted)
        for feeder in feeders:
            feeder.cancel()
        self._join()

    def _join(self) -> None:
        for lane in self._lanes:
            # An interrupt may have come before all were started.
            if lane.is_alive():
                lane.join()

    def _dismiss_unused(self) -> None:
        for feeder in self._feeders:
            feeder.dismiss_if_unused()

    def _run_lane(self, zone: Zone) -> None:
        false_starts = 0
        try:
            while self.items.wait_for_work():
                try:
                    self._run_job(zone)
                except NodeError:
                    # Its node was lost before it took an item.
                    false_starts += 1
                    if false_starts > self._retries:
                        raise
        except Exception as error:
            with self.items.changed:
                self.given_up.append(error)
                if len(self.given_up) == len(self._lanes):
                    self.items.fail_waiting(self.given_up[0])

    def _run_job(self, zone: Zone) -> None:
        """Run one item server to its end. It raises if another one would do no better."""
        function, _, keywords = self._calls[0]
        job = zone.submit((function, (), keywords), pack(self._server_call).file)
        feeder = Feeder(job, self.items, self._dump_item, self._retry_on_error)
        with self.items.changed:
            self._feeders.add(feeder)
            if self.items.is_drained:
                feeder.dismiss_if_unused()
        try:
            feeder.run()
        except Exception as error:
            if not (feeder.is_dismissed or self._is_cancelled):
                self._after_failure(feeder, error)
        finally:
            with self.items.changed:
                self._feeders.discard(feeder)
                self.has_served |= feeder.has_served

    def _after_failure(self, feeder: Feeder, error: Exception) -> None:
        """Settle the items that a failed job held. Any of them may have run, so only a retry runs one again."""
        record = feeder.job.record
        if record.state.is_active:
            feeder.cancel()
        kind = record.error.kind if record.error else None
        was_lost = isinstance(error, NodeError) or kind is FailureKind.HUNG
        held = sorted(self.items.held_by(feeder), reverse=True)
        for position in held:
            self.items.fail(feeder, position, error, was_lost or (self._retry_on_error and kind in JOB_FAULTS))
        if not (feeder.has_served and (was_lost or (held and kind in JOB_FAULTS))):
            raise error
        # Items whose results have come may have written files too.
        say(f"The map goes on without job {record.id}, whose output may lack files: {str(error).splitlines()[0]}")

    def _dump_item(self, position: int) -> bytes:
        try:
            return item_values.dump_item(self._calls[position][1], self._call_of)
        except SpecError:
            raise
        except Exception as error:
            raise SpecError(f"The item cannot be pickled ({error}). Create it inside the function.") from None


def _call_of_definition(name: str) -> bytes:
    with pack((main_globals()[name], (), {})).file as file:  # type: ignore[arg-type]  # a class or a function
        file.seek(0)
        return file.read()


def run_reusing(
    zones_for: Callable[[Work, Options], list[Zone]],
    calls: list[Call],
    name: str,
    options: Options,
    return_exceptions: bool,
) -> list[object]:
    """Run calls that share their function and keywords, with a progress bar. Returns their results."""
    function, _, keywords = calls[0]
    pickled = pack((function, (), keywords))
    with pickled.file as file:
        file.seek(0)
        pickled_call = file.read()
    # These three are the items', not the jobs'.
    job_options = options.but(timeout=None, retries=0, retry_on_error=False)
    zones = zones_for(Work(JobKind.FUNCTION, name, code=pickled.code), job_options)
    run = _ReusingMap(calls, pickled_call, options, retries_for(JobKind.FUNCTION, options, zones[0].pool))
    try:
        with resending_dropped_interrupts():
            run.start(in_turns({zone: zone.places for zone in zones})[: min(len(calls), MOST_JOBS)])
            with progress_bar(name, len(calls)) as show:
                run.wait(show)
    except KeyboardInterrupt:
        say("Cancelling the map's jobs ...")
        run.cancel()
        raise
    if not run.has_served:
        raise run.given_up[0]
    if run.given_up:
        say(
            f"{len(run.given_up)} of the map's jobs failed, and no other took their place. The first: {run.given_up[0]}"
        )
    return conclude(run.items.results, run.items.failures, return_exceptions)
