"""Keeps a local folder current with a running job's output, so that TensorBoard here shows the job as it goes."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gpupool.errors import NodeError
from gpupool.node.storage.bulk import Progress
from gpupool.node.storage.download import copy_listing, read_file
from gpupool.node.storage.store import Store
from gpupool.protocol.job_folder import UNFINISHED
from gpupool.protocol.stored import PIECE_BYTES, Listing, StoredFile
from gpupool.protocol.tree import is_log, stamp_of
from gpupool.runner.jobs.finder import JobFinder
from gpupool.runner.jobs.outputs import open_output
from gpupool.runner.jobs.sources import Source, bucket_errors
from gpupool.runner.jobs.tracker import JobTracker
from gpupool.util.log import ignoring
from gpupool.util.terminal import say

PAUSE_SECONDS = 2
# A log whose copy ends in these same bytes is taken to have only grown. The last fetch checks all of it.
OVERLAP_BYTES = 4096


class OutputFollower:
    """Brings what is new, appends to logs in place, and removes its own copies of what the job has deleted."""

    def __init__(self, finder: JobFinder, tracker: JobTracker, target: Path) -> None:
        self._finder = finder
        self._tracker = tracker
        self._target = target
        self._brought: dict[str, tuple[StoredFile, tuple[int, int]]] = {}
        """Each file that it has copied, with the size and time that the copy then had."""
        self._folders: set[str] = set()

    def run(self) -> None:
        """Follow the job until it is over, or its head is gone."""
        while True:
            began = time.monotonic()
            self._tracker.refresh(patient=True)
            is_over = not self._tracker.record.state.is_active
            if is_over and not self._brought:
                return
            if is_over:
                with ignoring("following a job's output, which the last fetch reports on", NodeError):
                    self._tracker.use(self._update)
                return
            self._tracker.use(self._update, wait=True)
            time.sleep(max(PAUSE_SECONDS, time.monotonic() - began))

    def _update(self, source: Source) -> None:
        record = self._tracker.record
        with bucket_errors():
            if not (opened := open_output(self._finder, record, source)):
                source.copy(record.id, "output", self._target)
                return
            store, listing = opened[0], opened[1].listing
            self._remove_deleted(listing)
            changed = {name: file for name, file in listing.files.items() if not self._is_current(name, file)}
            whole = {name: file for name, file in changed.items() if not self._append(store, name, file)}
            progress = Progress(f"Fetching job {record.id}", say)
            missing = copy_listing(store, Listing(whole, listing.folders, listing.links), self._target, progress)
        for name in changed.keys() - missing.keys():
            self._brought[name] = changed[name], stamp_of((self._target / name).stat())
        self._folders |= listing.folders.keys()

    def _is_as_brought(self, name: str) -> bool:
        path = self._target / name
        return name in self._brought and path.is_file() and stamp_of(path.stat()) == self._brought[name][1]

    def _is_current(self, name: str, file: StoredFile) -> bool:
        return self._is_as_brought(name) and self._brought[name][0].content == file.content

    def _append(self, store: Store, name: str, file: StoredFile) -> bool:
        """Add what a log has gained. Returns False if it has to be copied whole."""
        if not (is_log(name) and self._is_as_brought(name)):
            return False
        path, size = self._target / name, self._brought[name][1][0]
        start = max(size - OVERLAP_BYTES, 0)
        if not 0 < file.size - size <= PIECE_BYTES or not os.access(path, os.W_OK):
            return False
        with path.open("r+b") as copy:
            copy.seek(start)
            overlap, tail = copy.read(), read_file(store, file, start)
            if not (tail and tail.startswith(overlap)):
                return False
            copy.write(tail[len(overlap) :])
        # Only pieces have digests, by which the last fetch can tell a right copy from one that has the right time.
        if file.pieces:
            os.utime(path, ns=(file.modified, file.modified))
        return True

    def _remove_deleted(self, listing: Listing) -> None:
        # The copy of a file that is not whole now may be the only whole one.
        not_whole = {name.removesuffix(UNFINISHED) for name in listing.files}
        not_whole |= {each for name in listing.missing for each in (name, name.rpartition(" on ")[0])}
        for name in self._brought.keys() - listing.files.keys() - not_whole:
            if self._is_as_brought(name):
                (self._target / name).unlink()
            del self._brought[name]
        for name in sorted(self._folders - listing.folders.keys(), reverse=True):
            with ignoring("removing a folder that the job has removed", OSError):
                (self._target / name).rmdir()
                self._folders.remove(name)
