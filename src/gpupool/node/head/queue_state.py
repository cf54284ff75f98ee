"""The queue's vocabulary: its state, the events that it hears of, and the actions that it asks for."""

from __future__ import annotations

import bisect
import dataclasses
from dataclasses import dataclass, field

from gpupool.node.head.allotment import NodeSlot, Slots
from gpupool.node.head.fleet import Fleet, RangeChanged, ScalingAction, ScalingEvent
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.nodes import SlotCounts
from gpupool.protocol.records import JobRecord, JobState
from gpupool.protocol.request import JobRequest, Shape


@dataclass(frozen=True)
class Demand:
    """What a job needs. Whatever keeps one job waiting keeps all the others with the same demand waiting too."""

    shape: Shape
    shares_gpus: bool = False
    """It may have GPUs that other programs are using."""
    is_service: bool = False
    seconds: float = 0
    """Its timeout, which must fit in what is left of an allocation."""


@dataclass(frozen=True)
class QueueEntry:
    """A job that is queued or running, as far as the queue knows it."""

    id: str
    submitted: float
    demand: Demand
    retries: int = 0
    retry_on_error: bool = False
    attempt: int = 1
    withdrawn: Failure | None = None
    not_before: float = 0
    is_held: bool = False
    """It waits for other jobs' output or for its environment, and until then stands in no line."""

    @classmethod
    def of(cls, record: JobRecord, request: JobRequest) -> QueueEntry:
        """The entry of a stored job."""
        demand = Demand(request.shape, request.runs_in_place, request.kind.is_service, request.timeout or 0)
        policy = record.retries, request.retry_on_error
        is_held = bool(request.awaited_jobs)
        return cls(record.id, record.submitted, demand, *policy, record.attempt, record.withdrawn, is_held=is_held)

    @property
    def turn(self) -> tuple[float, str]:
        """Its place in the queue, which it keeps through retries and restarts."""
        return self.submitted, self.id


@dataclass(frozen=True)
class QueueNode:
    """A node, as far as the queue knows it."""

    slots: SlotCounts
    is_available: bool | None = True
    """Whether it takes work. None until it has been pinged."""
    occupied: frozenset[str] = frozenset()
    """The slots whose GPUs other programs are using."""


# Events.


@dataclass(frozen=True)
class Submitted:
    """A client has sent a job."""

    job: QueueEntry


@dataclass(frozen=True)
class Resumed:
    """A job of an earlier agent was found. If it was running, `interrupted` is what ended that attempt."""

    job: QueueEntry
    interrupted: Failure | None


@dataclass(frozen=True)
class AttemptEnded:
    """None of an attempt's processes is left. With no `failure`, it has succeeded."""

    job: str
    failure: Failure | None
    fell_back: bool = False
    """It failed on the state that it started from, and the next attempt would get the one before."""
    has_advanced: bool = False
    """It has committed a state that differs from the one that it started from."""


@dataclass(frozen=True)
class Released:
    """What a held job has waited for is there."""

    job: str


@dataclass(frozen=True)
class Withdrawn:
    """A job is to end for good, as when it is cancelled."""

    job: str
    why: Failure


@dataclass(frozen=True)
class NodesChanged:
    """These are the pool's nodes now, the head first."""

    nodes: dict[str, QueueNode]


@dataclass(frozen=True)
class HeadChanged:
    """Whether the head takes new jobs, and whether it starts those that it has."""

    accepts_jobs: bool
    starts_jobs: bool


@dataclass(frozen=True)
class HeadEnded:
    """A limit or a `down` has ended the head's node."""

    why: Failure


@dataclass(frozen=True)
class PoolResized:
    """`up` has finished, so no node is still to come."""


@dataclass(frozen=True)
class Tick:
    """Time has passed, or the state has changed: see which jobs can start."""


QueueEvent = (
    Submitted
    | Resumed
    | Released
    | AttemptEnded
    | Withdrawn
    | NodesChanged
    | HeadChanged
    | HeadEnded
    | PoolResized
    | Tick
    | ScalingEvent
)

# Actions.


@dataclass(frozen=True)
class Enqueue:
    """Take a job in."""

    job: QueueEntry


@dataclass(frozen=True)
class Reject:
    """Refuse a job that was submitted."""

    job: str
    kind: FailureKind
    message: str


@dataclass(frozen=True)
class StartAttempt:
    """Run a job on these slots."""

    job: str
    slots: Slots


@dataclass(frozen=True)
class StopAttempt:
    """End a job's attempt, and let no other follow."""

    job: str
    why: Failure


@dataclass(frozen=True)
class Requeue:
    """Free a job's slots, and let it wait for its `attempt`."""

    job: str
    attempt: int
    cause: Failure
    not_before: float = 0
    is_free: bool = False
    """The job gets one more retry, for the one that this takes."""


@dataclass(frozen=True)
class Finish:
    """Free a job's slots, and record its end. No later action names the job."""

    job: str
    state: JobState
    failure: Failure | None


@dataclass(frozen=True)
class ExplainWait:
    """Tell a job what it waits for, if that is not only its turn."""

    job: str
    reason: str


Action = Enqueue | Reject | StartAttempt | StopAttempt | Requeue | Finish | ExplainWait | ScalingAction


@dataclass
class QueueState:
    """All that the queue knows. Only `apply` changes it, in place: a copy would cost as much as the queue is long."""

    nodes: dict[str, QueueNode] = field(default_factory=dict)
    accepts_jobs: bool = True
    starts_jobs: bool = True
    jobs: dict[str, QueueEntry] = field(default_factory=dict)
    waiting: dict[Demand, list[tuple[float, str]]] = field(default_factory=dict)
    """The turns of the queued jobs with each demand, in order. So deciding reads a few jobs, however many wait."""
    running: dict[str, Slots] = field(default_factory=dict)
    taken: set[NodeSlot] = field(default_factory=set)
    explained: dict[str, str] = field(default_factory=dict)
    """The reason that each job was last given for its wait."""
    fleet: Fleet | None = None
    """Set if the pool sizes itself. Its head is then not among `nodes`."""

    def apply(self, change: QueueEvent | Action) -> None:
        """Take note of an action, or of an event that reports a fact."""
        match change:
            case NodesChanged(nodes):
                self.nodes = nodes
            case HeadChanged(accepts_jobs, starts_jobs):
                self.accepts_jobs = accepts_jobs
                self.starts_jobs = starts_jobs
            case Released(job) if job in self.jobs and self.jobs[job].is_held:
                self._line_up(dataclasses.replace(self.jobs[job], is_held=False))
            case Enqueue(entry):
                self._line_up(entry)
            case StartAttempt(job, slots):
                self._release(job)
                self.running[job] = slots
                self.taken |= node_slots(slots)
            case StopAttempt(job, why):
                self.jobs[job] = dataclasses.replace(self.jobs[job], withdrawn=why)
            case Requeue(job, attempt, _, not_before, is_free):
                self._release(job)
                retries = self.jobs[job].retries + is_free
                self._line_up(
                    dataclasses.replace(self.jobs[job], attempt=attempt, retries=retries, not_before=not_before)
                )
            case Finish(job):
                self._release(job)
                del self.jobs[job]
                self.explained.pop(job, None)
            case ExplainWait(job, reason):
                self.explained[job] = reason
            case RangeChanged(scaling):
                self.fleet = self.fleet or Fleet(scaling)
        if self.fleet and isinstance(change, ScalingEvent | ScalingAction):
            self.fleet.apply(change)

    def _line_up(self, entry: QueueEntry) -> None:
        self.jobs[entry.id] = entry
        if not entry.is_held:
            bisect.insort(self.waiting.setdefault(entry.demand, []), entry.turn)

    def _release(self, job: str) -> None:
        """Take a job off its slots, or out of its line."""
        if job in self.running:
            self.taken -= node_slots(self.running.pop(job))
            return
        entry = self.jobs[job]
        if entry.is_held:
            return
        line = self.waiting[entry.demand]
        del line[bisect.bisect_left(line, entry.turn)]
        if not line:
            del self.waiting[entry.demand]


def node_slots(slots: Slots) -> set[NodeSlot]:
    """The same slots, as pairs."""
    return {(node, slot) for node, names in slots.items() for slot in names}
