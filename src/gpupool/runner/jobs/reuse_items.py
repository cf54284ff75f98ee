"""The items of a map with `reuse=True`: which wait, which a server holds, and how each has ended."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterable, Mapping


class Items:
    """Each is known by its position. Any thread may use it."""

    def __init__(self, count: int, retries: int) -> None:
        self.results: list[object] = [None] * count
        self.failures: dict[int, Exception] = {}
        self.done = 0
        self.changed = threading.Condition()
        self._retries = retries
        self._retried: collections.Counter[int] = collections.Counter()
        self._waiting = collections.deque(range(count))
        self._held: dict[object, set[int]] = {}
        """By server. One that holds none is left out."""
        self._is_cancelled = False

    @property
    def is_over(self) -> bool:
        """Whether all have ended, or the map is cancelled."""
        return self._is_cancelled or self.done == len(self.results)

    @property
    def is_drained(self) -> bool:
        """Whether a free server would get nothing: none waits, and no server has one to hand back."""
        with self.changed:
            return self.is_over or not (self._waiting or any(len(held) > 1 for held in self._held.values()))

    def wait_for_work(self, timeout: float | None = None, until_drained: bool = False) -> bool:
        """Wait until an item is free to take, and say whether one is. It also ends when none can come any more."""
        with self.changed:
            self.changed.wait_for(
                lambda: self._waiting or (self.is_drained if until_drained else self.is_over), timeout
            )
            return bool(self._waiting) and not self.is_over

    def held_by(self, server: object) -> set[int]:
        """Those that a server has taken and not accounted for."""
        with self.changed:
            return set(self._held.get(server, ()))

    def take(self, server: object) -> int | None:
        """Give a server the next one that waits, if any does."""
        with self.changed:
            if not self._waiting or self._is_cancelled:
                return None
            position = self._waiting.popleft()
            self._held.setdefault(server, set()).add(position)
            if not self._waiting:
                self.changed.notify_all()
            return position

    def succeed(self, server: object, results: Mapping[int, object]) -> None:
        """Record the results of some that a server held."""
        with self.changed:
            for position, result in results.items():
                self.results[position] = result
            self.done += len(results)
            self._release(server, results)

    def fail(self, server: object, position: int, error: Exception, may_retry: bool = False) -> None:
        """Record the error of one that a server held, or let it wait again if it has a retry left."""
        with self.changed:
            if may_retry and self._retried[position] < self._retries:
                self._retried[position] += 1
                self.hand_back(server, [position])
            else:
                self.failures[position] = error
                self.succeed(server, {position: error})

    def hand_back(self, server: object, positions: list[int]) -> None:
        """Let some that a server held wait again, ahead of the others."""
        with self.changed:
            self._waiting.extendleft(reversed(positions))
            self._release(server, positions)

    def fail_waiting(self, error: Exception) -> None:
        """Fail all that wait, since no server is left for them."""
        while (position := self.take(self)) is not None:
            self.fail(self, position, error)

    def cancel(self) -> None:
        """Give out no more."""
        with self.changed:
            self._is_cancelled = True
            self.changed.notify_all()

    def _release(self, server: object, positions: Iterable[int]) -> None:
        held = self._held.get(server, set())
        held.difference_update(positions)
        if not held:
            self._held.pop(server, None)
        self.changed.notify_all()
