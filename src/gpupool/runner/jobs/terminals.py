"""The client's end of a job's terminals. `protocol/terminals.py` says what those are."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Iterator

from gpupool.errors import NodeError
from gpupool.node.tunnel import begin_tunnel
from gpupool.protocol.failures import Refused
from gpupool.protocol.terminals import ATTEND_SECONDS, Attend, OpenTerminal
from gpupool.protocol.wire import Link, LinkLost
from gpupool.runner.jobs.sources import OnNode
from gpupool.runner.jobs.tracker import JobTracker
from gpupool.runner.nodes.client import ANSWER_SECONDS, AgentClient
from gpupool.util.log import ignoring
from gpupool.util.threads import in_background


def can_prompt() -> bool:
    """Whether `input()` would reach someone: at a terminal that this process has now, or in a notebook."""
    # A notebook puts its own in that place.
    if not inspect.isbuiltin(input):
        return True
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (AttributeError, OSError, ValueError):  # there is no input, or it is no terminal
        return False


def _head_of(tracker: JobTracker) -> AgentClient:
    if not isinstance(tracker.source, OnNode):
        raise NodeError(f"Job {tracker.record.id} has lost its head, {tracker.record.head}.")
    return tracker.source.agent


@contextlib.contextmanager
def attending(tracker: JobTracker) -> Iterator[None]:
    """Keep telling a job that its user is there."""
    has_left = threading.Event()

    def keep_telling() -> None:
        while not has_left.is_set():
            with ignoring(f"attending job {tracker.record.id}", NodeError):
                _head_of(tracker).ask(Attend(tracker.record.id))
            has_left.wait(ATTEND_SECONDS)

    in_background(keep_telling)
    try:
        yield
    finally:
        has_left.set()


@contextlib.contextmanager
def open_terminal(tracker: JobTracker, node: str | None, socket: str | None) -> Iterator[Link]:
    """A link to a process of a job's, as `OpenTerminal` names it. Raises NodeError if that is lost."""
    job, name = tracker.record.id, node or tracker.record.head
    try:
        with contextlib.closing(_head_of(tracker).open().connection.link(ANSWER_SECONDS)) as link:
            begin_tunnel(link, OpenTerminal(job, node, socket)).settimeout(None)
            yield link
    except Refused as refusal:
        raise NodeError(f"Node {name} {refusal}.") from None
    except LinkLost:
        raise NodeError(f"Lost the terminal of job {job} on {name}: the job has ended, or the line dropped.") from None
