"""What a copy elsewhere holds of a folder that a job is still changing."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gpupool.protocol.job_folder import UNFINISHED
from gpupool.protocol.tree import Layout, Tree
from gpupool.util.files import Signature

# A deleted checkpoint stays until every node's share of the next has had time to arrive.
REMOVAL_SECONDS = 120
# It stays this long while any file is held back, which may be the next one, or one that is open all along.
BEHIND_REMOVAL_SECONDS = 3600


class Replica:
    """The state of a folder's copy: what it holds, what it lacks, and what it may lose."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.held: dict[str, Signature] = {}
        self.layout: Layout = {"folders": {}, "links": {}}
        self._others: set[str] = set()
        self._missed_since: dict[str, float] = {}

    def outdated(self, files: dict[str, Signature]) -> dict[str, Signature]:
        """Those of `files` that the copy lacks, or holds in another state."""
        return {name: signed for name, signed in files.items() if self.held.get(name) != signed}

    def hold_layout(self, layout: Layout) -> None:
        """Note that the copy has these folders and links."""
        self.layout = layout
        self._others |= {*layout["folders"], *layout["links"]}

    def take_deleted(self, tree: Tree, succeeded: bool = False) -> list[str]:
        """What to remove from the copy, now that `tree` has been sent. After a success it need not wait."""
        now = time.monotonic()
        present = {*tree.files, *tree.folders, *tree.links}
        missed = [name for name in (*self.held, *self._others) if name not in present and self._is_deleted(name)]
        self._missed_since = {name: self._missed_since.get(name, now) for name in missed}
        if succeeded:
            wait = 0
        elif tree.missing or self.outdated(tree.files):
            wait = BEHIND_REMOVAL_SECONDS
        else:
            wait = REMOVAL_SECONDS
        deleted = [name for name, since in self._missed_since.items() if now - since >= wait]
        # A checkpoint that went while it was being sent may be there in part, so the one before it has to stay.
        if deleted and not all((self.folder / name).exists() for name in tree.files):
            return []
        for name in deleted:
            self.held.pop(name, None)
            self._others.discard(name)
            del self._missed_since[name]
        return deleted

    def _is_deleted(self, name: str) -> bool:
        """Whether a file is gone. One that was set aside is not: the copy is the last whole one of it."""
        return not any(os.path.lexists(f"{self.folder}/{name}{ending}") for ending in ("", UNFINISHED))
