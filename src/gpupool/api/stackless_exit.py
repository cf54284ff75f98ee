"""Removes the nodes of a pool that has no stack, as its process ends. Unfetched output comes home first."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from gpupool.errors import GpuPoolError
from gpupool.node.host.workdirs import clear_up_after_crash
from gpupool.node.retire import end_agent, retire
from gpupool.node.storage.bulk import Progress
from gpupool.node.storage.download import copy_listing
from gpupool.node.storage.finished import settle_after_crash
from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.job_output import plain_output, read_output
from gpupool.node.storage.manifests import OUTPUT
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol.job_folder import JobFolder
from gpupool.protocol.records import Artifact
from gpupool.protocol.stored import Place
from gpupool.runner.packing.project import RUNS
from gpupool.util.terminal import say


def remove_node(root: Path) -> None:
    """End a node's agent and remove its folder. That stays if its output cannot be brought home."""
    end_agent(str(root))
    try:
        # Another process copies it, since an interpreter that is shutting down can start no threads.
        if _unfetched(root) and subprocess.call([sys.executable, "-m", __name__, root]):
            return
    except (OSError, GpuPoolError) as error:
        _say_that_it_stays(root, error)
        return
    retire(str(root))


def _say_that_it_stays(root: Path, error: Exception) -> None:
    say(f"Output that was not fetched stays in {root}, since it could not be brought home: {error}")


def _unfetched(root: Path) -> list[JobFolder]:
    """The jobs, and the parts that were kept, which may have output."""
    folders = []
    for folder in map(JobFolder, [*root.glob("jobs/*"), *root.glob("parts/*")]):
        record = folder.read_record()
        is_fetched = record and not record.state.is_active and Artifact.OUTPUT not in record.unfetched
        if not (is_fetched or folder.fetched.exists()):
            folders.append(folder)
    return folders


def _bring_home(folder: JobFolder) -> None:
    settle_after_crash(folder)
    store = FolderStore(folder.path)
    if record := folder.read_record():
        listing = read_output(store, Place(str(folder.path)), record, lambda: plain_output(store)).listing
    else:
        listing = plain_output(store).below(OUTPUT)
    if not listing.is_empty:
        target = Path(RUNS, folder.path.name)
        copy_listing(store, listing, target, Progress())
        say(f"The output of job {folder.path.name} was not fetched. It is now in {target}")


def main(root: Path) -> None:
    """Bring home all that a node holds, whose agent has ended."""
    try:
        clear_up_after_crash(root, SnapshotStore(root))
        for folder in _unfetched(root):
            _bring_home(folder)
    except (OSError, GpuPoolError) as error:
        _say_that_it_stays(root, error)
        sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
