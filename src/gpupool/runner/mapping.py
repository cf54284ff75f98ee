"""One job for each of many inputs."""

from __future__ import annotations

import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from gpupool.errors import JobError
from gpupool.runner.job import Job
from gpupool.terminal import printable, say

MOST_IN_FLIGHT = 256


class MapError(JobError):
    """Some calls of a map failed. `results` has each call's result, or its exception, in order."""

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


def run_all(lanes: list[Callable[[Any], Job[Any]]], inputs: list[Any], name: str, return_exceptions: bool) -> list[Any]:
    """Each lane submits a job, waits for it, and takes the next input."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    results: list[Any] = [None] * len(inputs)
    failed: dict[int, Exception] = {}
    waiting, running = list(enumerate(inputs))[::-1], set()
    finished: queue.SimpleQueue[int] = queue.SimpleQueue()

    def work(submit: Callable[[Any], Job[Any]]) -> None:
        while True:
            try:
                index, item = waiting.pop()
            except IndexError:
                return
            try:
                running.add(job := submit(item))
                try:
                    job.cancel() if stopping.is_set() else job.follow()
                    results[index] = job.collect()
                finally:
                    running.discard(job)
            except Exception as error:
                results[index] = failed[index] = error
            finished.put(index)

    stopping = threading.Event()
    threads = [threading.Thread(target=work, args=[lane], daemon=True) for lane in lanes[: len(inputs)]]
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        for thread in threads:
            thread.start()
        with Progress(*columns, console=Console(file=sys.stderr), refresh_per_second=4) as progress:
            task = progress.add_task(printable(name).replace("[", r"\["), total=len(inputs))
            for _ in inputs:
                finished.get()
                progress.advance(task)
    except KeyboardInterrupt:
        say("Cancelling the map's jobs ...")
        waiting.clear()
        stopping.set()
        for job in sorted(running, key=lambda job: -job.record["submitted"]):
            job.cancel()
        for thread in threads:
            thread.join()
        raise
    if failed and not return_exceptions:
        first = min(failed)
        summary = f"{len(failed)} of {len(inputs)} calls failed, and this error's .results has the others."
        raise MapError(f"{summary} Input {first}: {failed[first]}", results) from failed[first]
    return results
