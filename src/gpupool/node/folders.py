"""A job is a folder. This names its files, and frames its log."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpupool.node.files import Corrupt, read_json
from gpupool.node.wire import Refused

FORMAT = 1
ACTIVE = ("queued", "running")
UNFINISHED = ".unfinished"
"""Ends the name of a file that its job was cut off in the middle of."""
STDOUT, STDERR = 1, 2
REMARK = -1
"""The rank under which gpupool's own remarks are logged."""
_ENTRY = struct.Struct("!iBI")

Record = dict[str, Any]


def _entry(name: str) -> functools.cached_property[Path]:
    return functools.cached_property(lambda folder: folder.path / name)


class JobFolder:
    record = _entry("record.json")
    request = _entry("request.json")
    call = _entry("call")
    log = _entry("log")
    exception = _entry("exception")
    usage = _entry("usage.jsonl")
    results = _entry("results")
    output = _entry("output")
    archived = _entry("archived")
    finished = _entry("finished.json")
    # Only a worker's part has these two.
    sent = _entry("sent.json")
    fetched = _entry("fetched")

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_record(self) -> Record | None:
        return checked(read_json(self.record), self.record)

    def has_call(self) -> bool:
        return self.call.is_file() and self.call.stat().st_size > 0


def other_name(name: str, origin: str) -> str:
    """What a file is called when another has its name."""
    return f"{name}.from-{origin}"


def no_such_job(job: str) -> Refused:
    return Refused(f"There is no job {job!r}. `gpupool jobs` lists them.", "unknown")


def checked(record: Record | None, place: Path | str) -> Record | None:
    """A stored record, if it is one that this release can read."""
    if record is not None and not (isinstance(record, dict) and {"format", "id", "state"} <= record.keys()):
        raise Corrupt(place)
    if record and record["format"] > FORMAT:
        raise Refused(f"Job {record['id']} has format {record['format']}, from a newer gpupool. Upgrade gpupool.")
    return record


def log_entry(rank: int, stream: int, data: bytes) -> bytes:
    return _ENTRY.pack(rank, stream, len(data)) + data


def remark(text: str) -> bytes:
    return log_entry(REMARK, STDERR, f"{text}\n".encode(errors="replace"))


def take_entries(pending: bytearray) -> Iterator[tuple[int, int, bytes]]:
    """Remove the whole entries from the front of `pending`."""
    while len(pending) >= _ENTRY.size:
        rank, stream, size = _ENTRY.unpack_from(pending)
        end = _ENTRY.size + size
        if len(pending) < end:
            return
        data = bytes(pending[_ENTRY.size : end])
        del pending[:end]
        yield rank, stream, data


def whole_length(log: Path) -> int:
    """Where the last whole entry ends. A crash or a full disk can leave a part of one after it."""
    length, size = 0, log.stat().st_size
    with log.open("rb") as file:
        while len(header := file.read(_ENTRY.size)) == _ENTRY.size:
            end = length + _ENTRY.size + _ENTRY.unpack(header)[2]
            if end > size:
                break
            length = file.seek(end)
    return length
