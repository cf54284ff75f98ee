"""Slurm's commands, and what they print. The head runs them itself, and a client through a login."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

from gpupool.clouds.slurm.wording import refusal
from gpupool.node.head.scaling.allocator import AllocatorError

log = logging.getLogger(__name__)

COMMAND_SECONDS = 120
# The user's own settings would change what the commands print, or which jobs they list or cancel.
_PLAIN = (
    'for name in "${!SQUEUE_@}" "${!SINFO_@}" "${!SCANCEL_@}"; do unset "$name"; done; '
    'LC_MESSAGES=C SLURM_TIME_FORMAT=%s exec "$@"'
)
_AS_USER = 'exec "$@" --user="$(id -un)"'

Run = Callable[[list[str], str], tuple[int, str, str]]
"""Runs a command with this input. Gives its exit code, its output and its errors."""


@dataclass(frozen=True)
class SlurmJob:
    """One of the user's jobs that has not left the queue."""

    id: str
    state: str
    time_limit: float | None
    seconds_left: float | None
    starts_at: float | None
    reason: str
    name: str


@dataclass(frozen=True)
class SlurmNode:
    """A machine, in one of its partitions."""

    partition: str
    name: str
    gpus: dict[str, int]
    """By type, which is empty where the cluster names none."""
    cpus: int
    memory_mib: int
    longest_limit: float | None


@dataclass(frozen=True)
class Estimate:
    """What Slurm would do with a job."""

    starts_at: float | None
    cpus: int | None
    """On all its nodes together."""


def seconds_in(text: str) -> float | None:
    """The seconds of Slurm's [DAYS-][HOURS:]MINUTES:SECONDS. None for a word such as UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def gpus_in(gres: str) -> dict[str, int]:
    """The GPUs by type in a node's resources, such as `gpu:a100:4(S:0-1),shard:8`."""
    found: dict[str, int] = {}
    for resource in re.sub(r"\([^)]*\)", "", gres).split(","):
        if match := re.fullmatch(r"gpu:(?:([^:]+):)?(?:no_consume:)?(\d+)", resource.strip()):
            found[match[1] or ""] = found.get(match[1] or "", 0) + int(match[2])
    return found


def _number(text: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", text)) else 0


class Slurm:
    """A cluster, as one user sees it. Each method makes one request of its controller, and may raise AllocatorError."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def _call(self, *command: str, text: str = "") -> tuple[str, str]:
        log.debug("Running %s", command)
        code, output, errors = self._run(["bash", "-c", _PLAIN, "bash", *command], text)
        if code:
            raise refusal(errors or output)
        return output, errors

    def _as_user(self, *command: str) -> str:
        return self._call("bash", "-c", _AS_USER, "bash", *command)[0]

    def submit(self, arguments: list[str], script: str) -> None:
        """Put a batch job in the queue."""
        self._call("sbatch", *arguments, text=script)

    def estimate(self, arguments: list[str]) -> Estimate:
        """Have a batch job checked, and not submitted."""
        said = "".join(self._call("sbatch", "--test-only", *arguments, text="#!/bin/sh\n"))
        match = re.search(r"to start at (\d+) .*?(\d+) processors", said)
        return Estimate(float(match[1]), int(match[2])) if match else Estimate(None, None)

    def jobs(self, name_start: str) -> list[SlurmJob]:
        """The user's jobs whose names start so."""
        jobs = []
        # The reason is last, since it may hold anything.
        for line in self._as_user("squeue", "--noheader", "--all", "--format=%i|%T|%l|%L|%S|%j|%r").splitlines():
            fields = line.split("|", 6)
            if len(fields) == 7 and fields[5].startswith(name_start):
                job, state, limit, left, start, name, reason = fields
                starts_at = float(start) if start.isdecimal() else None
                jobs.append(SlurmJob(job, state, seconds_in(limit), seconds_in(left), starts_at, reason, name))
        return jobs

    def cancel(self, name: str) -> None:
        """Cancel the user's job of this name, if there is one."""
        self._as_user("scancel", "--quiet", f"--name={name}")

    def nodes(self) -> list[SlurmNode]:
        """Every machine, once for each of its partitions."""
        found = []
        for line in self._call("sinfo", "--noheader", "--all", "--Node", "--format=%P|%N|%G|%c|%m|%l")[0].splitlines():
            if len(fields := line.strip().split("|")) == 6:
                partition, name, gres, cpus, memory, limit = fields
                sizes = gpus_in(gres), _number(cpus), _number(memory), seconds_in(limit)
                found.append(SlurmNode(partition.removesuffix("*"), name, *sizes))
        if not found:
            raise AllocatorError("Slurm lists no nodes. Check that `sinfo` shows some there.", is_final=True)
        return found
