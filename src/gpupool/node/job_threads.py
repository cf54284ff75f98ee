"""The agent's threads for the work on a job. They are used again, since starting one costs a short job some 4%."""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from gpupool.util.threads import logging_faults

# Such work lasts as long as its job, so none may wait for a thread.
_threads = ThreadPoolExecutor(max_workers=sys.maxsize)


def in_job_thread(work: Callable[..., object], *arguments: object) -> Future[None]:
    """Run `work` in an idle thread, or else in a new one. A fault goes to the log."""

    def run() -> None:
        with logging_faults("working on a job"):
            work(*arguments)

    return _threads.submit(run)
