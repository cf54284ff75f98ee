"""Runs the engine again after an error that passes by itself: throttling, a 5xx, or something not visible yet."""

from __future__ import annotations

import time

from gpupool.clouds.errors import LaunchFailure
from gpupool.clouds.provider import account_for
from gpupool.errors import ProvisionError
from gpupool.placement import Placement
from gpupool.stack.engine.outcome import Outcome
from gpupool.util.terminal import say

# In seconds. Together they outlast the minute or two that a new GCP service account takes to become usable.
PAUSES = (1, 5, 15, 30, 60, 60, 60)
# The engine's default grows with the number of cores, and on most laptops outruns what EC2 allows.
GENTLE_PARALLELISM = 8


class Reruns:
    """Decides whether a failed run of the engine is worth repeating, and waits before it is."""

    def __init__(self, placement: Placement) -> None:
        self._pools = [pool for pool in placement.pools if pool.machines]
        self._pauses = iter(PAUSES)
        self._most_resources = 0
        self.parallel: int | None = None
        """How many resources the engine's next run may work on at once. None leaves it to the engine."""

    def transient(self, error: str) -> LaunchFailure | None:
        """Return the failure behind an error, if any of the stack's clouds knows it to pass by itself."""
        for pool in self._pools:
            account = account_for(pool.spec.cloud, pool.spec.project)
            group = pool.groups[0]
            failure = account.classify(error, group.offers[0], len(group.nodes))
            if failure.kind == "transient":
                return failure
        return None

    def outcome_of(self, error: ProvisionError) -> Outcome:
        """Turn a transient error of gpupool's own look-ups into a failed run. Any other is raised."""
        if not self.transient(str(error)):
            raise error
        return Outcome(said=[str(error)])

    def note_progress(self, resources: int) -> None:
        """Start the pauses afresh when the stack has more resources than ever before."""
        if resources > self._most_resources:
            self._most_resources = resources
            self._pauses = iter(PAUSES)

    def pause_after(self, outcome: Outcome) -> bool:
        """Wait and return True, if all of a run's errors are transient and the pauses are not used up."""
        failures = [self.transient(error) for error in outcome.errors.values() or [outcome.text]]
        reasons = [failure.reason for failure in failures if failure]
        if len(reasons) < len(failures):
            return False
        seconds = next(self._pauses, None)
        if seconds is None:
            return False
        say(f"Trying again in {seconds} s: {reasons[0]}")
        time.sleep(seconds)
        self.parallel = GENTLE_PARALLELISM
        return True
