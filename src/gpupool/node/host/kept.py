"""The parts of jobs that a node keeps because their store lacks some of their files. `fetch` finds them here."""

from __future__ import annotations

import os
import shutil
import time
from pathlib import Path

from gpupool.protocol.job_folder import JobFolder
from gpupool.protocol.rpc import FilesSent, KeptPartList
from gpupool.protocol.transfer import send_listed
from gpupool.protocol.tree import flush_tree, scan
from gpupool.protocol.wire import Link
from gpupool.util.files import modified, read_cache
from gpupool.util.log import ignoring
from gpupool.util.threads import in_background


class KeptParts:
    """The folder `parts/`, in which a part is called JOB.ATTEMPT."""

    def __init__(self, root: Path, keeper: Path | None = None) -> None:
        """`keeper` is the folder of a head that keeps the parts in this node's place, since it outlives the node."""
        self._keeper = keeper
        self._parts = root / "parts"
        self._trash = root / "trash"
        self._running: set[str] = set()
        in_background(shutil.rmtree, self._trash, True)
        for folder in self.folders():
            if not _has_output(folder):
                shutil.rmtree(folder.path, ignore_errors=True)

    def folders(self, job: str | None = None) -> list[JobFolder]:
        """The parts that are over, of one job or of all."""
        paths = [path for path in sorted(self._parts.glob("*")) if path.name not in self._running]
        return [JobFolder(path) for path in paths if job in (None, path.name.partition(".")[0])]

    def begin(self, job: str, attempt: int) -> JobFolder:
        """A new part's folder. An attempt starts again if a node was busy, and then must not meet its own remains."""
        name = f"{job}.{attempt}"
        while (self._parts / name).exists() or name in self._running:
            name += "+"
        self._running.add(name)
        (self._parts / name).mkdir(parents=True)
        return JobFolder(self._parts / name)

    def end(self, folder: JobFolder, confirmed: bool) -> bool:
        """Remove a part whose files the store has all. Returns whether it is kept."""
        keep = not confirmed and _has_output(folder)
        if keep:
            with ignoring("flushing a part that is kept", OSError):
                flush_tree(folder.path, scan(folder.path))
        else:
            self._remove(folder.path)
        self._running.discard(folder.path.name)
        if keep:
            with ignoring("handing a part to the head, which takes it when this node is gone", OSError):
                self.hand_over()
        return keep

    def hand_over(self) -> None:
        """Move the parts that are over to their keeper, if they have one."""
        if not self._keeper:
            return
        for folder in self.folders():
            target = self._keeper / "parts" / folder.path.name
            target.parent.mkdir(exist_ok=True)
            # Another node may have had a part of the same attempt.
            while target.exists():
                target = target.with_name(f"{target.name}+")
            folder.path.rename(target)

    def _remove(self, path: Path) -> None:
        """Move a part away, and remove it in the background, since that can take longer than the head waits."""
        doomed = self._trash / os.urandom(8).hex()
        with ignoring("moving a part to the trash", OSError):
            self._trash.mkdir(exist_ok=True)
            path = path.rename(doomed)
        in_background(shutil.rmtree, path, True)

    def describe(self, job: str) -> KeptPartList:
        """What is kept of a job."""
        sent = {folder.path.name: read_cache(folder.sent, dict[str, list[int]]()) for folder in self.folders(job)}
        return KeptPartList(sent, running=any(name.partition(".")[0] == job for name in list(self._running)))

    def send(self, link: Link, job: str, part: str) -> FilesSent:
        """Send one part's output to a client."""
        (folder,) = [each for each in self.folders(job) if each.path.name == part]
        tree = scan(folder.output)
        unsent = send_listed(link, folder.output, tree.files)
        return FilesSent(tree.layout, tree.missing | unsent)

    def mark_fetched(self, job: str) -> None:
        """Let a job's parts be pruned in time."""
        for folder in self.folders(job):
            folder.fetched.touch()

    def prune(self, keep_seconds: float) -> None:
        """Remove the parts that were fetched long ago."""
        for folder in self.folders():
            if 0 < modified(folder.fetched) < time.time() - keep_seconds:
                self._remove(folder.path)


def _has_output(folder: JobFolder) -> bool:
    return bool(scan(folder.output).files)
