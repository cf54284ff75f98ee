"""A job, as its client sees it."""

from __future__ import annotations

import contextlib
import io
import json
import os
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from gpupool.errors import CouldNotLook, GpuPoolError, JobError, NodeError, SpecError
from gpupool.node import tracking
from gpupool.node.files import flush, write_whole
from gpupool.node.folders import ACTIVE, Record
from gpupool.node.wire import LinkLost
from gpupool.runner.directory import Directory, Sighting
from gpupool.runner.fetching import Fetch, Fetched
from gpupool.runner.hints import missing_file_hint
from gpupool.runner.printing import Printer
from gpupool.runner.project import RUNS
from gpupool.runner.recipes import PYTHON
from gpupool.runner.sources import Nowhere
from gpupool.runner.summary import failure_text, summary
from gpupool.runner.whereabouts import HEADLESS, Whereabouts
from gpupool.terminal import printable, say

R = TypeVar("R")
NODE_FAULTS = ("node", "preempted", "ended")


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GpuPoolError(f"Cannot write to {folder}: {error.strerror}. Fetch to another folder.") from None


class Job(Generic[R]):
    """A job on a stack. It goes on whether or not this object does."""

    def __init__(self, directory: Directory, sighting: Sighting) -> None:
        self._directory = directory
        self.whereabouts = Whereabouts(directory, sighting)
        self.id: str = self.record["id"]
        self._log_tail = ""

    def __repr__(self) -> str:
        return f"<Job {self.id} {printable(self.record['name'])}: {self.record['state']}>"

    def _repr_html_(self) -> str:
        from gpupool.runner.report import job_html

        return job_html(self.record, self.usage(), whole_page=False)

    @property
    def record(self) -> Record:
        """What the head last said of it."""
        return self.whereabouts.record

    @property
    def is_active(self) -> bool:
        """Queued or running, by its record."""
        return self.record["state"] in ACTIVE

    def status(self) -> str:
        """queued, running, succeeded, failed, cancelled or lost. Raises CouldNotLook if its head cannot be asked."""
        return self.whereabouts.follow(None, wait=False)

    def wait(self) -> str:
        return self.whereabouts.follow(None, wait=True)

    def logs(self, rank: int | None = None) -> str:
        """The log so far, as text. `follow` and `gpupool logs` give the exact bytes.

        While the job runs, it ends in a line break only if no rank is in the middle of a line.
        """
        into = io.BytesIO()
        self.follow(rank, wait=False, into=into)
        return into.getvalue().decode(errors="replace")

    def follow(self, rank: int | None = None, wait: bool = True, into: IO[bytes] | None = None) -> str:
        """Print the log from its start, or write it `into` a file, until the job is over."""
        # A Ray job has one more log for each further node.
        last = max(self.record["ranks"], len(self.record["nodes"])) - 1
        if rank is not None and not 0 <= rank <= last:
            raise SpecError(f"Job {self.id} has no rank {rank}. Choose from 0 to {last}.")
        printer = Printer(into, rank)
        state = self.whereabouts.follow(printer, wait)
        self._log_tail = printer.tail.decode(errors="replace")
        return state

    def cancel(self) -> None:
        """Returns when its processes are gone. Cancelling a job that is over does nothing."""
        self.whereabouts.use(lambda source: source.cancel(self.id))
        if self.record["state"] == "unknown":
            self.status()
        self.wait()

    def result(self) -> R:
        """Wait, then return one result a rank, or the function's one result."""
        if self.record["state"] in (*ACTIVE, *HEADLESS):
            self.wait()
        if self.record["state"] != "succeeded":
            self._raise()
        results: Any = None
        if python := self.record["python"]:
            if python != PYTHON:
                raise GpuPoolError(f"Job {self.id}'s result was pickled by Python {python}. Load it with that.")
            by_rank = self._read("results", self._unpickle)
            results = [by_rank[rank] for rank in sorted(by_rank, key=int)]
            if len(results) != self.record["ranks"]:
                raise NodeError(f"Job {self.id} has {len(results)} of its {self.record['ranks']} results left.")
            results = results if self.record["kind"] == "distributed" else results[0]
        self._mark("result")
        return results

    def fetch(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Copy the job's output here, by default into gpupool_runs/ID. Says how old the copy is, and what it lacks."""
        target, fetched = self.copy_output(folder)
        for line in fetched.lines():
            say(line)
        return target

    def copy_output(self, folder: str | os.PathLike[str] | None = None) -> tuple[Path, Fetched]:
        """Like `fetch`, but returns what there is to say. Only a whole copy of an ended job counts as fetched."""
        target = Path(folder or Path(RUNS, self.id))
        self.whereabouts.refresh()
        over, fetch = not self.is_active, Fetch(self._directory, self.whereabouts, target)
        with _writing_to(target):
            target.mkdir(parents=True, exist_ok=True)
            fetched = fetch.run()
            tracking.merge(target)
            flush([target, target.parent])
        if over and not fetched.unseen:
            with contextlib.suppress(CouldNotLook):
                fetch.release_kept_parts()
            self._mark("output", *([] if self.record["python"] else ["result"]))
        return target, fetched

    def dismiss(self) -> None:
        """Give up a job's results unfetched. `down` no longer brings them home, and in time they expire."""
        if self.status() in ACTIVE:
            raise SpecError(f"Job {self.id} is not over. Cancel it first.")
        self.record["ended"] = self.record["ended"] or time.time()
        self.whereabouts.source.mark_fetched(self.record, ["result", "output"])
        self.record["unfetched"] = []

    def usage(self) -> list[dict[str, Any]]:
        """The nodes' readings: `node`, `at`, `cpu`, and `use` and `memory` for each of `gpus`."""
        self.whereabouts.refresh()
        found = self._read("usage.jsonl", lambda file: file.read())
        return [json.loads(line) for text in found.values() for line in text.split(b"\n")[:-1]]

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write a self-contained page that plots the job's use of its nodes."""
        from gpupool.runner.report import default_path, job_html

        samples = self.usage()
        target = Path(path) if path else default_path(Path(RUNS, self.id))
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(job_html(self.record, samples, whole_page=True), encoding="utf-8")
        except OSError as error:
            raise GpuPoolError(f"Cannot write to {target}: {error.strerror}. Name another file.") from None
        return target

    def attend(self) -> R:
        """What a blocking call does: show the log, cancel on Ctrl-C, and bring the output home."""
        if self.record["state"] == "queued":
            say(f"Job {self.id} is queued.")
        try:
            self.follow()
        except KeyboardInterrupt:
            say(f"Cancelling job {self.id} ...")
            self.cancel()
            raise
        say(summary(self.record))
        return self.collect()

    def collect(self) -> R:
        if "output" in self.record["unfetched"] and self.record["state"] != "lost":
            say(f"Its output is in {self.fetch()}")
        return self.result()

    def rescue(self) -> tuple[Path, Fetched]:
        """Bring home the output, and beside it the record, the log and the pickled results."""
        kept = Path(RUNS, self.id, "gpupool-job")
        if isinstance(self.whereabouts.source, Nowhere):
            return self.copy_output()
        with _writing_to(kept.parent):
            kept.mkdir(parents=True, exist_ok=True)
            with (kept / "log.txt").open("wb") as log:
                self.whereabouts.refresh(Printer(log))
            self.whereabouts.use(lambda source: source.copy(self.id, "results", kept / "results"))
            if self.record["state"] == "unknown":
                raise CouldNotLook(f"Its head, {self.record['head']}, stopped answering.")
            flush([kept / "log.txt"])
            write_whole(kept / "record.json", [json.dumps(self.record, indent=2).encode()], 0o644, durable=True)
        target, fetched = self.copy_output()
        if not fetched.unseen:
            self._mark("result")
        return target, fetched

    def _read(self, name: str, reader: Callable[[IO[bytes]], Any]) -> dict[str, Any]:
        return self.whereabouts.use(lambda source: source.read(self.id, name, reader))

    def _unpickle(self, file: IO[bytes]) -> Any:
        try:
            return pickle.load(file)
        except LinkLost:
            raise
        except Exception as error:
            raise GpuPoolError(
                f"Job {self.id}'s result cannot be loaded here: {error!r}. It is kept: install what it needs, "
                "and call result() again."
            ) from error

    def _raise(self) -> None:
        error, text, cause = self.record["error"], failure_text(self.record), None
        if error["kind"] == "raised" and self.record["python"] in (None, PYTHON):
            with contextlib.suppress(GpuPoolError):
                cause = self._read("exception", self._unpickle).get("exception")
            if not isinstance(cause, BaseException):
                cause, text = None, f"{text}\nThe exception itself could not be rebuilt here."
        if error["kind"] in ("raised", "exited"):
            said = error.get("traceback") or self._log_tail
            text = "\n".join(filter(None, [text, missing_file_hint(said)]))
        with contextlib.suppress(NodeError):
            self._mark("result")
        if error["kind"] in NODE_FAULTS:
            raise NodeError(text)
        raise JobError(text, error.get("rank"), error.get("node"), error.get("exit_code")) from cause

    def _mark(self, *what: str) -> None:
        if set(what) & set(self.record["unfetched"]):
            with contextlib.suppress(CouldNotLook):
                self.whereabouts.source.mark_fetched(self.record, list(what))
            self.record["unfetched"] = [each for each in self.record["unfetched"] if each not in what]
