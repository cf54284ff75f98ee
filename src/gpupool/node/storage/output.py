"""Tells the files that a job has finished writing from those that it has not. Only finished ones are saved.

A file is finished once it is seen closed while the job is well. A death closes files too, so one that was open
when its writer died is not. While a job runs, `finished.json` in its folder lists the finished ones. When it is over,
the others are set aside under another name, and the list goes.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpupool.node.storage import writers
from gpupool.protocol.job_folder import UNFINISHED, JobFolder
from gpupool.protocol.tree import Tree, is_log, scan
from gpupool.util.files import Signature, listing, read_cache, write_json, write_whole
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

BEING_WRITTEN = "is still being written"
LOOK_SECONDS = 0.1
# A job that goes on for this long after a doubtful file was closed did not fail in the middle of it.
DOUBT_SECONDS = 2.0
# A checkpoint's size varies a little from one save to the next. Below this share of the last, it may have been cut off.
LEAST_SHARE = 0.9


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


def _finished_list(folder: JobFolder) -> dict[str, Signature] | None:
    return read_cache(folder.finished, {}) if folder.finished.exists() else None


def saveable(folder: JobFolder, *tops: str) -> Tree:
    """What can be saved now of these folders of a job's."""
    # A job may start or end between the two reads, and the list counts if either finds it.
    before = _finished_list(folder)
    tree = scan(folder.path, tops)
    after = _finished_list(folder)
    finished = before if after is None else after
    if finished is not None:
        for name, signed in tree.below("output").files.items():
            if not _is_finished(name, signed, finished.get(name)):
                del tree.files[f"output/{name}"]
                tree.missing[f"output/{name}"] = BEING_WRITTEN
    return tree


def _set_aside(folder: Path, names: Iterable[str]) -> list[str]:
    moved = []
    for name in sorted(names):
        with ignoring("setting an unfinished file aside", OSError):
            os.replace(folder / name, folder / f"{name}{UNFINISHED}")
            moved.append(name)
    if moved:
        log.info("Set %d unfinished files aside in %s", len(moved), folder)
    return moved


def settle_after_crash(folder: JobFolder) -> list[str]:
    """Set aside what was not known to be finished when the agent died. Returns the names."""
    finished = _finished_list(folder)
    if finished is None:
        return []
    unfinished = [
        name
        for name, signed in listing(folder.output).items()
        if not (_is_finished(name, signed, finished.get(name)) or _was_put_in_place(signed))
    ]
    moved = _set_aside(folder.output, unfinished)
    folder.finished.unlink()
    return moved


class OutputWatch:
    """Keeps the list of finished files while one node's part of a job runs."""

    def __init__(self, folder: JobFolder, workdir: Path | None) -> None:
        self._folder = folder
        self._workdir = workdir
        self._finished = listing(folder.output)
        self._listed = dict(self._finished)
        self._writers: dict[str, writers.Writer] = {}
        self._workdir_writers: dict[str, writers.Writer] = {}
        self._doubted_since: dict[str, tuple[Signature, float]] = {}
        self._stopping = False
        self._over = False
        self._looked = 0.0
        self._cost = 0.0
        self._lock = threading.Lock()
        if self._finished:
            write_json(folder.finished, self._finished)
        else:
            write_whole(folder.finished, [])

    def look_if_due(self, soon: bool) -> None:
        """Look, unless that would take more than a small share of the time. `soon` allows a larger share."""
        pause = 10 * self._cost if soon else max(LOOK_SECONDS, 30 * self._cost)
        if time.monotonic() - self._looked >= pause:
            self.look()

    def look(self, nobody_was_killed: bool = False) -> None:
        """Bring the list up to date. `nobody_was_killed` says that whatever is closed was closed on purpose."""
        with self._lock:
            if self._over:
                return
            began = time.monotonic()
            self._look(nobody_was_killed)
            self._looked = time.monotonic()
            self._cost = self._looked - began

    def _look(self, nobody_was_killed: bool) -> None:
        files = listing(self._folder.output)
        changed = [name for name, signed in files.items() if not _is_finished(name, signed, self._finished.get(name))]
        open_now = writers.writers_below(self._folder.output) if changed else {}
        output = self._folder.output.resolve() if open_now else None
        for name in changed:
            # A link is being written if its target is.
            target = os.path.relpath(os.path.realpath(output / name), output) if output else name
            if target in open_now:
                self._writers[name] = open_now[target]
            elif self._closed_for_good(name, files[name], nobody_was_killed):
                self._finished[name] = files[name]
                self._writers.pop(name, None)
                self._doubted_since.pop(name, None)
        self._finished = {name: signed for name, signed in self._finished.items() if name in files}
        if self._finished != self._listed:
            # With a full disk, the old list only holds files back.
            with ignoring("writing the list of finished files", OSError):
                write_json(self._folder.finished, self._finished)
                self._listed = dict(self._finished)

    def _has_shrunk(self, name: str, signed: Signature) -> bool:
        return name in self._finished and signed[0] < LEAST_SHARE * self._finished[name][0]

    def _closed_for_good(self, name: str, signed: Signature, nobody_was_killed: bool) -> bool:
        if writers.CAN_TELL and _was_put_in_place(signed):
            return True
        if writer := self._writers.get(name):
            closed_by_writer = nobody_was_killed or writer.is_alive
        else:
            closed_by_writer = nobody_was_killed or (writers.CAN_TELL and not self._stopping)
        if closed_by_writer and not self._has_shrunk(name, signed):
            return True
        if name not in self._doubted_since or self._doubted_since[name][0] != signed:
            self._doubted_since[name] = (signed, time.monotonic())
        doubted_for = time.monotonic() - self._doubted_since[name][1]
        return not self._stopping and doubted_for >= DOUBT_SECONDS

    def before_stop(self) -> None:
        """Note what is open just before the ranks get SIGTERM. A file that is closed later may have been cut off."""
        if not self._stopping:
            self.look()
            self._stopping = True
            self._workdir_writers = writers.writers_below(self._workdir) if self._workdir else {}

    def end(self, ending: Ending | None) -> list[str]:
        """Once the job's processes are gone, set aside what they were cut off in. None is a success."""
        with self._lock:
            self._over = True
            moved = []
            if ending:
                files = listing(self._folder.output)
                cut_off = [name for name, signed in files.items() if self._was_cut_off(name, signed, ending)]
                moved = _set_aside(self._folder.output, cut_off)
            if ending and self._workdir:
                open_at_stop = self._workdir_writers.items()
                cut_off = [name for name, writer in open_at_stop if _was_killed(writer, ending) and not is_log(name)]
                moved += [name.partition("/")[2] for name in _set_aside(self._workdir, cut_off)]
            self._folder.finished.unlink(missing_ok=True)
        return moved

    def _was_cut_off(self, name: str, signed: Signature, ending: Ending) -> bool:
        if _is_finished(name, signed, self._finished.get(name)) or _was_put_in_place(signed):
            return False
        if self._has_shrunk(name, signed):
            return True
        if writer := self._writers.get(name):
            return _was_killed(writer, ending)
        return not ending.graceful


def _was_killed(writer: writers.Writer, ending: Ending) -> bool:
    return ending.forced or not writer.handles_sigterm
