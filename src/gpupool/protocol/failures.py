"""Why a job failed, or why an agent refused a request."""

from __future__ import annotations

import errno
import traceback

from gpupool.errors import GpuPoolError
from gpupool.protocol.codec import StrEnum
from gpupool.util.frozen import frozen


class FailureKind(StrEnum):
    """The causes that code tells apart. The values are stored in jobs' records."""

    RAISED = "raised"
    """A rank raised an exception."""
    EXITED = "exited"
    """A rank called `sys.exit`, or its program ended with a code."""
    DIED = "died"
    """A rank ended with no report, as by a signal."""
    TIMEOUT = "timeout"
    HUNG = "hung"
    """It made no progress for its `hang_timeout`."""
    CANCELLED = "cancelled"
    NODE = "node"
    """A node was lost or restarted, or its GPUs failed."""
    FOLLOWED = "followed"
    """The same GPU fault has met the job on several nodes. No retry follows, which would drain another."""
    PREEMPTED = "preempted"
    """A cloud or a scheduler is taking a node back."""
    ENDED = "ended"
    """A limit or a `down` ended a node."""
    SETUP = "setup"
    """A node could not do its own work for the job, such as building its environment."""
    DATA = "data"
    """A source of the job's data is missing, denied or too large."""
    DAMAGED = "damaged"
    """The state that a retry was to start from cannot be read."""
    TOO_LARGE = "misfit"
    """The nodes that work are too few for the job."""
    BUSY = "busy"
    """A node's slots were in use after all. The job goes back into the queue."""
    CLOSED = "closed"
    """The node takes no new job, because it is about to be removed."""
    UNKNOWN_JOB = "unknown"


NODE_FAULTS = (FailureKind.NODE, FailureKind.PREEMPTED)
"""What `retries` covers, besides a hang."""
JOB_FAULTS = (FailureKind.RAISED, FailureKind.EXITED, FailureKind.DIED)
"""What `retry_on_error` adds."""

CLOSED_MESSAGE = "takes no new job, because a `down` or `up` is removing it. If that was cut short, run it again"


@frozen()
class Failure:
    """What ended an attempt. `message` goes on from its subject, the rank or the node: "was killed by SIGSEGV"."""

    kind: FailureKind
    message: str
    node: str | None = None
    rank: int | None = None
    exit_code: int | None = None
    traceback: str | None = None
    at: float | None = None
    """When the exception was raised, by the rank's clock."""

    @property
    def subject(self) -> str:
        """Who `message` speaks of."""
        who = f"node {self.node}" if self.node else "it"
        return who if self.rank is None else f"rank {self.rank} on {who}"

    @property
    def was_killed(self) -> bool:
        """Whether a signal ended the rank, or the program that it ran."""
        return (self.exit_code or 0) > 128


NOTICE = Failure(FailureKind.PREEMPTED, "got notice that its allocation is cancelled or preempted")
"""What SIGTERM means on a launched node."""


class Refused(Exception):
    """An agent said no. `kind` is for code, and the text for people."""

    def __init__(self, text: str, kind: FailureKind = FailureKind.NODE) -> None:
        super().__init__(text)
        self.kind = kind


def failure_of(error: Exception, node: str | None = None) -> Failure:
    """The failure of a node that met an error in its own work."""
    if isinstance(error, Refused):
        return Failure(error.kind, str(error), node)
    if isinstance(error, GpuPoolError):
        message = str(error)
    elif not isinstance(error, OSError):
        message = "met a fault in gpupool:\n" + "".join(traceback.format_exception(error))
    elif error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "has a full disk. Free some space, or raise the pool's `disk`"
    else:
        message = f"failed: {error}"
    return Failure(FailureKind.SETUP, message, node)


def no_such_job(job: str) -> Refused:
    """The refusal of a job's id that names none."""
    return Refused(f"There is no job {job!r}. `gpupool jobs` lists them.", FailureKind.UNKNOWN_JOB)
