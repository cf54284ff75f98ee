"""A job's record: its state and what it has used. The head stores it as `record.json`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import field
from pathlib import Path

from gpupool.protocol.codec import BadData, StrEnum, decode
from gpupool.protocol.failures import Failure, Refused
from gpupool.protocol.request import JobKind
from gpupool.util.files import Corrupt
from gpupool.util.frozen import frozen

RECORD_FORMAT = 2
"""In format 1, all of a job's output lies in its folder `output`. In format 2, its nodes' manifests name it."""


class JobState(StrEnum):
    """Where a job stands."""

    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"
    """Its head went, and it could not run again."""
    UNKNOWN = "unknown"
    """Its head cannot be asked. Only a client says so, and it is never stored."""

    @property
    def is_active(self) -> bool:
        """Whether it is queued or running."""
        return self in (JobState.QUEUED, JobState.RUNNING)

    @property
    def is_headless(self) -> bool:
        """Whether its head may yet come back, or another take it over."""
        return self in (JobState.LOST, JobState.UNKNOWN)


class Artifact(StrEnum):
    """What a job leaves, and what is kept until it has been fetched."""

    RESULT = "result"
    OUTPUT = "output"


@frozen()
class GpuSample:
    """One reading of one GPU."""

    index: int
    use: float
    """Per cent."""
    memory: int
    """In bytes, as is the total."""
    memory_total: int


@frozen()
class HostMemory:
    """One reading of a machine's own memory, in bytes."""

    used: int
    total: int


@frozen()
class UsageSample:
    """One reading of one node. A job's `usage.jsonl` has one on each line."""

    node: str
    at: float
    cpu: float
    """Per cent of the whole machine."""
    gpus: list[GpuSample]
    memory: HostMemory | None = None


@frozen()
class UsageSummary:
    """A job's latest reading on each node, and its mean use of its GPUs in per cent."""

    now: dict[str, UsageSample] = field(default_factory=dict)
    mean_gpu: float | None = None


@frozen()
class SlowRank:
    """A rank that the others keep waiting for."""

    rank: int
    node: str
    share: float
    """Of their time."""


@frozen()
class Pause:
    """One of a rank's processes, which has stopped in the debugger."""

    rank: int
    node: str
    pid: int
    socket: str
    """The name of its terminal. Each stop has a new one."""


@frozen(kw_only=True)
class AttemptRecord:
    """One attempt of a job. Times are in seconds since the epoch."""

    number: int
    nodes: list[str]
    usd_per_hour: float | None
    started: float
    """When it got its slots."""
    ranks_started: float | None = None
    committed: float | None = None
    """When it last committed new work, from which a retry could go on."""
    ended: float | None = None
    cause: str | None = None
    """What ended it, unless it succeeded."""


@frozen(kw_only=True)
class JobRecord:
    """What is known of a job at one moment. Times are in seconds since the epoch. A new field needs a default."""

    format: int = RECORD_FORMAT
    id: str
    name: str
    arguments: str | None = None
    """Its command line or its call's arguments, shortened, and with no secret."""
    user: str | None = None
    """Who submitted it, such as `ada@laptop`."""
    owner: str | None = None
    """The tag by which that user's own commands know it, from `util/owner.py`."""
    commit: str | None = None
    """The git commit of its code. It ends in `-dirty` if tracked files had changed."""
    kind: JobKind
    service: bool
    state: JobState
    error: Failure | None
    withdrawn: Failure | None = None
    """Why it is being stopped for good. It is stored, so that the next agent does not retry the job."""
    waiting: str | None = None
    """What it waits for, while it is queued. Only its head's answers say."""

    pool: str
    head: str
    nodes: list[str]
    """Those of its latest attempt, in the order of their ranks."""
    gpus: int
    ranks: int
    attempt: int
    retries: int
    python: str | None
    """The version that pickled its call and its results. None for a command."""
    snapshot: str | None

    submitted: float
    started: float | None
    ended: float | None
    resumed: tuple[float, int] | None
    """When another agent last took it up, and how long its log was then."""
    saved: float | None = None
    """When its copy in the bucket was made. Only that copy says."""
    seconds: float
    """How long its finished attempts ran."""
    usd_per_hour: float | None
    usage: UsageSummary
    attempts: list[AttemptRecord] = field(default_factory=list)
    slow_ranks: list[SlowRank] = field(default_factory=list)
    """Those of its latest attempt."""
    seems_hung: bool = False
    """It is running, has no `hang_timeout`, and has long made no progress."""
    pauses: list[Pause] = field(default_factory=list)
    log_tail: int = 0
    """Where an entry starts near the end of its log."""

    unfetched: list[Artifact]
    kept_on: list[str] = field(default_factory=list)
    """The nodes that may hold files of it which its store lacks."""
    unsaved_on: list[str] = field(default_factory=list)
    """Those of them that may hold files of its latest attempt."""
    has_saved: bool = False
    """Its nodes may have saved output in its store."""
    output_in_place: bool = False
    """The head's own ranks write straight into its folder `output`, and save nothing."""

    def after_fetching(self, fetched: Collection[Artifact]) -> JobRecord:
        """The same record, with these no longer waiting to be fetched."""
        return dataclasses.replace(self, unfetched=[each for each in self.unfetched if each not in fetched])

    @property
    def login(self) -> str | None:
        """Its user's name, without the machine's."""
        return self.user and self.user.rpartition("@")[0]

    def workers_with_files(self) -> list[str]:
        """`kept_on`, for a job whose head went in the middle of an attempt."""
        return sorted({*self.kept_on, *({*self.nodes} - {self.head})})


def load_record(stored: object, place: Path | str) -> JobRecord | None:
    """The record in the JSON that was read from `place`, if there was any. Raises Corrupt."""
    if stored is None:
        return None
    version = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > RECORD_FORMAT:
        raise Refused(f"The record {place} has format {version}, from a newer gpupool. Upgrade gpupool.")
    try:
        return decode(JobRecord, stored)
    except BadData:
        raise Corrupt(place) from None
