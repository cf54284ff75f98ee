"""The agent's side of a node's limits. The watchdog names the files that the two share."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Any

from gpupool.node.files import read_json, write_json, write_whole
from gpupool.node.watchdog import Clock, LastUse, LimitsFile, first_limits, reason_to_end
from gpupool.node.wire import Refused


class Lifetime:
    """A node's deadline and idle time, by a clock that does not jump, and whether it is on its way out."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = threading.RLock()
        self._begin()

    def _begin(self) -> None:
        self._clock = Clock(self.root)
        self._ending: str | None = None
        self._use = LastUse(self._clock)
        # If no good limits.json is left, the stack's own limits count from now.
        settings = self._read("settings.json")
        first = first_limits(self._clock.now(), settings.get("lifetime"), settings.get("idle_seconds"))
        self._file = LimitsFile(self.root, first)

    def _read(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(Refused):
            return read_json(self.root / name, {})
        return {}

    @property
    def limits(self) -> dict[str, Any]:
        """limits.json, with what the watchdog knows of the node's `backstop` on AWS."""
        with self._lock:
            return {**self._file.read(), "backstop": self._read("backstop.json")}

    def arm(self, lifetime: float | None, idle_seconds: float | None, afresh: bool = False) -> None:
        """For a node with no watchdog. `afresh` brings back one that has ended."""
        with self._lock:
            if afresh and self.ending:
                for name in (self._file.path.name, self._file.copy.name, "clock.json", "ending", "saved"):
                    (self.root / name).unlink(missing_ok=True)
                self._begin()
            if not self._file.path.exists():
                write_json(self._file.path, first_limits(self._clock.now(), lifetime, idle_seconds))
                self._file.read()

    def change(self, **changes: Any) -> None:
        with self._lock:
            write_json(self._file.path, {**self._file.read(), **changes})
            self._file.read()

    @property
    def idle_for(self) -> float:
        last_use = self._use.look_at(self.root / "lease", self.root / "setup")
        return self._clock.now() - last_use

    def renew(self, idle_for: float = 0) -> None:
        if idle_for < self.idle_for - 0.5:
            self._use.at = max(self._use.at, self._clock.now() - idle_for)
            stamp = time.time() - idle_for
            with contextlib.suppress(OSError):
                # Not `touch`, whose time a reader could see before it is set back.
                os.close(os.open(self.root / "lease", os.O_CREAT | os.O_WRONLY, 0o644))
                os.utime(self.root / "lease", (stamp, stamp))

    @property
    def ending(self) -> str | None:
        try:
            return (self.root / "ending").read_text()
        except FileNotFoundError:
            return self._ending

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
        with self._lock:
            limits, now = self._file.read(), self._clock.now()
            if reason := reason_to_end(limits, now, max(now - self.idle_for, limits["started"])):
                self.end(reason)

    def end(self, reason: str) -> None:
        """Take no more work. The first reason stays."""
        if not self.ending:
            try:
                write_whole(self.root / "ending", [reason.encode()])
            except OSError:
                self._ending = reason  # a full disk must not lift the limits

    def mark_saved(self) -> None:
        (self.root / "saved").touch()
