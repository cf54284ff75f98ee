"""Sees from outside whether a node's ranks get on: through their pulses, their output and their writes to a disk."""

from __future__ import annotations

import collections
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpupool.node.job.instruments import LOOKS_A_PULSE
from gpupool.node.job.plan import LaunchPlan
from gpupool.node.job.processes import descendants, load_psutil
from gpupool.protocol.dumps import Activity, RankProgress
from gpupool.protocol.request import Launcher
from gpupool.util.log import ignoring

if TYPE_CHECKING:
    import psutil

# A rank whose last pulse is older holds the interpreter's lock, which none does while it waits in a collective.
FRESH_SECONDS = 4


@dataclass
class _Pulses:
    """What one rank's pulses have said."""

    begun: int | None = None
    is_waiting: bool = False
    at: float = 0
    looks: int = 0
    waits: int = 0


def processes_of_rank(local: int, pids: Mapping[int, int], over: Mapping[int, Activity]) -> list[psutil.Process]:
    """A rank's process and its descendants, the oldest generation first. Empty unless it runs, and they can be read."""
    if local not in pids or local in over:
        return []
    pid, family = pids[local], []
    with ignoring("listing a rank's processes", Exception):
        for member in (pid, *descendants(of=pid)):
            with ignoring("looking at a process that has just ended", load_psutil().NoSuchProcess):
                family.append(load_psutil().Process(member))
    return family


def is_stopped(process: psutil.Process) -> bool:
    """Whether a signal such as SIGSTOP has stopped it."""
    with ignoring("reading the state of a process", Exception):
        return bool(process.status() == "stopped")
    return False


class ProgressWatch:
    """Gathers the signs of progress between two readings."""

    def __init__(self, plan: LaunchPlan) -> None:
        self._plan = plan
        self._pulses: dict[int, _Pulses] = collections.defaultdict(_Pulses)
        self._written_bytes: dict[int, int] = {}
        self._has_progressed = False

    def on_output(self) -> None:
        """Note that a rank has printed something."""
        self._has_progressed = True

    def on_pulses(self, data: bytes) -> None:
        """Take the lines that `instruments` has written. Each is one write, so none is ever split."""
        for line in data.splitlines():
            if not line:
                self._has_progressed = True
                continue
            local, begun, has_moved, is_waiting, waits = map(int, line.split())
            pulses = self._pulses[local]
            pulses.begun, pulses.is_waiting, pulses.at = begun, bool(is_waiting), time.monotonic()
            pulses.looks += LOOKS_A_PULSE
            pulses.waits += waits
            self._has_progressed |= bool(has_moved)

    def read(self, pids: Mapping[int, int], over: Mapping[int, Activity]) -> tuple[bool, list[RankProgress]]:
        """Whether there was progress since the last reading, and how each rank is. Both mappings go by local rank."""
        ranks = []
        for local in range(self._plan.local_ranks):
            family = processes_of_rank(local, pids, over)
            ranks.append(self.of_rank(local, family, over))
            self._pulses[local].looks = self._pulses[local].waits = 0
            # Ray's own processes write their logs whatever the job does.
            self._note_writes(local, family[:1] if self._plan.launcher is Launcher.RAY else family)
        has_progressed, self._has_progressed = self._has_progressed, False
        return has_progressed, ranks

    def of_rank(self, local: int, family: list[psutil.Process], over: Mapping[int, Activity]) -> RankProgress:
        """How one rank is, whose processes are `family`."""
        pulses = self._pulses[local]
        if local in over:
            activity = over[local]
        elif any(map(is_stopped, family)):
            activity = Activity.STOPPED
        elif pulses.is_waiting and time.monotonic() - pulses.at < FRESH_SECONDS:
            activity = Activity.WAITING
        else:
            activity = Activity.RUNNING
        return RankProgress(self._plan.first_rank + local, activity, pulses.begun, pulses.looks, pulses.waits)

    def _note_writes(self, local: int, family: list[psutil.Process]) -> None:
        written = 0
        for process in family:
            # macOS does not count them. The worker sees the job's own folders anyway.
            with ignoring("reading how much a process has written", Exception):
                written += process.io_counters().write_bytes
        self._has_progressed |= written > self._written_bytes.get(local, 0)
        self._written_bytes[local] = written
