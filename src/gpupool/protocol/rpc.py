"""The requests that an agent answers, each beside its answer. `node/handlers.py` says what it does for each.

An agent of an earlier release stays for as long as it has jobs, and refuses a key that it does not know. So in the
requests that follow, cancel and fetch jobs, a new field must default to None, and a new field of an answer needs a
default.
"""

from __future__ import annotations

from dataclasses import field

from gpupool.protocol.codec import encode, stored_as
from gpupool.protocol.events import Event
from gpupool.protocol.failures import Failure
from gpupool.protocol.nodes import LedgerEntry, LimitsStatus, MemberInfo, MemberStatus, NodeFacts, NodeSettings
from gpupool.protocol.records import Artifact, JobRecord
from gpupool.protocol.request import JobRequest, JobSecrets
from gpupool.protocol.scaling import AllocationStatus
from gpupool.protocol.tree import Layout
from gpupool.protocol.wire import Empty, Message, Rpc
from gpupool.util.frozen import frozen

# About the node itself.


@frozen()
class Upgrading(Message):
    """The agent is idle and of another release, so it leaves to make way for the client's."""

    leaving_for_upgrade: bool


@frozen()
class Hello(Rpc[NodeFacts | Upgrading]):
    """Give a node its settings, and ask what it has."""

    op = "hello"
    settings: NodeSettings
    program: str | None
    """The digest of the client's own copy of gpupool. With None, any agent stays."""
    revive: bool = field(metadata=stored_as("afresh"))
    """Bring back a node that was closed, or that a limit has ended while its machine stayed on."""


@frozen()
class GetLimits(Rpc[LimitsStatus]):
    """Read a node's limits."""

    op = "limits"
    in_use: bool = False
    """Count this moment as use."""


@frozen()
class SetLimits(Rpc[LimitsStatus]):
    """Change a node's limits. The fields are those of `LimitsStatus`."""

    op = "limits"
    deadline: float | None
    extension: float
    latest: float | None
    idle_seconds: float | None
    ledger: dict[str, LedgerEntry]

    @classmethod
    def keeping(cls, held: LimitsStatus) -> SetLimits:
        """The request that changes nothing of these limits."""
        return cls(held.deadline, held.extension, held.latest, held.idle_seconds, held.ledger)

    def as_stored(self) -> dict[str, object]:
        """The keys of `limits.json` that it sets."""
        return {key: value for key, value in encode(self).items() if key != "op"}


@frozen()
class YesOrNo(Message):
    """The answer to a question."""

    yes: bool


@frozen()
class CanReach(Rpc[YesOrNo]):
    """Ask whether the node can connect to a port."""

    op = "can_reach"
    host: str
    port: int


@frozen()
class MakeFolder(Rpc[Empty]):
    """Have a node make a folder, unless it is there."""

    op = "make_folder"
    path: str


@frozen()
class OpenTunnel(Rpc[Empty]):
    """Join the link to a port on a node's loopback. A head passes it on to the node that it has launched.

    After the answer, the sender writes one byte, and the link carries the port's bytes for good.
    """

    op = "open_tunnel"
    node: str
    port: int


@frozen()
class SetClosed(Rpc[Empty]):
    """Close a node to new jobs, or open it again."""

    op = "set_closed"
    closed: bool


@frozen()
class SaveNow(Rpc[YesOrNo]):
    """Save all that is due, since the node is about to go. Yes means that nothing would be lost with its disk."""

    op = "save"
    is_last: bool | None = None
    """The answer is no for as long as a part of a job runs there."""


@frozen()
class EndNode(Rpc[Empty]):
    """End the agent of a node whose machine stays on. Its jobs' folders stay."""

    op = "end"


@frozen()
class EventList(Message):
    """Events, oldest first."""

    events: list[Event]


@frozen()
class GetEvents(Rpc[EventList]):
    """Read the `last` of the events that a node has recorded, of one subject or of all."""

    op = "events"
    subject: str | None
    last: int


# From a client to a head, about its nodes.


@frozen()
class MemberList(Message):
    """A head's nodes."""

    members: list[MemberStatus]
    other_heads: list[str] = field(default_factory=list)
    """Those that still have jobs from a time when they were head."""


@frozen()
class UpdateMembers(Rpc[MemberList]):
    """Tell a head of nodes."""

    op = "enlist"
    keep_only: list[tuple[str, str]] | None = field(metadata=stored_as("roster"))
    """The name and id of each member that stays. None keeps all."""
    add: list[MemberInfo] = field(metadata=stored_as("arrivals"))


@frozen()
class AllocationList(Message):
    """What a pool that sizes itself holds or waits for."""

    allocations: list[AllocationStatus]
    problem: str | None = None
    """Why the head could not ask about them, the last time."""
    refusal: str | None = None
    """Why it waits before it asks for more, or has given up."""


@frozen()
class GetAllocations(Rpc[AllocationList]):
    """Ask such a pool's head what it knows. It asks nobody else."""

    op = "allocations"


@frozen()
class OccupiedSlots(Message):
    """The slots whose GPUs other programs are using, by node."""

    slots: dict[str, list[str]]


@frozen()
class SurveyPool(Rpc[OccupiedSlots]):
    """Have all of a head's nodes look at their GPUs now."""

    op = "survey_pool"


@frozen()
class JobIds(Message):
    """Jobs, by their ids."""

    jobs: list[str]


@frozen()
class ListActive(Rpc[JobIds]):
    """Ask for the jobs that are queued or running."""

    op = "list_active"


@frozen()
class FailStranded(Rpc[JobIds]):
    """End the queued jobs that the pool has become too small for. Only `up` asks, once all nodes are members."""

    op = "fail_stranded"


@frozen()
class AdoptJobs(Rpc[Empty]):
    """Take over from the bucket the retryable jobs of heads that are gone."""

    op = "adopt"
    absent: list[str]


# From a client, about jobs.


@frozen()
class JobUpdate(Message):
    """A job's record, or the next stretch of its log."""

    record: JobRecord | None = None
    offset: int | None = None
    """In the first update: where in the log the stretches start."""
    last: bool = False
    body: bytes = b""


@frozen()
class Accepted(Message):
    """The job is on the head's disk."""

    record: JobRecord


@frozen()
class Submit(Rpc[Accepted]):
    """Queue a job. Its snapshot and its files follow. Sending it twice does no harm, since the client chose the id."""

    op = "submit"
    job: str
    request: JobRequest
    secrets: JobSecrets
    name: str | None = None
    """Default: that of its program. This and the rest are for its record."""
    arguments: str | None = None
    user: str | None = None
    owner: str | None = None
    commit: str | None = None


@frozen()
class Follow(Rpc[JobUpdate]):
    """Ask for a job's updates until the `last`: with `wait`, until it is over."""

    op = "follow"
    job: str
    offset: int | None
    """Where in the log to start. None sends no log."""
    wait: bool
    resumed: tuple[float, int] | None
    """That of the record which the client has. If the job was resumed since, its log may have lost its end."""


@frozen()
class Cancel(Rpc[Empty]):
    """Begin to end a job."""

    op = "cancel"
    job: str


@frozen()
class JobDump(Message):
    """Where a job's ranks are, in words. Empty if it has none now."""

    text: str


@frozen()
class DumpJob(Rpc[JobDump]):
    """Ask where a job's ranks are."""

    op = "dump_job"
    job: str


@frozen()
class RecordList(Message):
    """The records that one or more nodes hold."""

    own: list[JobRecord]
    copies: list[JobRecord]
    """Of other heads' jobs."""
    corrupt: list[str] = field(default_factory=list)
    """An error for each record that cannot be read."""
    silent: list[str] = field(default_factory=list)
    """The members that did not answer."""
    unasked: list[str] = field(default_factory=list)
    """The heads that ping this node, so are alive, and whose records are not here."""


@frozen()
class GetNodeRecords(Rpc[RecordList]):
    """Ask for the records on this node, of one job or of all."""

    op = "known"
    job: str | None = None


@frozen()
class GetPoolRecords(Rpc[RecordList]):
    """Ask a head for the records on all its nodes, since any of them may have been head."""

    op = "records"
    job: str | None = None


@frozen()
class FilesSent(Message):
    """Follows the files of a folder."""

    layout: Layout | None = None
    missing: dict[str, str] = field(default_factory=dict)
    """What was not sent, each with the reason."""


@frozen()
class GetFiles(Rpc[FilesSent]):
    """Ask for one file of a job's folder, or for one of its folders."""

    op = "files"
    job: str
    name: str


@frozen()
class GetCode(Rpc[FilesSent]):
    """Ask for those of a snapshot's files that the node still has, by digest."""

    op = "code"
    digests: list[str]


@frozen()
class MarkFetched(Rpc[Empty]):
    """Let a head prune these of a job's."""

    op = "mark_fetched"
    job: str
    what: list[Artifact]


@frozen()
class KeptPartList(Message):
    """The parts of a job that a worker keeps."""

    parts: dict[str, dict[str, list[int]]]
    """For each part, the size and time of each file that the store has."""
    running: bool
    """A further part has not ended yet."""


@frozen()
class ListKeptParts(Rpc[KeptPartList]):
    """Ask a worker what it keeps of a job."""

    op = "kept"
    job: str


@frozen()
class GetKeptFiles(Rpc[FilesSent]):
    """Ask a worker for the output of a part that it keeps."""

    op = "kept_files"
    job: str
    part: str


@frozen()
class MarkKeptFetched(Rpc[Empty]):
    """Let a worker prune what it keeps of a job."""

    op = "mark_kept_fetched"
    job: str


# From a head to its nodes. Those that run a job are in `parts.py`.


@frozen()
class Pong(Message):
    """How a node is. `NodeFacts` explains the fields that it has too."""

    idle_for: float
    leaving: Failure | None
    launch_protocol: int | None = None
    closed: bool = False
    unfit: str | None = None
    gpu_notes: list[str] | None = None
    is_a_head: bool = False
    occupied: list[str] = field(default_factory=list)


@frozen()
class Ping(Rpc[Pong]):
    """Check on the node called `name`. Each side takes the shorter idle time, so one busy node keeps all of them."""

    op = "ping"
    name: str
    idle_for: float
    sender: str | None = None


@frozen()
class SurveyNode(Rpc[OccupiedSlots]):
    """Have a node look at its GPUs now."""

    op = "survey_node"


@frozen()
class Undrain(Rpc[Empty]):
    """Have a node that this symptom has drained take work again, unless its GPUs still show a fault."""

    op = "undrain"
    symptom: str


@frozen()
class KeepCopies(Rpc[Empty]):
    """Give a node its head's records, so that those jobs can be reported if the head is lost."""

    op = "keep_copies"
    records: list[JobRecord]


@frozen()
class NodeRoom(Message):
    """Whether a node could hold a job's data, and share its folders."""

    cache_bytes: int
    """The most that its cache could hold."""
    lacks: list[str]
    """Those of the folders that it does not have."""
    sharing_obstacle: str | None
    """Why it cannot mount another node's folder."""


@frozen()
class GetRoom(Rpc[NodeRoom]):
    """Ask a node for its room, and whether it has these `folders`."""

    op = "get_room"
    folders: list[str]
