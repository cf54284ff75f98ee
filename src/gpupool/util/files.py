"""Finding files, and writing them whole."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import logging
import os
import stat
import threading
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from gpupool.errors import GpuPoolError

log = logging.getLogger(__name__)

T = TypeVar("T")
DRAFT = ".gpupool-draft-"
_PYTHON_AND_GPUPOOL = os.path.dirname(os.__file__), f"{Path(__file__).parents[1]}{os.sep}"
Signature = tuple[int, int, int]
"""A file's size, and its times of modification and of status change in nanoseconds."""


class Corrupt(GpuPoolError):
    """A stored file is there, and cannot be read."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(f"The file {path} is corrupt, and was left as it is. Mend it, or move it away.")


def digest_of(value: object) -> str:
    """A short hash of plain data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


@contextlib.contextmanager
def draft_in(folder: Path | str, mode: int) -> Iterator[tuple[str, int]]:
    """The path and descriptor of a new file that listings leave out. It is removed after an error."""
    path = os.path.join(folder, f"{DRAFT}{os.getpid()}-{threading.get_ident()}")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        yield path, descriptor
    except BaseException:
        Path(path).unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole."""
    with draft_in(path.parent, mode) as (draft, descriptor):
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        os.replace(draft, path)


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    """Write all of `data`, which one `os.write` may not."""
    while data:
        data = data[os.write(descriptor, data) :]


def write_whole(path: Path, chunks: Iterable[bytes], mode: int = 0o600, durable: bool = False) -> None:
    """Replace a file in one step. A `durable` one is on the disk when this returns, so it outlives a power cut.

    It takes half the system calls of `replacing`. In the agent each of them hands the GIL to another thread.
    """
    with draft_in(os.path.dirname(path), mode) as (draft, descriptor):
        for chunk in chunks:
            write_all(descriptor, chunk)
        if durable:
            os.fsync(descriptor)
        os.replace(draft, path)
    if durable:
        _flush_one(os.path.dirname(path))


def _flush_one(path: Path | str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return
    except PermissionError as error:
        log.debug("Could not flush %s: %s", path, error)
        return
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush(paths: Collection[Path]) -> None:
    """Wait until these files and folders are on the disk."""
    if len(paths) < 16:
        for path in paths:
            _flush_one(path)
        return
    from concurrent.futures import ThreadPoolExecutor

    # A file system commits what is asked for at the same time in one go.
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(_flush_one, paths))


def write_json(path: Path, value: object) -> None:
    """Replace a JSON file in one step, durably."""
    write_whole(path, [json.dumps(value).encode()], durable=True)


def read_json(path: Path, default: Any = None) -> Any:
    """What a JSON file holds, or `default` if there is no such file. Raises Corrupt."""
    try:
        with io.FileIO(path) as file:
            return json.loads(file.readall())
    except (FileNotFoundError, NotADirectoryError):
        return default
    except ValueError:
        raise Corrupt(path) from None


def read_cache(path: Path, default: T) -> T:
    """Like `read_json`, for a file that can be made again. A corrupt one counts as missing."""
    try:
        return read_json(path, default)
    except Corrupt:
        log.warning("%s is corrupt, and is made again.", path)
        return default


def modified(path: Path | str) -> float:
    """A file's time of modification, or zero if it is not there."""
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0


def signature(status: os.stat_result) -> Signature:
    """What tells one version of a file from the next."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def listing(folder: Path | str, prefix: str = "") -> dict[str, Signature]:
    """The regular files below `folder`, by relative name. A link to a file counts as that file."""
    try:
        with os.scandir(folder) as listed:
            entries = list(listed)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    found = {}
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            found.update(listing(entry.path, f"{prefix}{entry.name}/"))
        elif not entry.name.startswith(DRAFT):
            try:
                status = entry.stat()
            except OSError:
                continue  # it has just been removed, or is a link that leads nowhere
            if stat.S_ISREG(status.st_mode):
                found[prefix + entry.name] = signature(status)
    return found


def is_installed(path: str) -> bool:
    """Whether it is part of Python or of a package that a node installs for itself."""
    return path.startswith(_PYTHON_AND_GPUPOOL) or "site-packages" in path or "dist-packages" in path


def inside(folder: Path, name: str) -> Path:
    """The path of `name` in `folder`. A name that would lead out of it is refused."""
    if name.startswith("/") or ".." in name.split("/"):
        raise GpuPoolError(f"The name {name!r} points outside its folder.")
    return folder / name


def zip_files(files: dict[str, bytes]) -> bytes:
    """A zip file of these contents, by name."""
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    return buffer.getvalue()
