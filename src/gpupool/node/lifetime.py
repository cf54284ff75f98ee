"""The agent's side of a node's limits. The watchdog names the files that the two share."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from gpupool.node.files import read_json, write_json
from gpupool.node.watchdog import first_limits, modified, reason_to_end


class Lifetime:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._path = root / "limits.json"

    @property
    def limits(self) -> dict[str, Any]:
        return read_json(self._path) or first_limits(None, None)

    def arm(self, lifetime: float | None, idle_seconds: float | None, afresh: bool = False) -> None:
        """For a node with no watchdog. `afresh` brings back one that has ended."""
        if afresh and self.ending:
            for name in ("limits.json", "ending", "saved"):
                (self.root / name).unlink(missing_ok=True)
        if not self._path.exists():
            write_json(self._path, first_limits(lifetime, idle_seconds))

    def change(self, **changes: Any) -> None:
        write_json(self._path, {**self.limits, **changes})

    @property
    def idle_for(self) -> float:
        return time.time() - max(modified(self.root / "lease"), modified(self.root / "setup"))

    def renew(self, idle_for: float = 0) -> None:
        if idle_for < self.idle_for - 0.5:
            with contextlib.suppress(OSError):
                (self.root / "lease").touch()
                os.utime(self.root / "lease", (time.time() - idle_for,) * 2)

    @property
    def ending(self) -> str | None:
        try:
            return (self.root / "ending").read_text()
        except FileNotFoundError:
            return None

    @property
    def leaving(self) -> dict[str, str] | None:
        """The failure that jobs here end with, once the node is on its way out."""
        if reason := self.ending:
            return {"kind": "ended", "message": f"ended, because {reason}"}
        try:
            notice = (self.root / "notice").read_text()
        except FileNotFoundError:
            return None
        if notice == "maintenance":
            return {"kind": "preempted", "message": "got a maintenance notice: the cloud stops it within the hour"}
        return {"kind": "preempted", "message": "got a spot notice: the cloud is taking it back"}

    def enforce(self) -> None:
        """For a node with no watchdog: it takes no more work, and its machine stays on."""
        limits = self.limits
        if not self.ending and (reason := reason_to_end(self.root, limits, time.time(), limits["started"])):
            (self.root / "ending").write_text(reason)

    def mark_saved(self) -> None:
        (self.root / "saved").touch()
