"""A node's list of what has happened to its pool's nodes and jobs."""

from __future__ import annotations

import collections
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from gpupool.protocol.codec import decode, to_json
from gpupool.protocol.events import Event, EventKind
from gpupool.util.log import ignoring

FILE_BYTES = 4 << 20
LONGEST_DETAIL = 500


class EventLog:
    """`events.jsonl`. When it is full it takes the place of `events.1.jsonl`, so the oldest events go."""

    def __init__(self, root: Path) -> None:
        self._path = root / "events.jsonl"
        self._older = root / "events.1.jsonl"
        self._descriptor: int | None = None
        self._size = 0
        self._lock = threading.Lock()
        self.added = 0
        """How many events this agent has recorded."""

    def add(self, kind: EventKind, subject: str, detail: str = "") -> None:
        """Record an event. On a full disk it is dropped."""
        first_line = detail.partition("\n")[0][:LONGEST_DETAIL]
        # The line break goes first, so that a line which a crash cut short spoils no other.
        line = b"\n" + to_json(Event(time.time(), kind, subject, first_line))
        with self._lock, ignoring("recording an event", OSError):
            descriptor = self._open()
            self._size += os.write(descriptor, line)
            self.added += 1

    def _open(self) -> int:
        if self._descriptor is not None and self._size >= FILE_BYTES:
            os.close(self._descriptor)
            self._descriptor = None
            self._path.replace(self._older)
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            self._size = os.fstat(self._descriptor).st_size
        return self._descriptor

    def read(self, subject: str | None, last: int) -> list[Event]:
        """The last events of one node or job, or of all, oldest first."""
        wanted = (event for event in self._all() if subject in (None, event.subject))
        return list(collections.deque(wanted, last))

    def _all(self) -> Iterator[Event]:
        with self._lock:
            texts = [path.read_bytes() for path in (self._older, self._path) if path.exists()]
        for text in texts:
            for line in filter(None, text.splitlines()):
                with ignoring("reading an event", ValueError):
                    yield decode(Event, json.loads(line))
