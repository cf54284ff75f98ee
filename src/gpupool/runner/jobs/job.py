"""A job, as its client sees it. Methods import what only they need, since `gpupool jobs` loads this module too."""

from __future__ import annotations

import contextlib
import io
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Generic, NoReturn, TypeVar, cast

from gpupool.errors import CouldNotLook, GpuPoolError, JobError, NodeError, SpecError
from gpupool.protocol.codec import decode, encode
from gpupool.protocol.failures import NODE_FAULTS, Failure, FailureKind
from gpupool.protocol.records import Artifact, JobRecord, JobState, UsageSample
from gpupool.protocol.request import JobKind
from gpupool.protocol.rpc import DumpJob
from gpupool.protocol.wire import LinkLost
from gpupool.runner.jobs.finder import FoundJob, JobFinder
from gpupool.runner.jobs.printing import Printer
from gpupool.runner.jobs.sources import Nowhere, OnNode
from gpupool.runner.jobs.summary import failure_text
from gpupool.runner.jobs.tracker import JobTracker
from gpupool.util.files import flush, write_whole
from gpupool.util.interrupts import resending_dropped_interrupts
from gpupool.util.log import ignoring
from gpupool.util.terminal import printable, say

if TYPE_CHECKING:
    from gpupool.runner.jobs.fetching import Fetched
    from gpupool.spec.arguments import DurationLike

R = TypeVar("R", covariant=True)
T = TypeVar("T")


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GpuPoolError(f"Cannot write to {folder}: {error.strerror}. Fetch to another folder.") from None


class Job(Generic[R]):
    """A job on a stack. It goes on whether or not this object does, and `runner.job(job.id)` finds it again."""

    def __init__(self, finder: JobFinder, found: FoundJob) -> None:
        self._finder = finder
        self.tracker = JobTracker(finder, found)
        self.id: str = self.record.id
        self._log_tail = ""

    def __repr__(self) -> str:
        return f"<Job {self.id} {printable(self.record.name)}: {self.record.state}>"

    def _repr_html_(self) -> str:
        from gpupool.runner.jobs.report import job_html

        return job_html(self.record, self.usage(), leavings=None)

    @property
    def record(self) -> JobRecord:
        """What its head last said of it."""
        return self.tracker.record

    @property
    def is_active(self) -> bool:
        """Whether it was queued or running when its head was last asked."""
        return self.record.state.is_active

    def status(self) -> str:
        """Ask for its state: queued, running, succeeded, failed, cancelled or lost.

        Raises CouldNotLook if its head cannot be asked.
        """
        return self.tracker.follow(None, wait=False).value

    @property
    def name(self) -> str:
        """Its `name`, or else that of its function or its program."""
        return self.record.name

    def wait(self, timeout: DurationLike | None = None) -> str:
        """Wait until it is over, and return its state.

        After `timeout`, in seconds or as in `"1h"`, it raises TimeoutError, and the job goes on.
        """
        from gpupool.runner.jobs.completion import wait_for_one

        if timeout is not None:
            wait_for_one(self, timeout)
            return self.record.state.value
        return self.tracker.follow(None, wait=True).value

    def logs(self, rank: int | None = None) -> str:
        """Return the log so far as text, of one rank or of all. `follow` and `gpupool logs` give the exact bytes.

        While the job runs, it ends in a line break only if no rank is in the middle of a line.
        """
        into = io.BytesIO()
        self.follow(rank, wait=False, into=into)
        return into.getvalue().decode(errors="replace")

    def follow(self, rank: int | None = None, wait: bool = True, into: IO[bytes] | None = None) -> str:
        """Print the log from its start, or write it `into` a file, until the job is over. Returns its state."""
        # A Ray job has one more log for each further node.
        last = max(self.record.ranks, len(self.record.nodes)) - 1
        if rank is not None and not 0 <= rank <= last:
            raise SpecError(f"Job {self.id} has no rank {rank}. Choose from 0 to {last}.")
        printer = Printer(into, rank)
        state = self.tracker.follow(printer, wait)
        self._log_tail = printer.tail.decode(errors="replace")
        return state.value

    def dump(self) -> str:
        """Return where each rank of a running job is, with like ranks grouped and the smallest group first."""
        state, source = self.status(), self.tracker.source
        if state != JobState.RUNNING or not isinstance(source, OnNode):
            raise SpecError(f"Job {self.id} is not running, so it has no ranks. Its state is: {state}.")
        if not source.agent.facts.is_current:
            raise NodeError(f"Job {self.id} runs under an earlier release of gpupool, which cannot dump it.")
        if text := source.agent.ask(DumpJob(self.id)).text:
            return printable(text, keep="\n")
        raise NodeError(f"Job {self.id} has no ranks now: they are still to start, or have just ended. See its log.")

    def cancel(self) -> None:
        """End it, and return when its processes are gone. Cancelling a job that is over does nothing."""
        self.tracker.cancel_and_wait()

    def result(self, timeout: DurationLike | None = None) -> R:
        """Wait until it is over, and return one result a rank, or the function's one result. A script gives None.

        Raises JobError if its code failed or it was cancelled, and NodeError if its nodes were lost.
        After `timeout`, in seconds or as in `"1h"`, it raises TimeoutError, and the job goes on.
        """
        if timeout is not None or self.is_active or self.record.state.is_headless:
            self.wait(timeout)
        if self.record.error:
            self._raise(self.record.error)
        results = self._load_results() if self.record.python else None
        self._mark(Artifact.RESULT)
        return cast(R, results)

    def fetch(self, folder: str | os.PathLike[str] | None = None, follow: bool = False) -> Path:
        """Copy the job's output here, by default into gpupool_runs/ID. Says how old the copy is, and what it lacks.

        With `follow`, it keeps the folder current until the job is over.
        """
        target, fetched = self.copy_output(folder, follow)
        for line in fetched.lines():
            say(line)
        return target

    def copy_output(self, folder: str | os.PathLike[str] | None = None, follow: bool = False) -> tuple[Path, Fetched]:
        """Like `fetch`, but returns what there is to say. Only a whole copy of an ended job counts as fetched."""
        from gpupool.runner.jobs.following import OutputFollower
        from gpupool.runner.packing.project import RUNS

        target = Path(folder or Path(RUNS, self.id))
        if follow:
            with _writing_to(target):
                target.mkdir(parents=True, exist_ok=True)
                say(f"Keeping {target} current until job {self.id} is over.")
                OutputFollower(self._finder, self.tracker, target).run()
        self.tracker.refresh()
        return target, self._copy_into(target)

    def _copy_into(self, target: Path) -> Fetched:
        from gpupool.runner.jobs.fetching import Fetch
        from gpupool.runner.jobs.hooks import client_hooks

        is_over = not self.is_active
        fetch = Fetch(self._finder, self.tracker, target)
        with _writing_to(target):
            target.mkdir(parents=True, exist_ok=True)
            fetched = fetch.run()
            for hooks in client_hooks():
                hooks.after_fetch(target)
            flush([target, target.parent])
        if is_over and not fetched.unseen:
            with ignoring("letting the workers prune what they kept", CouldNotLook):
                fetch.release_kept_parts()
            # A command has no result but its output.
            artifacts = [Artifact.OUTPUT] if self.record.python else list(Artifact)
            self._mark(*artifacts)
        return fetched

    def dismiss(self) -> None:
        """Give up a job's results unfetched. `down` no longer brings them home, and in time they expire."""
        self.status()
        if self.is_active:
            raise SpecError(f"Job {self.id} is not over. Cancel it first.")
        record = replace(self.record, ended=self.record.ended or time.time())
        self.tracker.source.mark_fetched(record, list(Artifact), wait=True)
        self.tracker.record = record.after_fetching(list(Artifact))

    def usage(self) -> list[UsageSample]:
        """Return its nodes' readings of their CPUs, memory and GPUs."""
        self.tracker.refresh()
        found = self._read("usage.jsonl", lambda file: file.read())
        return [decode(UsageSample, json.loads(line)) for text in found.values() for line in text.split(b"\n")[:-1]]

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write a self-contained page of the job's attempts, its use of its nodes, its log's end and its files."""
        from gpupool.runner.jobs.report import default_path, job_html, leavings_of
        from gpupool.runner.packing.project import RUNS

        samples = self.usage()
        page = job_html(self.record, samples, leavings_of(self._finder, self.tracker))
        target = Path(path) if path else default_path(Path(RUNS, self.id))
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(page, encoding="utf-8")
        except OSError as error:
            raise GpuPoolError(f"Cannot write to {target}: {error.strerror}. Name another file.") from None
        return target

    def rerun(self, name: str | None = None) -> Job[R]:
        """Submit it again with the same code, environment, arguments and data, and return the new job at once.

        Its `secrets` are taken from your variables now. `name` is the new job's, by default the same.
        """
        from gpupool.runner.jobs.original import Original
        from gpupool.runner.jobs.submission import Caller

        return Job(self._finder, Original(self._finder, self.tracker).submit_again(name, False, Caller.LEAVES))

    def attend(self) -> R:
        """Do what a blocking call does: `watch`, and then `collect`."""
        self.watch()
        return self.collect()

    def watch(self) -> None:
        """Show the log until the job is over, lend its debugger this terminal, and cancel it on Ctrl-C."""
        try:
            with resending_dropped_interrupts():
                # The job already runs, so Ctrl-C during this import must cancel it too.
                from gpupool.runner.jobs.watching import show_until_over

                self._log_tail = show_until_over(self.tracker)
        except KeyboardInterrupt:
            say(f"Cancelling job {self.id} ...")
            self.tracker.cancel_and_wait()
            raise

    def collect(self) -> R:
        """Bring home the output of a job that is over, and return its result."""
        self.collect_output()
        return self.result()

    def collect_output(self) -> None:
        """Bring home the output of a job that is over, if it has any that is not fetched, and say where it is."""
        if Artifact.OUTPUT in self.record.unfetched and self.record.state is not JobState.LOST:
            say(f"Its output is in {self.fetch()}")

    def rescue(self) -> tuple[Path, Fetched]:
        """Bring home the output, and beside it the record, the log and the pickled results."""
        from gpupool.runner.packing.project import RUNS

        target = Path(RUNS, self.id)
        kept = target / "gpupool-job"
        if isinstance(self.tracker.source, Nowhere):
            return self.copy_output()
        with _writing_to(target):
            kept.mkdir(parents=True, exist_ok=True)
            with (kept / "log.txt").open("wb") as log:
                self.tracker.refresh(Printer(log))
            self.tracker.use(lambda source: source.copy(self.id, "results", kept / "results"))
            if self.record.state is JobState.UNKNOWN:
                raise CouldNotLook(f"Its head, {self.record.head}, stopped answering.")
            flush([kept / "log.txt"])
            text = json.dumps(encode(self.record), indent=2)
            write_whole(kept / "record.json", [text.encode()], 0o644, durable=True)
        fetched = self._copy_into(target)
        if not fetched.unseen:
            self._mark(Artifact.RESULT)
        return target, fetched

    def _read(self, name: str, reader: Callable[[IO[bytes]], T]) -> dict[str, T]:
        return self.tracker.use(lambda source: source.read(self.id, name, reader))

    def _load_results(self) -> object:
        from gpupool.runner.packing.recipes import PYTHON

        record = self.record
        if record.python != PYTHON:
            raise GpuPoolError(f"Job {self.id}'s result was pickled by Python {record.python}. Load it with that.")
        by_rank = self._read("results", self._unpickle)
        results = [by_rank[rank] for rank in sorted(by_rank, key=int)]
        if len(results) != record.ranks:
            raise NodeError(f"Job {self.id} has {len(results)} of its {record.ranks} results left.")
        return results if record.kind is JobKind.DISTRIBUTED else results[0]

    def _unpickle(self, file: IO[bytes]) -> object:
        from gpupool.protocol.pickles import StoredUnpickler

        try:
            return StoredUnpickler(file).load()
        except LinkLost:
            raise
        except Exception as error:
            raise GpuPoolError(
                f"Job {self.id}'s result cannot be loaded here: {error!r}. It is kept: install what it needs, "
                "and call result() again."
            ) from error

    def _raise(self, failure: Failure) -> NoReturn:
        from gpupool.runner.packing.hints import missing_file_hint
        from gpupool.runner.packing.recipes import PYTHON

        lines = [failure_text(self.record, failure)]
        cause = None
        if failure.kind is FailureKind.RAISED and self.record.python in (None, PYTHON):
            cause = self._load_exception()
            if cause is None:
                lines.append("The exception itself could not be rebuilt here.")
        if failure.kind in (FailureKind.RAISED, FailureKind.EXITED):
            lines.append(missing_file_hint(failure.traceback or self._log_tail))
        with ignoring(f"marking job {self.id} as fetched", NodeError):
            self._mark(Artifact.RESULT)
        text = "\n".join(filter(None, lines))
        if failure.kind in (*NODE_FAULTS, FailureKind.ENDED):
            raise NodeError(text)
        raise JobError(text, failure.rank, failure.node, failure.exit_code) from cause

    def _load_exception(self) -> BaseException | None:
        loaded = None
        with ignoring(f"loading the exception of job {self.id}", GpuPoolError):
            loaded = self._read("exception", self._unpickle).get("exception")
        return loaded if isinstance(loaded, BaseException) else None

    def _mark(self, *fetched: Artifact) -> None:
        if set(fetched) & set(self.record.unfetched):
            with ignoring(f"marking job {self.id} as fetched", CouldNotLook):
                self.tracker.source.mark_fetched(self.record, list(fetched), wait=False)
            self.tracker.record = self.record.after_fetching(fetched)
