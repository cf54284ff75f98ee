"""Keeps track of where a job can be read, through dropped connections and lost heads."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from gpupool.errors import CouldNotLook
from gpupool.node.folders import ACTIVE, Record
from gpupool.runner.directory import Directory, Sighting
from gpupool.runner.faults import Ended, UnknownJob, Unreachable
from gpupool.runner.group import Group
from gpupool.runner.printing import Printer
from gpupool.runner.sources import Nowhere, OnNode, Source
from gpupool.terminal import say

T = TypeVar("T")
RECONNECT_SECONDS = 1800
ADOPTION_SECONDS = 300
IMPATIENT_SECONDS = 10
# A connection that held for this long before it dropped counts as a new loss.
STEADY_SECONDS = 60
HEADLESS = ("lost", "unknown")


class Whereabouts:
    """A job's latest record, and the place that it came from."""

    def __init__(self, directory: Directory, sighting: Sighting) -> None:
        self._directory, self.source = directory, sighting.source
        self.record: Record = sighting.record
        self._why_unknown = ""

    @property
    def _group(self) -> Group | None:
        return self._directory.group_of(self.record["head"])

    def follow(self, printer: Printer | None, wait: bool) -> str:
        """The job's state, after its log has gone to `printer`. Raises CouldNotLook if that is not known."""
        self.refresh(printer, wait)
        if self.record["state"] == "unknown":
            raise CouldNotLook(f"Job {self.record['id']} may still be running. {self._why_unknown}".strip())
        return self.record["state"]

    def refresh(self, printer: Printer | None = None, wait: bool = False) -> None:
        """Bring the record up to date, as far as that can be done."""

        def seen(record: Record) -> None:
            self.record = record
            if printer:
                printer.marked = record["ranks"] > 1
            if wait and record["state"] == "queued" and (group := self._group):
                group.muster(pause=5)

        self.use(lambda source: source.follow(self.record, printer, wait, seen), patient=wait)
        if printer:
            printer.finish(more_may_come=self.record["state"] in ACTIVE)

    def use(self, work: Callable[[Source], T], patient: bool = False) -> T:
        """Reconnects for as long as the head may still be there. `patient` is for those who wait anyway."""
        # The job's head may be back, or another may have taken it over.
        is_headless = self.record["state"] in HEADLESS and not isinstance(self.source, OnNode)
        if is_headless or isinstance(self.source, Nowhere):
            self._relocate(time.monotonic(), patient)
        since = None
        while True:
            before = time.monotonic()
            try:
                if isinstance(self.source, OnNode) and (group := self._group) and group.gone(self.source.door):
                    raise Unreachable(f"Node {self.record['head']} has ended.")
                return work(self.source)
            except (Unreachable, UnknownJob, Ended) as error:
                if since is None or time.monotonic() - before > STEADY_SECONDS:
                    since = time.monotonic()
                    say(f"Lost touch with job {self.record['id']}: {error}")
                elif time.monotonic() - since > (RECONNECT_SECONDS if patient else IMPATIENT_SECONDS):
                    raise
                else:
                    time.sleep(0.5)
                self._relocate(since, patient)

    def _relocate(self, since: float, patient: bool) -> None:
        job, group = self.record["id"], self._group
        while True:
            search = self._directory.search(job)
            sighting = search.found.get(job) or Sighting(self._directory.without_head(self.record, search), Nowhere())
            if search.unreadable and job not in search.found and not sighting.record["ended"]:
                sighting.record = {**sighting.record, "state": "unknown", "error": None}
            self._why_unknown = " ".join(search.problems)
            if not patient or sighting.record["state"] not in HEADLESS or sighting.record["ended"]:
                break
            # With no node to ask, the fault may be this machine's own network.
            cut_off = sighting.record["state"] == "unknown"
            retryable = self._directory.buckets and self.record["retries"] and not search.ended
            patience = RECONNECT_SECONDS if cut_off else ADOPTION_SECONDS if retryable else 0
            if time.monotonic() - since > patience:
                break
            if group and not group.silent:
                group.muster(pause=5)
            time.sleep(1)
        # The follower's own `resumed` tells the head whether its place in the log still holds.
        self.record, self.source = {**sighting.record, "resumed": self.record["resumed"]}, sighting.source
