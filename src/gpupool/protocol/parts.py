"""The messages that run one node's part of a job. Orders go down this chain, and reports come up it:

head -> worker -> supervisor -> rank
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gpupool.protocol.failures import Failure
from gpupool.protocol.records import GpuSample
from gpupool.protocol.request import JobRequest, JobSecrets
from gpupool.protocol.tree import Layout
from gpupool.protocol.wire import Empty, Message, Rpc

# Orders.


@dataclass(frozen=True)
class PartOver(Message):
    """A part's last message: none of its processes is left."""

    op = "part_over"
    kept: bool
    """The worker keeps files that the head lacks."""


@dataclass(frozen=True, kw_only=True)
class RunPart(Rpc[PartOver]):
    """Run one node's share of an attempt. The worker answers `Claimed`, takes the job's files, and then reports."""

    op = "run_part"
    job: str
    attempt: int
    head: str
    request: JobRequest
    secrets: JobSecrets
    token: str = field(repr=False)
    """A secret of this attempt, which only its nodes know."""
    slots: list[str]
    node_rank: int
    ranks: list[int]
    """How many ranks each of the attempt's nodes has."""
    hosts: list[str]
    more_jobs: bool
    """Other jobs are in the queue, so a supervisor is worth keeping."""


@dataclass(frozen=True)
class InputsSent(Message):
    """Follows the call and the output of earlier attempts."""

    layout: Layout


@dataclass(frozen=True)
class Go(Message):
    """Start the ranks, since every node is ready. They meet at `port` on the first node."""

    op = "go"
    port: int


@dataclass(frozen=True)
class Stop(Message):
    """End the ranks."""

    op = "stop"
    grace: float
    """Seconds between SIGTERM and SIGKILL."""
    with_stacks: bool = False
    """First report where each rank is."""
    succeeded: bool = False


@dataclass(frozen=True)
class OrderPart(Rpc[Empty]):
    """Pass an order to the part with this token, so that a late one never reaches the job's next attempt."""

    op = "order_part"
    token: str = field(repr=False)
    order: Go | Stop


# Reports.


@dataclass(frozen=True)
class Claimed(Message):
    """The worker has set the part's slots aside."""

    op = "claimed"


@dataclass(frozen=True)
class Ready(Message):
    """The supervisor can start its ranks. Only the first node's has a `port`."""

    op = "ready"
    port: int


@dataclass(frozen=True)
class RankStarted(Message):
    """A rank tells its supervisor which process it is."""

    op = "rank_started"
    pid: int


@dataclass(frozen=True)
class Done(Message):
    """From a rank: it has succeeded. From a supervisor: all its ranks have."""

    op = "done"


@dataclass(frozen=True)
class Failed(Message):
    """A rank or a node has failed."""

    op = "failed"
    failure: Failure
    exception: str | None = None
    """The pickled exception, in base64."""
    is_secondary: bool = False
    """The rank only lost its connection to another, whose own failure is the likely cause."""


@dataclass(frozen=True)
class Log(Message):
    """Entries for the job's log."""

    op = "log"
    body: bytes = b""


@dataclass(frozen=True)
class Usage(Message):
    """One reading of the node."""

    op = "usage"
    cpu: float
    gpus: list[GpuSample]


@dataclass(frozen=True)
class Stacks(Message):
    """Where each rank was, by its number."""

    op = "stacks"
    by_rank: dict[str, str]


@dataclass(frozen=True)
class RanksGone(Message):
    """A supervisor's last message."""

    op = "ranks_gone"
    graceful: bool
    """A rank ended by itself after SIGTERM."""
    forced: bool
    """A rank had to be killed."""


@dataclass(frozen=True)
class Heartbeat(Message):
    """The worker is alive. It ends the part if the head does not answer."""

    op = "heartbeat"


SUPERVISOR_REPORTS = (Log, Ready, Done, Failed, Usage, Stacks)
"""What a worker passes on from its supervisor to the head."""

# A worker's copying of its files to the head.


@dataclass(frozen=True)
class SendingFiles(Message):
    """Files follow. The head answers `FilesStored`."""

    op = "sending_files"
    layout: Layout


@dataclass(frozen=True)
class FilesStored(Message):
    """The files that are safe on the head's disk, and whether a fault kept others from it."""

    names: list[str]
    failed: bool


@dataclass(frozen=True)
class Synced(Message):
    """One round of copying is over."""

    op = "synced"
    deleted: list[str]
    missing: dict[str, str]
    """What could not be copied, each with the reason."""


@dataclass(frozen=True)
class Finishing(Message):
    """The worker asks to make its last copy. The head answers `LastCopy`."""

    op = "finishing"


@dataclass(frozen=True)
class LastCopy(Message):
    """Whether a worker's last copy has to `wait`, and else the files that it must send `again`."""

    wait: bool
    again: list[str]
