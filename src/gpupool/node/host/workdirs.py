"""A node's working folders, which are kept and brought up to date for the next job."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpupool.node.host.stable_paths import move_all_back
from gpupool.node.host.workdir import Workdir, WorkdirUse
from gpupool.node.storage.finished import settle_after_crash
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol.codec import read_stored
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.job_folder import JobFolder
from gpupool.util.files import Corrupt, Signature, listing

log = logging.getLogger(__name__)

MOST_SPARE = 16
WATCH_SECONDS = 60


class Workdirs:
    """The folder `work/`."""

    def __init__(self, root: Path, store: SnapshotStore) -> None:
        self._folder = root / "work"
        self._kept = root / "kept"
        self._store = store
        self._kept.mkdir(exist_ok=True)  # while there is room
        self._sweep_after_crash()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._spare: list[Workdir] = []
        self._lock = threading.Lock()

    def _sweep_after_crash(self) -> None:
        for path in list(self._folder.glob("*.use")):
            work = Workdir(path.with_suffix(""), "")
            try:
                if use := read_stored(WorkdirUse, path):
                    work.sweep_after_crash(use)
            except (OSError, Corrupt) as error:
                log.warning("A job's files stay in %s: %s", self._kept / work.path.name, error)
                if work.path.exists():
                    work.path.rename(self._kept / work.path.name)

    @contextlib.contextmanager
    def borrow(
        self, snapshot: str, project: str, cwd: str, output: Path, say: Callable[[str], None]
    ) -> Iterator[Workdir]:
        """Lend a folder that holds a snapshot. What the job writes in it ends up in `output`.

        `say` is told of what is renamed or left out.
        """
        with self._lock:
            fitting = [spare for spare in self._spare if spare.project == project]
            work = fitting[-1] if fitting else Workdir(self._folder / os.urandom(4).hex(), project)
            self._spare = [spare for spare in self._spare if spare is not work]
        try:
            work.update(self._store, snapshot, cwd)
            work.begin(output)
            earlier = listing(output)
            try:
                yield work
            finally:
                self._sweep(work, output, earlier, say)
        except BaseException:
            work.remove()
            raise
        work.used = time.monotonic()
        with self._lock:
            self._spare.append(work)
            surplus = self._spare[:-MOST_SPARE]
            del self._spare[:-MOST_SPARE]
        for old in surplus:
            old.remove()

    def _sweep(self, work: Workdir, output: Path, earlier: dict[str, Signature], say: Callable[[str], None]) -> None:
        try:
            for remark in work.sweep(earlier):
                say(remark)
        except OSError as error:
            kept = work.path.rename(self._kept / f"{output.parent.name}.{work.path.name}")
            problem = f"could not move the files that the job wrote to its output folder: {error}"
            raise Refused(
                f"{problem}. They are in {kept} there: `gpupool ssh` reaches them", FailureKind.SETUP
            ) from None

    def tidy(self) -> None:
        """Stop watching the folders that have gone unused, since the kernel allows only so many watches."""
        with self._lock:
            for spare in self._spare:
                if time.monotonic() - spare.used > WATCH_SECONDS:
                    spare.watcher.close()


def clear_up_after_crash(root: Path, snapshots: SnapshotStore) -> Workdirs:
    """Gather in their output folders the files of the jobs that an earlier agent left running."""
    move_all_back(root)
    for path in root.glob("parts/*"):
        settle_after_crash(JobFolder(path))
    return Workdirs(root, snapshots)
