"""Gives a retry its output and working folders back, as they were in a committed state."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from gpupool.node.storage.bulk import PATIENT_PAUSES, Progress
from gpupool.node.storage.download import Download
from gpupool.node.storage.manifests import read_manifests
from gpupool.node.storage.merging import state_for
from gpupool.node.storage.saver import LocalState
from gpupool.node.storage.store import Store, StoreError
from gpupool.node.storage.upload import LocalFile
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.parts import RunPart
from gpupool.protocol.stored import Listing, StoredFile
from gpupool.protocol.transfer import keep_status, put_in_place
from gpupool.protocol.tree import apply_layout
from gpupool.util.files import Corrupt, inside, modified
from gpupool.util.log import ignoring

SPARE_SECONDS = 3600


class SpareFiles:
    """The folder `spare/`: the files of attempts that failed, by content. A retry on this node need not fetch them."""

    def __init__(self, root: Path) -> None:
        self._folder = root / "spare"

    def put(self, job: str, local: LocalState, stored: Mapping[str, StoredFile]) -> None:
        """Move here the files that the store has as they are."""
        with ignoring("keeping files for a retry", OSError):
            for name, file in local.files.items():
                if name in stored and stored[name].version == file.version and _is_only_name(file):
                    put_in_place(file.path, self._folder / job / stored[name].content)

    def take(self, job: str, file: StoredFile, path: Path) -> bool:
        """Move a file to `path`, if its content is here."""
        spare = self._folder / job / file.content
        if not spare.exists():
            return False
        put_in_place(spare, path)
        with path.open("rb") as moved:
            keep_status(moved.fileno(), file.mode, file.modified)
        return True

    def drop(self, job: str) -> None:
        """Remove the rest of a job's."""
        shutil.rmtree(self._folder / job, ignore_errors=True)

    def prune(self, seconds: float = SPARE_SECONDS) -> None:
        """Remove what no retry has come for."""
        for path in self._folder.glob("*"):
            if modified(path) < time.time() - seconds:
                self.drop(path.name)


def _is_only_name(file: LocalFile) -> bool:
    return not file.path.is_symlink() and os.stat(file.path).st_nlink == 1


def restore(store: Store, order: RunPart, roots: Mapping[str, Path], spare: SpareFiles, progress: Progress) -> Listing:
    """Fill the folders `roots` from the state that an attempt starts from. Returns what they got."""
    try:
        state = state_for(read_manifests(store, order.resume_from), order.node_rank)
        for top, root in roots.items():
            wanted = state.below(top)
            lacking = {
                name: file for name, file in wanted.files.items() if not spare.take(order.job, file, inside(root, name))
            }
            for name, why in Download(store, root, progress, pauses=PATIENT_PAUSES).run(lacking).items():
                raise Refused(f"could not get the job's saved files back: {name} {why}", FailureKind.DAMAGED)
            apply_layout(root, wanted.layout)
    except Corrupt:
        raise Refused("could not get the job's saved files back: a manifest is damaged", FailureKind.DAMAGED) from None
    except StoreError as error:
        raise Refused(f"could not get the job's saved files back: {error}") from None
    finally:
        spare.drop(order.job)
    return state
