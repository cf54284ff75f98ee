"""The node's side of `gp.runtime.commit()`. A rank puts a file in a folder, and waits for one with the answer."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gpupool.runtime import ANSWER, CALL
from gpupool.util.files import write_whole
from gpupool.util.log import ignoring

# As long as torch waits in a collective of NCCL's.
PATIENCE_SECONDS = 600


class CommitCalls:
    """The calls of one node's ranks. The first caller makes the folder."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self.complete = 0
        """How often all the ranks have called."""
        self.is_being_served = False
        self._folder = folder
        self._ranks = ranks
        self._waiting: list[str] = []
        self._since: float | None = None
        self._is_counted = False

    def look(self) -> bool:
        """Notice new calls. Returns whether the last rank's has just come."""
        if self.is_being_served or not os.path.isdir(self._folder):
            return False
        self._waiting = [name for name in os.listdir(self._folder) if name.endswith(CALL)]
        self._since = (self._since or time.monotonic()) if self._waiting else None
        if self._since and time.monotonic() - self._since > PATIENCE_SECONDS:
            self.answer(f"not every rank has called it within {PATIENCE_SECONDS // 60} minutes. Call it on all ranks")
        if self._is_counted or len(self._waiting) < self._ranks:
            return False
        self._is_counted = True
        self.complete += 1
        return True

    def answer(self, problem: str | None) -> None:
        """Let the ranks go on whose calls have been noticed."""
        for name in self._waiting:
            with ignoring("answering a rank that has ended", FileNotFoundError):
                (self._folder / name).unlink()
                write_whole(self._folder / (name.removesuffix(CALL) + ANSWER), [(problem or "").encode()], 0o644)
        self._waiting, self._since = [], None
        self._is_counted = self.is_being_served = False
