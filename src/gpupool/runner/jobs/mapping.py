"""One job for each of many inputs."""

from __future__ import annotations

import collections
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from gpupool.errors import JobError
from gpupool.node.job.script import Call
from gpupool.protocol.records import JobRecord
from gpupool.runner.jobs.job import Job
from gpupool.runner.jobs.map_progress import progress_bar
from gpupool.runner.jobs.map_windows import MOST_JOBS, jobs_in_flight
from gpupool.runner.jobs.printing import beside_other_jobs
from gpupool.runner.jobs.submission import Caller, Submission
from gpupool.runner.packing.call import pack
from gpupool.util.interrupts import resending_dropped_interrupts
from gpupool.util.terminal import say


class MapError(JobError):
    """Some calls of a map failed. `results` has each call's result, or its exception, in order."""

    def __init__(self, message: str, results: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class Zone:
    """One group of nodes, to which a map sends jobs."""

    def __init__(self, submission: Submission, job_of: Callable[[JobRecord], Job[object]]) -> None:
        self._submission = submission
        self._job_of = job_of
        self.pool = submission.group.pool
        shape = submission.prepared.request.shape
        slots = sum(counts.of(shape.slot) for counts in submission.group.available_slots().values())
        self.places = max(slots // shape.count, 1)
        """How many of the map's jobs it runs at once."""

    def submit(self, call: Call, pickled: IO[bytes]) -> Job[object]:
        """Submit a job that runs `pickled`. Its record shows the arguments of `call`."""
        return self._job_of(self._submission.send(call, pickled, Caller.WAITS))


def in_turns(counts: Mapping[Zone, int]) -> list[Zone]:
    """Each zone so many times, in turns, so that a short map uses them all."""
    turns = itertools.zip_longest(*([zone] * count for zone, count in counts.items()))
    return [zone for turn in turns for zone in turn if zone]


def conclude(results: list[object], failures: Mapping[int, Exception], return_exceptions: bool) -> list[object]:
    """Return a map's results, or raise MapError. `failures` are those among them that are errors, by position."""
    if failures and not return_exceptions:
        first = min(failures)
        summary = f"{len(failures)} of {len(results)} calls failed, and this error's .results has the others."
        raise MapError(f"{summary} Input {first}: {failures[first]}", results) from failures[first]
    return results


class _Pace:
    """What a zone's jobs have shown of how many should be in flight."""

    def __init__(self, places: int) -> None:
        self.lanes = 0
        self._places = places
        self._job_seconds: collections.deque[float] = collections.deque(maxlen=2 * places)
        self._delay = math.inf

    def note(self, record: JobRecord, seconds: float) -> None:
        """Take in a job that took `seconds` from here."""
        if record.ended and record.seconds:
            self._job_seconds.append(record.seconds)
            # The least, since the rest is waiting for busy machines, which more jobs would only make worse.
            self._delay = min(self._delay, max(seconds - (record.ended - record.submitted), 0))

    @property
    def wanted(self) -> int:
        """How many lanes the zone should have now."""
        if not self._job_seconds:
            return jobs_in_flight(self._places)
        return jobs_in_flight(self._places, sum(self._job_seconds) / len(self._job_seconds), self._delay)


class _MapRun:
    """The state of one map. Each lane is a thread that submits a job, waits for it, and takes the next input."""

    def __init__(self, zones: Sequence[Zone], calls: list[Call]) -> None:
        self.results: list[object] = [None] * len(calls)
        self.failures: dict[int, Exception] = {}
        self.finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._waiting = collections.deque(enumerate(calls))
        self._paces = {zone: _Pace(zone.places) for zone in zones}
        self._lanes: set[threading.Thread] = set()
        self._running: set[Job[object]] = set()
        self._is_cancelled = False
        self._lock = threading.Lock()

    def add_lanes(self) -> None:
        """Start the lanes that the zones are short of, each with an input."""
        with self._lock:
            short = {zone: pace.wanted - pace.lanes for zone, pace in self._paces.items()}
            for zone in in_turns(short)[: min(len(self._waiting), MOST_JOBS - len(self._lanes))]:
                lane = threading.Thread(target=self._run_lane, args=[zone, self._waiting.popleft()], daemon=True)
                self._paces[zone].lanes += 1
                self._lanes.add(lane)
                lane.start()

    def _run_lane(self, zone: Zone, next_input: tuple[int, Call] | None) -> None:
        beside_other_jobs.set(True)
        while next_input:
            index, call = next_input
            try:
                self.results[index] = self._run_job(zone, call)
            except Exception as error:
                self.results[index] = self.failures[index] = error
            next_input = self._next_input(self._paces[zone])
            self.finished.put(index)

    def _next_input(self, pace: _Pace) -> tuple[int, Call] | None:
        """None ends the lane, as when the jobs have become longer."""
        with self._lock:
            if self._waiting and pace.lanes <= pace.wanted:
                return self._waiting.popleft()
            pace.lanes -= 1
            self._lanes.discard(threading.current_thread())
            return None

    def _run_job(self, zone: Zone, call: Call) -> object:
        began = time.monotonic()
        job = zone.submit(call, pack(call).file)
        self._running.add(job)
        try:
            if self._is_cancelled:
                job.cancel()
            else:
                job.follow()
            return job.collect()
        finally:
            self._running.discard(job)
            with self._lock:
                self._paces[zone].note(job.record, time.monotonic() - began)

    def cancel(self) -> None:
        """End the map's jobs, the newest first, so that none starts in the place of another."""
        with self._lock:
            self._waiting.clear()
            self._is_cancelled = True
            lanes = list(self._lanes)
        for job in sorted(self._running.copy(), key=lambda job: -job.record.submitted):
            job.cancel()
        for lane in lanes:
            # The interrupt may have come before it was started.
            if lane.is_alive():
                lane.join()


def run_all(zones: Sequence[Zone], calls: list[Call], name: str, return_exceptions: bool) -> list[object]:
    """Run a job for each call, with a progress bar. Returns their results."""
    run = _MapRun(zones, calls)
    try:
        with resending_dropped_interrupts():
            run.add_lanes()
            with progress_bar(name, len(calls)) as show:
                for done in range(1, len(calls) + 1):
                    run.finished.get()
                    run.add_lanes()
                    show(done)
    except KeyboardInterrupt:
        say("Cancelling the map's jobs ...")
        run.cancel()
        raise
    return conclude(run.results, run.failures, return_exceptions)
