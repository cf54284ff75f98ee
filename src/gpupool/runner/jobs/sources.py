"""Where a job's folder is read from: its head, or the bucket once that is gone."""

from __future__ import annotations

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TYPE_CHECKING, NoReturn, Protocol, TypeVar

from gpupool.errors import CouldNotLook, ProvisionError
from gpupool.node.storage.store import StoreError
from gpupool.protocol.codec import to_json
from gpupool.protocol.records import Artifact, JobRecord
from gpupool.protocol.rpc import Cancel, FilesSent, Follow, GetCode, GetFiles, GetKeptFiles, JobUpdate, MarkFetched
from gpupool.protocol.transfer import FileHeader, FileTrailer, receive_files
from gpupool.protocol.tree import apply_layout
from gpupool.protocol.wire import CHUNK, SILENCE_SECONDS, Empty, Link
from gpupool.runner.jobs.printing import Printer
from gpupool.runner.nodes.client import ANSWER_SECONDS, AgentClient
from gpupool.util.files import flush, inside

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

    from gpupool.node.storage.bucket import Bucket

T = TypeVar("T")


class Source(Protocol):
    """A place that holds a job's folder."""

    def follow(self, record: JobRecord, printer: Printer | None, wait: bool, seen: Callable[[JobRecord], None]) -> None:
        """Give the log to `printer`, and each newer record to `seen`. With `wait`, until the job is over."""

    def read(self, job: str, name: str, reader: Callable[[IO[bytes]], T]) -> dict[str, T]:
        """Apply `reader` to the file of this name, or to each in the folder of this name."""

    def copy(self, job: str, name: str, folder: Path) -> dict[str, str]:
        """Copy the folder of this name into `folder`. Returns what is missing, each with the reason."""

    def copy_code(self, digests: list[str], folder: Path) -> None:
        """Copy those of a snapshot's files that are still there into `folder`, by digest."""

    def mark_fetched(self, record: JobRecord, what: list[Artifact], wait: bool) -> None:
        """Record that these have come home. Unless it is to `wait`, it may return before it knows that that worked."""

    def cancel(self, job: str) -> None:
        """Begin to end a job."""


class _Incoming(io.RawIOBase):
    """A file as it arrives, so that a large result is unpickled with no copy."""

    def __init__(self, link: Link, size: int) -> None:
        self.link = link
        self.left = size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        size = self.link.read_into(memoryview(buffer).cast("B")[: self.left]) if self.left else 0
        self.left -= size
        return size


def receive_folder(agent: AgentClient, folder: Path, request: GetFiles | GetKeptFiles | GetCode) -> dict[str, str]:
    """Ask a node for a folder, and put it on this disk. Returns what is missing, each with the reason."""

    def dialogue(link: Link) -> dict[str, str]:
        link.send(request)
        receive_files(link, folder, durable=True)
        sent = link.receive(FilesSent)
        layout = sent.layout or {"folders": {}, "links": {}}
        apply_layout(folder, layout)
        flush([folder, *(folder / name for name in layout["folders"])])
        return sent.missing

    return agent.talk(dialogue)


def next_requests(job: str, has_results: bool = True) -> list[Follow | GetFiles]:
    """What a caller who waits for a new job asks next: its log, and then its results. They can be sent ahead."""
    log = Follow(job, offset=0, wait=True, resumed=None)
    return [log, GetFiles(job, "results")] if has_results else [log]


class OnNode:
    """A job's folder on its head."""

    def __init__(self, agent: AgentClient) -> None:
        self.agent = agent

    def follow(self, record: JobRecord, printer: Printer | None, wait: bool, seen: Callable[[JobRecord], None]) -> None:
        def request() -> Follow:
            return Follow(record.id, printer.offset if printer else None, wait, record.resumed)

        def dialogue(link: Link) -> JobRecord | None:
            link.stream.settimeout(SILENCE_SECONDS)
            update = link.ask(request())
            if printer:
                printer.rewind(update.offset or 0)
            while True:
                if update.record:
                    seen(update.record)
                elif printer:
                    printer.feed(update.body)
                if update.last:
                    break
                update = link.receive(JobUpdate)
            link.stream.settimeout(ANSWER_SECONDS)
            return update.record

        if not wait:
            self.agent.wait_until_told()
        last = self.agent.talk(dialogue, opening=request())
        if last and last.error:
            self.agent.abandon(*next_requests(record.id))

    def read(self, job: str, name: str, reader: Callable[[IO[bytes]], T]) -> dict[str, T]:
        def dialogue(link: Link) -> dict[str, T]:
            found = {}
            link.send(GetFiles(job, name))
            while isinstance(header := link.receive(FileHeader, Empty), FileHeader):
                file = io.BufferedReader(_Incoming(link, header.size))
                found[header.name] = reader(file)
                file.read()
                link.receive(FileTrailer)
            link.receive(FilesSent)
            return found

        return self.agent.talk(dialogue, opening=GetFiles(job, name))

    def copy(self, job: str, name: str, folder: Path) -> dict[str, str]:
        return receive_folder(self.agent, folder, GetFiles(job, name))

    def copy_code(self, digests: list[str], folder: Path) -> None:
        receive_folder(self.agent, folder, GetCode(digests))

    def mark_fetched(self, record: JobRecord, what: list[Artifact], wait: bool) -> None:
        if wait:
            self.agent.ask(MarkFetched(record.id, what))
        else:
            self.agent.tell(MarkFetched(record.id, what))

    def cancel(self, job: str) -> None:
        self.agent.ask(Cancel(job))


@contextlib.contextmanager
def bucket_errors(what: str = "The stack's bucket") -> Iterator[None]:
    """Raise a failure of a bucket as CouldNotLook."""
    try:
        yield
    except (StoreError, ProvisionError) as error:
        raise CouldNotLook(f"{what} failed: {str(error).rstrip('.')}. Check your credentials, and try again.") from None


class InBucket:
    """A job's folder as its head last saved it."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket

    def follow(self, record: JobRecord, printer: Printer | None, wait: bool, seen: Callable[[JobRecord], None]) -> None:
        def show(log: IO[bytes]) -> None:
            log.seek(printer.offset if printer else 0)
            while printer and (chunk := log.read(CHUNK)):
                printer.feed(chunk)

        seen(record)
        if printer:
            self.read(record.id, "log", show)

    def read(self, job: str, name: str, reader: Callable[[IO[bytes]], T]) -> dict[str, T]:
        found = {}
        with tempfile.TemporaryDirectory() as folder:
            self.copy(job, name, Path(folder))
            for path in Path(folder).iterdir():
                with path.open("rb") as file:
                    found[path.name] = reader(file)
        return found

    def copy(self, job: str, name: str, folder: Path) -> dict[str, str]:
        from gpupool.node.storage.bucket_folder import BucketFolder
        from gpupool.node.storage.job_logs import download_from_job

        with bucket_errors():
            return download_from_job(BucketFolder(self.bucket, f"jobs/{job}/"), name, folder)

    def copy_code(self, digests: list[str], folder: Path) -> None:
        with bucket_errors(), ThreadPoolExecutor(16) as threads:
            stored = set(self.bucket.names("blobs/")).intersection(digests)
            list(threads.map(lambda digest: self.bucket.download(f"blobs/{digest}", inside(folder, digest)), stored))

    def mark_fetched(self, record: JobRecord, what: list[Artifact], wait: bool) -> None:
        from gpupool.node.storage.bucket_folder import let_expire

        # A job that never ended is left as it is, since another head may yet take it over.
        if record.ended:
            record = record.after_fetching(what)
            with bucket_errors():
                self.bucket.put_bytes(f"records/{record.id}", to_json(record))
                if not record.unfetched:
                    let_expire(self.bucket, record.id)

    def cancel(self, job: str) -> None:
        """Do nothing: a job with no head is not running."""


class Nowhere:
    """Stands for a job whose record is known, and whose files went with its head."""

    def follow(self, record: JobRecord, printer: Printer | None, wait: bool, seen: Callable[[JobRecord], None]) -> None:
        seen(record)

    def read(self, job: str, *_: object, **__: object) -> NoReturn:
        raise CouldNotLook(f"Job {job}'s files are on a node that cannot be reached, and in no bucket.")

    copy = read

    def copy_code(self, digests: list[str], folder: Path) -> None:
        """Do nothing: none of it is there."""

    def mark_fetched(self, record: JobRecord, what: list[Artifact], wait: bool) -> None:
        """Do nothing: there is nowhere to mark it."""

    def cancel(self, job: str) -> None:
        """Do nothing: a job with no head is not running."""
