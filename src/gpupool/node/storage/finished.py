"""Tells the files that a job has finished writing from those that it has not. Only finished ones are saved.

A file is finished once it is seen closed while the job is well. A death closes files too, so one that was open
when its writer died is not. While a job runs, a journal lists the finished ones for the next agent. When it is over,
the others are set aside under another name, and the journal goes.
"""

from __future__ import annotations

import concurrent.futures
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gpupool.node.job_threads import in_job_thread
from gpupool.node.storage import writers
from gpupool.protocol.job_folder import UNFINISHED, JobFolder
from gpupool.protocol.tree import Tree, is_log
from gpupool.util.files import Signature, listing, read_cache, write_json
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

BEING_WRITTEN = "is still being written"
LOOK_SECONDS = 0.1
QUICK_LOOK_SECONDS = 1
# A job that goes on for this long after a doubtful file was closed did not fail in the middle of it.
DOUBT_SECONDS = 2.0
# A checkpoint's size varies a little from one save to the next. Below this share of the last, it may have been cut off.
LEAST_SHARE = 0.9
# A file that stays open and unchanged for this long is no checkpoint on its way, but a database or a lock.
STALLED_SECONDS = 60


@dataclass
class Ending:
    """How a job that did not succeed ended on this node."""

    graceful: bool = False
    """A rank ended by itself after SIGTERM."""
    forced: bool = True
    """A rank had to be killed."""


def _is_finished(name: str, now: Signature, listed: Signature | None) -> bool:
    """Whether a file can be saved, by its signature and the one that it had when it was last known to be finished."""
    size_before = listed[0] if listed else 0
    if is_log(name) and now[0] >= size_before:
        return True
    return listed is not None and now[:2] == (listed[0], listed[1])


def _was_put_in_place(signed: Signature) -> bool:
    """Whether a file was renamed or the like after its last write, which happens once it is complete.

    A write sets both of its times, and only such a step makes them differ.
    """
    return signed[1] != signed[2]


def _set_aside(folder: Path, names: Iterable[str]) -> list[str]:
    moved = []
    for name in sorted(names):
        with ignoring("setting an unfinished file aside", OSError):
            os.replace(folder / name, folder / f"{name}{UNFINISHED}")
            moved.append(name)
    if moved:
        log.info("Set %d unfinished files aside in %s", len(moved), folder)
    return moved


def set_aside_unlisted(root: Path, files: Mapping[str, Signature], journal: Path) -> list[str]:
    """Set aside those of `files` that were not known to be finished when the agent died. Returns their names."""
    finished: dict[str, Signature] = read_cache(journal, {})
    unfinished = [
        name
        for name, signed in files.items()
        if not (_is_finished(name, signed, finished.get(name)) or _was_put_in_place(signed))
    ]
    moved = _set_aside(root, unfinished)
    journal.unlink(missing_ok=True)
    return moved


def settle_after_crash(folder: JobFolder) -> list[str]:
    """`set_aside_unlisted` for an output folder, if a job was running in it."""
    if not folder.finished.exists():
        return []
    return set_aside_unlisted(folder.output, listing(folder.output), folder.finished)


def _without_logs(tree: Tree) -> tuple[object, ...]:
    return {name: signed for name, signed in tree.files.items() if not is_log(name)}, tree.links


class FileWatch:
    """Keeps track of which files in one folder are finished, and of when any last changed.

    `read` scans the folder. `sees_writers` is False if other machines write to it too.
    """

    def __init__(
        self, root: Path, read: Callable[[], Tree], journal: Path | None = None, sees_writers: bool = True
    ) -> None:
        self.root = root
        self.changes = 0
        """How many looks have found a change, logs aside."""
        self.log_changes = 0
        """How many have found a change in logs or folders alone."""
        self._read = read
        self._journal = journal
        self._sees_writers = sees_writers and writers.CAN_TELL
        began = time.monotonic()
        self._tree = read()
        self._finished = dict(self._tree.files)
        self._listed: dict[str, Signature] = {}
        self._writers: dict[str, writers.Writer] = {}
        self._doubted_since: dict[str, tuple[Signature, float]] = {}
        self._stopping = False
        self._over = False
        self._looked = self._changed_at = time.monotonic()
        self._looking: concurrent.futures.Future[None] | None = None
        self._is_in_a_file = False
        self._cost = self._looked - began
        self._lock = threading.Lock()
        self._write_journal()

    def look_if_due(self, soon: bool) -> None:
        """Look, unless that would take more than a small share of the time. `soon` allows a larger share.

        It never waits for long: a large folder is read in another thread.
        """
        pause = 10 * self._cost if soon else max(LOOK_SECONDS, 30 * self._cost)
        if time.monotonic() - self._looked < pause or self._lock.locked() or self._over:
            return
        if self._looking is None or self._looking.done():
            self._looking = in_job_thread(self.look)
            concurrent.futures.wait([self._looking], QUICK_LOOK_SECONDS)

    def look(self, nobody_was_killed: bool = False) -> None:
        """Bring it up to date. `nobody_was_killed` says that whatever is closed was closed on purpose."""
        with self._lock:
            if self._over:
                return
            began = time.monotonic()
            self._look(nobody_was_killed)
            self._looked = time.monotonic()
            self._cost = self._looked - began

    def is_quiet(self, seconds: float) -> bool:
        """Whether no file but a log had changed for so long at the last look, and none was half written."""
        if not self.changes:
            return True
        return self._looked - self._changed_at >= (STALLED_SECONDS if self._is_in_a_file else seconds)

    def finished(self) -> Tree:
        """What the last look found. The files that were not finished are among its `missing`."""
        with self._lock:
            tree = self._tree
            files = {name: signed for name, signed in tree.files.items() if self._is_finished(name, signed)}
        held_back = dict.fromkeys(tree.files.keys() - files.keys(), BEING_WRITTEN)
        return replace(tree, files=files, missing=tree.missing | held_back)

    def _is_finished(self, name: str, signed: Signature) -> bool:
        return self._over or _is_finished(name, signed, self._finished.get(name))

    def _scan(self) -> dict[str, Signature]:
        before, self._tree = self._tree, self._read()
        if self._tree == before:
            return self._tree.files
        if _without_logs(self._tree) == _without_logs(before):
            self.log_changes += 1
        else:
            self.changes += 1
            self._changed_at = time.monotonic()
        return self._tree.files

    def _look(self, nobody_was_killed: bool) -> None:
        files = self._scan()
        changed = [name for name, signed in files.items() if not self._is_finished(name, signed)]
        open_now = writers.writers_below(self.root.resolve()) if changed else {}
        root = self.root.resolve() if open_now else None
        for name in changed:
            # A link is being written if its target is.
            target = os.path.relpath(os.path.realpath(root / name), root) if root else name
            if target in open_now:
                self._writers[name] = open_now[target]
            elif self._closed_for_good(name, files[name], nobody_was_killed):
                self._finished[name] = files[name]
                self._writers.pop(name, None)
                self._doubted_since.pop(name, None)
        # A new file that is open and empty is likely a lock.
        self._is_in_a_file = any(
            (files[name][0] or name in self._finished) and not is_log(name) and not self._is_finished(name, files[name])
            for name in changed
        )
        self._finished = {name: signed for name, signed in self._finished.items() if name in files}
        self._write_journal()

    def _write_journal(self) -> None:
        if self._journal and self._finished != self._listed:
            # With a full disk, the old list only holds files back.
            with ignoring("writing the list of finished files", OSError):
                write_json(self._journal, self._finished)
                self._listed = dict(self._finished)

    def _has_shrunk(self, name: str, signed: Signature) -> bool:
        return name in self._finished and signed[0] < LEAST_SHARE * self._finished[name][0]

    def _closed_for_good(self, name: str, signed: Signature, nobody_was_killed: bool) -> bool:
        if writers.CAN_TELL and _was_put_in_place(signed):
            return True
        if self._sees_writers and (writer := self._writers.get(name)):
            closed_by_writer = nobody_was_killed or writer.is_alive
        else:
            closed_by_writer = nobody_was_killed or (self._sees_writers and not self._stopping)
        if closed_by_writer and not self._has_shrunk(name, signed):
            return True
        if name not in self._doubted_since or self._doubted_since[name][0] != signed:
            self._doubted_since[name] = (signed, time.monotonic())
        doubted_for = time.monotonic() - self._doubted_since[name][1]
        return not self._stopping and doubted_for >= DOUBT_SECONDS

    def before_stop(self, is_late: bool = False) -> None:
        """Note what is open just before the ranks get SIGTERM. A file that is closed later may have been cut off.

        So may any that has changed since the last look, if this `is_late`, and they have had it.
        """
        if not self._stopping:
            self._stopping = is_late
            self.look()
            self._stopping = True

    def end(self, ending: Ending | None) -> list[str]:
        """Once the job's processes are gone, set aside what they were cut off in. None is a success."""
        with self._lock:
            files = self._scan()
            cut_off = [name for name, signed in files.items() if ending and self._was_cut_off(name, signed, ending)]
            if moved := _set_aside(self.root, cut_off):
                self._scan()
            self._over = True
            self._looked = time.monotonic()
            if self._journal:
                self._journal.unlink(missing_ok=True)
        return moved

    def rescan(self) -> None:
        """After the end, take in the files that gpupool itself has put there."""
        with self._lock:
            self._tree = self._read()

    def _was_cut_off(self, name: str, signed: Signature, ending: Ending) -> bool:
        if self._is_finished(name, signed) or _was_put_in_place(signed):
            return False
        if self._has_shrunk(name, signed):
            return True
        if self._sees_writers and (writer := self._writers.get(name)):
            return ending.forced or not writer.handles_sigterm
        return not ending.graceful
