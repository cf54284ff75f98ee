"""What has happened to a stack's nodes and jobs, as `gpupool events` shows it."""

from __future__ import annotations

from gpupool.protocol.codec import StrEnum
from gpupool.util.frozen import frozen

EVENT_FORMAT = 1


class EventKind(StrEnum):
    """What can happen. The first nine happen to nodes, and the others to jobs."""

    AGENT_STARTED = "agent started"
    AVAILABLE = "available"
    UNAVAILABLE = "unavailable"
    GPU = "gpu"
    """NVML has shown something that does not keep the node from taking work."""
    REMOVED = "removed"
    LEAVING = "leaving"
    REQUESTED = "requested"
    REFUSED = "refused"
    RELEASED = "released"

    QUEUED = "queued"
    WAITING = "waiting"
    STARTED = "started"
    SLOW = "slow"
    STALLED = "stalled"
    RETRYING = "retrying"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"


@frozen()
class Event:
    """One line of a node's `events.jsonl`."""

    at: float
    kind: EventKind
    subject: str
    """A node's name, or a job's id."""
    detail: str
    """Why, or with what."""
    format: int = EVENT_FORMAT
