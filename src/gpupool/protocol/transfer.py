"""Sending files over a link. Each arrives whole or not at all, with its mode and its time of modification."""

from __future__ import annotations

import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from gpupool.protocol.tree import is_log, stamp_of
from gpupool.protocol.wire import CHUNK, Empty, Link, Message
from gpupool.util.files import Signature, draft_in, inside, write_all
from gpupool.util.frozen import frozen
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

# With more than this waiting for the disk, the receiver could fall silent for too long.
FLUSH_BYTES = 64 << 20


@frozen()
class FileHeader(Message):
    """Announces a file's bytes. `Empty` comes in its place after the last file."""

    name: str
    size: int
    mode: int
    modified: int | None = None
    """In nanoseconds."""


@frozen()
class FileTrailer(Message):
    """Follows a file's bytes, and says whether they are one version of it."""

    whole: bool


@frozen()
class BlobsWanted(Message):
    """The files of a snapshot that the receiver lacks, by digest. With none, it has the whole snapshot."""

    digests: list[str]


class Changed(Exception):
    """A file changed while it was copied."""


def is_unchanged(name: str, file: IO[bytes], listed: Signature) -> bool:
    """Whether an open file still holds what it did when it was listed. A log may have grown."""
    status = os.fstat(file.fileno())
    if is_log(name):
        return status.st_size >= listed[0]
    return stamp_of(status) == listed[:2]


def send_file(
    link: Link,
    name: str,
    file: IO[bytes],
    mode: int = 0o644,
    modified: int | None = None,
    is_whole: Callable[[], bool] = lambda: True,
) -> bool:
    """Send one file, and return whether it went whole. The receiver drops one that did not."""
    left = file.seek(0, os.SEEK_END)
    whole = True
    file.seek(0)
    link.send(FileHeader(name, left, mode, modified))
    while left:
        chunk = file.read(min(left, CHUNK))
        if not chunk:
            # It has shrunk, and the receiver still waits for the size that was announced.
            whole = False
            chunk = bytes(min(left, CHUNK))
        link.write(chunk)
        left -= len(chunk)
    whole = whole and is_whole()
    link.send(FileTrailer(whole))
    return whole


def send_files(link: Link, folder: Path, names: Iterable[str]) -> None:
    """Send those of these files that exist. Nothing may be writing to them."""
    for name in names:
        try:
            # The other end may have chosen the name.
            file = io.FileIO(inside(folder, name))
        except FileNotFoundError:
            continue
        with file:
            status = os.fstat(file.fileno())
            send_file(link, name, file, status.st_mode & 0o777, status.st_mtime_ns)
    link.send(Empty())


def send_listed(link: Link, folder: Path, files: Mapping[str, Signature]) -> dict[str, str]:
    """Send the files that are still as they were listed. Returns the others, each with the reason."""
    missing = {}
    for name, listed in files.items():
        try:
            with io.FileIO(folder / name) as file:
                if not _send_if_unchanged(link, name, file, listed):
                    missing[name] = "changed while it was copied"
        except FileNotFoundError:
            missing[name] = "was removed while it was copied"
        except PermissionError:
            missing[name] = "cannot be read"
    link.send(Empty())
    return missing


def _send_if_unchanged(link: Link, name: str, file: IO[bytes], listed: Signature) -> bool:
    def unchanged() -> bool:
        return is_unchanged(name, file, listed)

    mode = os.fstat(file.fileno()).st_mode & 0o777
    return unchanged() and send_file(link, name, file, mode, listed[1], unchanged)


def keep_status(descriptor: int, mode: int, modified: int | None) -> None:
    """Give a copy the mode and time of its source, on a file system that keeps them."""
    with ignoring("setting a file's mode and time", PermissionError):
        if modified is not None:
            os.utime(descriptor, ns=(modified, modified))
            os.fchmod(descriptor, mode & 0o777 | 0o400)


def put_in_place(draft: str | Path, path: Path) -> None:
    """Give a file its final name, in a folder that may not exist yet."""
    if not os.path.isdir(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    os.replace(draft, path)


def receive_files(
    link: Link, folder: Path, durable: bool = False, place: Callable[[Path, str], None] | None = None
) -> None:
    """Receive files into `folder`. After a fault of the disk it reads on, and raises at the end.

    A file grows in `folder` itself, since a job may move or remove the one that it is for. Then it gets its name, or
    `place` is given its path and its name. A `durable` one is on the disk by then.
    """
    fault = None
    made = False
    while isinstance(header := link.receive(FileHeader, Empty), FileHeader):
        chunks = _chunks(link, header.size)
        try:
            path = inside(folder, header.name)
            if not made:
                folder.mkdir(parents=True, exist_ok=True)
                made = True
            with draft_in(folder, header.mode | 0o600) as (draft, descriptor):
                _write(descriptor, chunks, durable)
                keep_status(descriptor, header.mode, header.modified)
                if durable:
                    os.fsync(descriptor)
                if place:
                    place(Path(draft), header.name)
                else:
                    put_in_place(draft, path)
        except Changed:
            log.debug("Dropped %r, which changed while it was sent.", header.name)
        except OSError as error:
            fault = error
            with ignoring("skipping a file", Changed):
                for _ in chunks:
                    pass
    if fault:
        raise fault


def offer_snapshot(link: Link, send: Callable[[list[str]], None]) -> None:
    """Call `send` with the digests that the other end asks for, until it has the whole snapshot."""
    while digests := link.receive(BlobsWanted).digests:
        send(digests)


def _write(descriptor: int, chunks: Iterable[memoryview], durable: bool) -> None:
    waiting = 0
    for chunk in chunks:
        write_all(descriptor, chunk)
        waiting += len(chunk)
        if durable and waiting >= FLUSH_BYTES:
            os.fsync(descriptor)
            waiting = 0


def _chunks(link: Link, size: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(size, CHUNK)))
    while size:
        got = link.read_into(buffer[:size])
        size -= got
        yield buffer[:got]
    if not link.receive(FileTrailer).whole:
        raise Changed
