"""Waits that end as soon as the job is stopped."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpupool.protocol.failures import FailureKind, Refused
from gpupool.util.threads import in_background

T = TypeVar("T")

LOOK_SECONDS = 0.05
LEAVE_SECONDS = 60.0
"""How long a node goes on serving others whose ranks may still be writing a checkpoint."""


def result_of(future: Future[T], is_stopped: Callable[[], bool]) -> T:
    """What `future` gives or raises. Raises Refused if the job is stopped first."""
    while not is_stopped():
        if concurrent.futures.wait([future], LOOK_SECONDS).done:
            return future.result()
    raise Refused("was stopped before it had the job's shared folder", FailureKind.CANCELLED)


def run_unless_stopped(work: Callable[[], T], is_stopped: Callable[[], bool]) -> T:
    """Run `work` in a thread, which is left to finish alone if the job is stopped."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    in_background(run)
    return result_of(future, is_stopped)
