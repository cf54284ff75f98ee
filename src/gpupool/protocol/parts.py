"""The messages that run one node's part of a job. Orders go down this chain, and reports come up it:

head -> worker -> supervisor -> rank
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gpupool.protocol.dumps import RankDump, RankProgress
from gpupool.protocol.failures import Failure
from gpupool.protocol.records import GpuSample, HostMemory
from gpupool.protocol.request import JobRequest, JobSecrets
from gpupool.protocol.stored import Place
from gpupool.protocol.wire import Empty, Message, Rpc

# Orders.


@dataclass(frozen=True)
class PartOver(Message):
    """A part's last message: none of its processes is left."""

    op = "part_over"
    kept: bool
    """The worker keeps files that the store lacks."""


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
    store: Place
    """The job's folder, in the bucket or else on the head."""
    in_place: bool
    """This part writes straight into that folder, and saves nothing."""
    resume_from: list[str]
    """The manifests of the state that the attempt starts from."""
    first_node: Place | None
    """The node whose folders all the others share, if they do."""

    @property
    def shares_folders(self) -> bool:
        """Whether the job has several nodes, and they have one working folder and one output folder."""
        return self.first_node is not None


@dataclass(frozen=True)
class Go(Message):
    """Start the ranks, since every node is ready. They meet at `port` on the first node."""

    op = "go"
    port: int
    takes_spare: bool = False
    """Every node has offered the same spare Ray cluster."""


@dataclass(frozen=True)
class Stop(Message):
    """End the ranks."""

    op = "stop"
    grace: float
    """Seconds between SIGTERM and SIGKILL."""
    succeeded: bool = False


@dataclass(frozen=True)
class Commit(Message):
    """Save the part's files as they are now, as its share of a state. It answers `Committed`."""

    op = "commit"
    number: int
    even_if_busy: bool
    """Otherwise a part whose files are changing declines."""
    is_called_for: bool
    """All ranks are waiting for it in `gp.runtime.commit()`."""


@dataclass(frozen=True)
class CommitOver(Message):
    """A state has been stored, unless there is a `problem`."""

    op = "commit_over"
    number: int
    problem: str | None
    keep: list[str]
    """The part's manifests that are in a state that is kept."""
    is_called_for: bool


@dataclass(frozen=True)
class Attended(Message):
    """Someone is at a terminal of the job's."""

    op = "attended"


Order = Go | Stop | Commit | CommitOver | Attended


@dataclass(frozen=True)
class OrderPart(Rpc[Empty]):
    """Pass an order to the part with this token, so that a late one never reaches the job's next attempt."""

    op = "order_part"
    token: str = field(repr=False)
    order: Order


@dataclass(frozen=True)
class Dump(Message):
    """From a worker to its supervisor: report where each rank is."""

    op = "dump"


@dataclass(frozen=True)
class StartShell(Message):
    """From a worker to its supervisor: start a shell, which connects to the socket at this path."""

    op = "start_shell"
    socket: str


@dataclass(frozen=True)
class Dumped(Message):
    """Where each of a node's ranks is."""

    op = "dumped"
    ranks: list[RankDump]


@dataclass(frozen=True)
class DumpPart(Rpc[Dumped]):
    """Ask where the ranks of the part with this token are. There are none before they start, or once they are gone."""

    op = "dump_part"
    token: str = field(repr=False)
    keep: bool
    """Put it in the job's output too."""


@dataclass(frozen=True)
class SpareStarted(Message):
    """A node is starting its share of a spare Ray cluster, whose head listens at `port`."""

    op = "spare_started"
    port: int


@dataclass(frozen=True)
class StartSpare(Rpc[SpareStarted]):
    """Start an unused Ray node like that of the part which has just ended, and had the token `after`."""

    op = "start_spare"
    after: str = field(repr=False)
    token: str = field(repr=False)
    """Ray's token for the new cluster."""
    port: int
    """0 for the first node, which chooses it."""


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
    spare: str | None = None
    """The name of a spare Ray cluster that fits the job, whose node here is up."""


@dataclass(frozen=True)
class RankStarted(Message):
    """A rank tells its supervisor which process it is."""

    op = "rank_started"
    pid: int


@dataclass(frozen=True)
class Paused(Message):
    """A process has stopped in the debugger. `Pause` explains the fields, and the supervisor fills in the rank."""

    op = "paused"
    socket: str
    pid: int
    rank: int = 0


@dataclass(frozen=True)
class Unpaused(Message):
    """That process goes on."""

    op = "unpaused"
    socket: str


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
    is_gpu_fault: bool = False
    symptom: str | None = None
    """What NVML has shown of the job's own GPU, such as "Xid 79"."""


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
    memory: HostMemory | None = None
    has_progressed: bool = False
    """Since the last reading, a rank has finished a collective, printed or written a file."""
    ranks: list[RankProgress] = field(default_factory=list)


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
    is_quiet: bool = False
    """None of its files has changed for some seconds, logs aside."""
    has_news: bool = False
    """It has changes that are in no state yet."""
    has_written: bool = False
    """It has changed a file in this attempt, logs aside."""
    calls: int = 0
    """How often all its ranks have called `gp.runtime.commit()`."""
    is_done: bool = False
    """All its ranks have succeeded."""


SUPERVISOR_REPORTS = (Log, Ready, Done, Failed, Usage, Paused, Unpaused)
"""What a worker passes on from its supervisor to the head."""

# A worker's reports on saving. The files themselves go straight to the store.


@dataclass(frozen=True)
class PartState:
    """One part's share of a state."""

    manifest: str | None = None
    """None if it has no files."""
    fingerprint: str = ""
    """Of its files' names and contents, logs aside."""
    written_bytes: int = 0
    """How much it has written in this attempt so far, logs aside."""


@dataclass(frozen=True)
class Committed(Message):
    """A part's answer to `Commit`: its `state`, or else the `problem`."""

    op = "committed"
    number: int
    state: PartState | None
    problem: str | None = None


@dataclass(frozen=True)
class HasOutput(Message):
    """The part has put something in the store."""

    op = "has_output"


@dataclass(frozen=True)
class LastSave(Message):
    """A part's processes are gone, and all its files are whole and in the store."""

    op = "last_save"
    state: PartState
    was_quiet: bool
    """Its files had not changed for some seconds."""
    ended_by_itself: bool
    """No signal ended a rank of it."""
    wrote_after_stop: bool


@dataclass(frozen=True)
class SendingResults(Message):
    """The ranks' pickled results follow."""

    op = "sending_results"
