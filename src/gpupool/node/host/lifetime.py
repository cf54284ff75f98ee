"""The agent's side of a node's limits. The watchdog names the files that the two share."""

from __future__ import annotations

import logging
import os
import threading
import time
from pathlib import Path

from gpupool.node.watchdog import Clock, LastUse, LimitsFile, first_limits, reason_to_end
from gpupool.protocol.codec import decode
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.nodes import LimitsStatus, NodeSettings
from gpupool.protocol.rpc import SetLimits
from gpupool.util.files import read_cache, write_json, write_whole
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)


class Lifetime:
    """A node's deadline and idle time, by a clock that does not jump, and whether it is on its way out."""

    def __init__(self, root: Path, settings: NodeSettings | None = None) -> None:
        self.root = root
        self.pool_ends: float | None = None
        """What `LimitsStatus` says of it. Only the head of a cloud pool sets it."""
        self._lock = threading.RLock()
        if settings:
            self._begin(settings.lifetime, settings.idle_seconds)
        else:
            self._begin(None, None)

    def _begin(self, lifetime: float | None, idle_seconds: float | None) -> None:
        self._clock = Clock(self.root)
        self._ending: str | None = None
        self._use = LastUse(self._clock)
        # If no good limits.json is left, the stack's own limits count from now.
        self._file = LimitsFile(self.root, first_limits(self._clock.now(), lifetime, idle_seconds))

    def status(self) -> LimitsStatus:
        """The node's limits, with its idle time and what the watchdog knows of its backstop."""
        with self._lock:
            backstop = read_cache(self.root / "backstop.json", None)
            known = {"idle_for": self.idle_for, "backstop": backstop, "pool_ends": self.pool_ends}
            return decode(LimitsStatus, {**self._file.read(), **known})

    def arm(self, lifetime: float | None, idle_seconds: float | None, revive: bool = False) -> None:
        """Start the limits of a node that has no watchdog. `revive` brings back one that has ended."""
        with self._lock:
            if revive and self.ending:
                for name in (self._file.path.name, self._file.copy.name, "clock.json", "ending", "saved"):
                    (self.root / name).unlink(missing_ok=True)
                self._begin(lifetime, idle_seconds)
            if not self._file.path.exists():
                write_json(self._file.path, first_limits(self._clock.now(), lifetime, idle_seconds))
                self._file.read()

    def change(self, limits: SetLimits) -> None:
        """Store new limits, which the watchdog reads too."""
        with self._lock:
            write_json(self._file.path, {**self._file.read(), **limits.as_stored()})
            self._file.read()

    @property
    def idle_for(self) -> float:
        """Seconds since the pool was last used."""
        last_use = self._use.look_at(self.root / "lease", self.root / "setup")
        return self._clock.now() - last_use

    def renew(self, idle_for: float = 0) -> None:
        """Record that the pool was used so many seconds ago, unless a later use is known."""
        if idle_for < self.idle_for - 0.5:
            self._use.at = max(self._use.at, self._clock.now() - idle_for)
            stamp = time.time() - idle_for
            with ignoring("renewing the lease", OSError):
                # Not `touch`, whose time a reader could see before it is set back.
                os.close(os.open(self.root / "lease", os.O_CREAT | os.O_WRONLY, 0o644))
                os.utime(self.root / "lease", (stamp, stamp))

    def note_ping(self) -> None:
        """Tell the watchdog of a launched node that its head is still there."""
        with ignoring("noting the head's ping", OSError):
            (self.root / "heard").touch()

    @property
    def ending(self) -> str | None:
        """Why the node has ended, if it has."""
        try:
            return (self.root / "ending").read_text()
        except FileNotFoundError:
            return self._ending

    @property
    def leaving(self) -> Failure | None:
        """The failure that jobs here end with, once the node is on its way out."""
        if reason := self.ending:
            return Failure(FailureKind.ENDED, f"ended, because {reason}")
        try:
            notice = (self.root / "notice").read_text()
        except FileNotFoundError:
            return None
        if notice == "maintenance":
            return Failure(FailureKind.PREEMPTED, "got a maintenance notice: the cloud stops it within the hour")
        return Failure(FailureKind.PREEMPTED, "got a spot notice: the cloud is taking it back")

    def enforce(self) -> None:
        """End a node that has no watchdog, if a limit says so. Its machine stays on."""
        with self._lock:
            limits, now = self._file.read(), self._clock.now()
            if reason := reason_to_end(limits, now, max(now - self.idle_for, limits["started"])):
                self.end(reason)

    def end(self, reason: str) -> None:
        """Take no more work. The first reason stays."""
        if not self.ending:
            try:
                write_whole(self.root / "ending", [reason.encode()])
            except OSError as error:
                log.warning("Could not store why the node ends: %s", error)
                self._ending = reason  # a full disk must not lift the limits

    def mark_saved(self) -> None:
        """Tell the watchdog that the node's disk can go."""
        (self.root / "saved").touch()
