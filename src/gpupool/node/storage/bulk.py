"""Moves many objects at once, in bounded memory, and tells how far it has come."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from gpupool.node.storage.store import Denied, Store, StoreError
from gpupool.protocol.stored import PIECE_BYTES
from gpupool.util.units import show_bytes

log = logging.getLogger(__name__)

T = TypeVar("T")

# The bytes that may be on their way at one time. That sets the memory that a transfer takes, whatever it moves.
BYTES_IN_FLIGHT = 8 * PIECE_BYTES
# A file that is streamed holds only its next parts.
LARGEST_SHARE = 2 * PIECE_BYTES
PROGRESS_SECONDS = 5.0
PATIENT_PAUSES = (1, 5, 15, 30)
"""The seconds between further tries for a job, which would lose its GPUs or its work by giving up."""


class Stopped(Exception):
    """A transfer was given up, since nobody wants it any more."""


class Progress:
    """Counts a transfer's bytes, and while it lasts says how far it is, less often the longer it takes."""

    def __init__(
        self, doing: str = "", say: Callable[[str], None] | None = None, is_stopped: Callable[[], bool] = lambda: False
    ) -> None:
        self.total = 0
        self.done = 0
        self._doing = doing
        self._say = say
        self._is_stopped = is_stopped
        self._began = time.monotonic()
        self._due = self._began + PROGRESS_SECONDS
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raise Stopped if the transfer is to end."""
        if self._is_stopped():
            raise Stopped

    def add(self, size: int) -> None:
        """Count bytes as moved."""
        now = time.monotonic()
        with self._lock:
            self.done += size
            if not self._say or now < self._due:
                return
            seconds = now - self._began
            self._due = now + min(max(seconds / 2, PROGRESS_SECONDS), 60)
        speed = show_bytes(self.done / seconds)
        self._say(f"{self._doing}: {show_bytes(self.done)} of {show_bytes(self.total)}, at {speed}/s")


class Batches(Generic[T]):
    """Gives items to `work` in batches that suit a store, several at once. Its `with` block ends when all are done.

    After a failure it starts no further batch, and the first error is raised.
    """

    def __init__(self, store: Store, work: Callable[[list[T]], None], progress: Progress) -> None:
        self._store = store
        self._work = work
        self._progress = progress
        self._threads = ThreadPoolExecutor(store.at_once)
        self._items: list[T] = []
        self._size = 0
        self._batches_in_flight = self._bytes_in_flight = 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    def __enter__(self) -> Batches[T]:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None:
                self._send()
        finally:
            self._error = self._error or error
            self._threads.shutdown()
        if self._error and error is None:
            raise self._error

    def add(self, item: T, size: int) -> None:
        """Take one item. This waits while too much is on its way."""
        if self._size + size > PIECE_BYTES:
            self._send()
        self._items.append(item)
        self._size += size
        if len(self._items) >= self._store.batch or self._size >= PIECE_BYTES:
            self._send()

    def _send(self) -> None:
        if not self._items:
            return
        items, size = self._items, self._size
        self._items, self._size = [], 0
        share = min(size, LARGEST_SHARE)

        def has_room() -> bool:
            has_threads = self._batches_in_flight < 2 * self._store.at_once
            return has_threads and self._bytes_in_flight + share <= BYTES_IN_FLIGHT

        with self._changed:
            self._changed.wait_for(has_room)
            if self._error:
                raise self._error
            self._progress.check()
            self._batches_in_flight += 1
            self._bytes_in_flight += share
        self._threads.submit(self._run, items, size, share)

    def _run(self, items: list[T], size: int, share: int) -> None:
        try:
            if not self._error:
                self._work(items)
                self._progress.add(size)
        except BaseException as error:
            self._error = self._error or error
        finally:
            items.clear()
            with self._changed:
                self._batches_in_flight -= 1
                self._bytes_in_flight -= share
                self._changed.notify()


def patiently(work: Callable[[], T], pauses: Sequence[int], progress: Progress) -> T:
    """Do something with a store, and again after each pause for as long as it fails in a way that may pass."""
    for pause in pauses:
        try:
            return work()
        except Denied:
            raise
        except StoreError as error:
            log.info("Trying again in %d s: %s", pause, error)
        for _ in range(pause):
            progress.check()
            time.sleep(1)
    return work()


def delete_all(store: Store, keys: Iterable[str]) -> None:
    """Remove many objects."""
    with Batches[str](store, store.delete, Progress()) as batches:
        for key in keys:
            batches.add(key, 0)
