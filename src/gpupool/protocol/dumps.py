"""What can be seen of a running rank: whether it gets on, and where its Python code is."""

from __future__ import annotations

from dataclasses import field

from gpupool.protocol.codec import StrEnum
from gpupool.util.frozen import frozen


class Activity(StrEnum):
    """What a rank is doing."""

    RUNNING = "running"
    """Anything else, a sleep or a deadlock of its own too."""
    WAITING = "waiting in a collective"
    STOPPED = "stopped by a signal"
    FINISHED = "finished"
    FAILED = "failed"


@frozen()
class RankProgress:
    """One reading of a rank."""

    rank: int
    activity: Activity
    collectives: int | None = None
    """How many it has begun. None while it has no process group."""
    looks: int = 0
    """How often it was looked at since the last reading."""
    waits: int = 0
    """How many of those looks found it waiting in a collective."""


@frozen()
class Frame:
    """One call in a thread's stack."""

    file: str
    line: int
    function: str
    is_own: bool
    """It is in the user's code, and not in Python or an installed package."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


Thread = list[Frame]
"""A thread's calls, the innermost first."""


def own_line(thread: Thread) -> Frame | None:
    """The innermost call that is in the user's code."""
    return next((frame for frame in thread if frame.is_own), None)


@frozen()
class RankDump:
    """Where a rank is."""

    progress: RankProgress
    threads: list[Thread] = field(default_factory=list)
    """The main thread first. There are none if it is over, or did not answer."""
    children: list[Thread] = field(default_factory=list)
    """The main threads of the processes that it has started and that run the user's code, as a DataLoader's do."""

    @property
    def line(self) -> Frame | None:
        """Where its main thread is: in the user's code, if any of that is on the stack."""
        main = self.threads[0] if self.threads else []
        return own_line(main) or next(iter(main), None)

    def as_text(self) -> str:
        """Its stacks, in the form of Python's tracebacks."""
        titled = [("Main thread", thread) for thread in self.threads[:1]]
        titled += [("Another thread", thread) for thread in self.threads[1:]]
        titled += [("A child process", thread) for thread in self.children]
        blocks = [_thread_text(title, thread) for title, thread in titled]
        return "\n".join(dict.fromkeys(blocks))


def _thread_text(title: str, thread: Thread) -> str:
    calls = [f'  File "{frame.file}", line {frame.line} in {frame.function}' for frame in reversed(thread)]
    return "\n".join([f"{title} (most recent call last):", *calls])
