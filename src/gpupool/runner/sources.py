"""Where a job's folder is read from: its head, or the bucket once that is gone."""

from __future__ import annotations

import contextlib
import io
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from gpupool.errors import CouldNotLook, ProvisionError
from gpupool.node.bucket_folder import BucketFolder, let_expire
from gpupool.node.files import flush
from gpupool.node.folders import Record
from gpupool.node.transfer import receive_files
from gpupool.node.tree import apply_layout
from gpupool.node.wire import CHUNK, SILENCE_SECONDS, Link
from gpupool.runner.door import ANSWER_SECONDS, Door
from gpupool.runner.printing import Printer

if TYPE_CHECKING:
    from gpupool.node.bucket import Bucket

T = TypeVar("T")


class Source(Protocol):
    def follow(self, record: Record, printer: Printer | None, wait: bool, seen: Callable[[Record], None]) -> None: ...

    def read(self, job: str, name: str, reader: Callable[[IO[bytes]], T]) -> dict[str, T]:
        """Apply `reader` to the file of this name, or to each in the folder of this name."""

    def copy(self, job: str, name: str, folder: Path) -> dict[str, str]:
        """Copy the folder of this name into `folder`. Returns what is missing, each with the reason."""

    def mark_fetched(self, record: Record, what: list[str]) -> None: ...

    def cancel(self, job: str) -> None: ...


class _Incoming(io.RawIOBase):
    """A file as it arrives, so that a large result is unpickled with no copy."""

    def __init__(self, link: Link, size: int) -> None:
        self.link, self.left = link, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self.link.read_into(memoryview(buffer).cast("B")[: self.left]) if self.left else 0
        self.left -= size
        return size


def receive_folder(door: Door, folder: Path, **request: str) -> dict[str, str]:
    """Ask a node for a folder, and put it on this disk. Returns what is missing, each with the reason."""

    def dialogue(link: Link) -> dict[str, str]:
        link.send(b"", **request)
        receive_files(link, folder, durable=True)
        answer = link.receive()
        layout = answer.get("layout", {"folders": {}, "links": {}})
        apply_layout(folder, layout)
        flush([folder, *(folder / name for name in layout["folders"])])
        return answer.get("missing", {})

    return door.talk(dialogue)


class OnNode:
    """A job's folder on its head."""

    def __init__(self, door: Door) -> None:
        self.door = door

    def follow(self, record: Record, printer: Printer | None, wait: bool, seen: Callable[[Record], None]) -> None:
        def dialogue(link: Link) -> None:
            link.stream.settimeout(SILENCE_SECONDS)
            offset = printer.offset if printer else None
            message = link.ask("follow", job=record["id"], offset=offset, wait=wait, resumed=record["resumed"])
            if printer:
                printer.rewind(message["offset"])
            while True:
                if "record" in message:
                    seen(message["record"])
                elif printer:
                    printer.feed(message["body"])
                if message.get("last"):
                    return link.stream.settimeout(ANSWER_SECONDS)
                message = link.receive()

        self.door.talk(dialogue)

    def read(self, job: str, name: str, reader: Callable[[IO[bytes]], T]) -> dict[str, T]:
        def dialogue(link: Link) -> dict[str, T]:
            found = {}
            link.send(op="files", job=job, name=name)
            while header := link.receive():
                file = io.BufferedReader(_Incoming(link, header["size"]))
                found[header["name"]] = reader(file)
                file.read()
                link.receive()
            link.receive()
            return found

        return self.door.talk(dialogue)

    def copy(self, job: str, name: str, folder: Path) -> dict[str, str]:
        return receive_folder(self.door, folder, op="files", job=job, name=name)

    def mark_fetched(self, record: Record, what: list[str]) -> None:
        self.door.ask("mark_fetched", job=record["id"], what=what)

    def cancel(self, job: str) -> None:
        self.door.ask("cancel", job=job)


@contextlib.contextmanager
def bucket_errors() -> Iterator[None]:
    from gpupool.node.bucket import BucketError

    try:
        yield
    except (BucketError, ProvisionError) as error:
        raise CouldNotLook(
            f"The stack's bucket failed: {str(error).rstrip('.')}. Check your credentials, and try again."
        ) from None


class InBucket:
    """A job's folder as its head last saved it."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket

    def follow(self, record: Record, printer: Printer | None, wait: bool, seen: Callable[[Record], None]) -> None:
        def show(log: IO[bytes]) -> None:
            log.seek(printer.offset if printer else 0)
            while printer and (chunk := log.read(CHUNK)):
                printer.feed(chunk)

        seen(record)
        if printer:
            self.read(record["id"], "log", show)

    def read(self, job: str, name: str, reader: Callable[[IO[bytes]], T]) -> dict[str, T]:
        found = {}
        with tempfile.TemporaryDirectory() as folder:
            self.copy(job, name, Path(folder))
            for path in Path(folder).iterdir():
                with path.open("rb") as file:
                    found[path.name] = reader(file)
        return found

    def copy(self, job: str, name: str, folder: Path) -> dict[str, str]:
        with bucket_errors():
            return BucketFolder(self.bucket, f"jobs/{job}/").download(name, folder)

    def mark_fetched(self, record: Record, what: list[str]) -> None:
        """A job that never ended is left as it is, since another head may yet take it over."""
        if record["ended"]:
            record = {**record, "unfetched": [each for each in record["unfetched"] if each not in what]}
            with bucket_errors():
                self.bucket.put_bytes(f"records/{record['id']}", json.dumps(record).encode())
                if not record["unfetched"]:
                    let_expire(self.bucket, record["id"])

    def cancel(self, job: str) -> None:
        """A job with no head is not running."""


class Nowhere:
    """Only the job's record is known: its files went with its head."""

    def follow(self, record: Record, printer: Printer | None, wait: bool, seen: Callable[[Record], None]) -> None:
        seen(record)

    def read(self, job: str, *_: Any, **__: Any) -> NoReturn:
        raise CouldNotLook(f"Job {job}'s files are on a node that cannot be reached, and in no bucket.")

    copy = read

    def mark_fetched(self, record: Record, what: list[str]) -> None:
        """There is nowhere to mark it."""

    def cancel(self, job: str) -> None:
        """A job with no head is not running."""
