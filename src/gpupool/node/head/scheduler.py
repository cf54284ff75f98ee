"""The one thread that owns the queue's state. Other threads post events to it."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpupool.node.head.queue import needs_tick, next_tick, step
from gpupool.node.head.queue_state import Action, QueueEvent, QueueState, Tick
from gpupool.util.threads import in_background, logging_faults

T = TypeVar("T")


class Scheduler:
    """Feeds events to the queue one at a time, and hands its actions to `perform` in their order."""

    def __init__(self, perform: Callable[[Action], None]) -> None:
        """`perform` runs in the scheduler's thread, so it must be quick, and must not post."""
        self._perform = perform
        self._state = QueueState()
        self._ticked_at = time.monotonic()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        in_background(self._run)

    def post(self, event: QueueEvent) -> list[Action]:
        """Wait until an event has been handled and the jobs that can start have. Returns the event's own actions."""

        def handle(state: QueueState) -> list[Action]:
            actions = self._step(event)
            if needs_tick(state, event):
                self._tick()
            return actions

        return self.read(handle)

    def read(self, question: Callable[[QueueState], T]) -> T:
        """What a function makes of the state, between two events."""
        answer: Future[T] = Future()

        def ask() -> None:
            try:
                answer.set_result(question(self._state))
            except Exception as error:
                answer.set_exception(error)

        self._inbox.put(ask)
        return answer.result()

    def _run(self) -> None:
        while True:
            # Counted from the last tick, since a job's pause may have ended during other work.
            wake_at = next_tick(self._state, self._ticked_at)
            timeout = None if wake_at is None else max(wake_at - time.monotonic(), 0)
            try:
                work = self._inbox.get(timeout=timeout)
            except queue.Empty:
                work = self._tick
            work()

    def _tick(self) -> None:
        self._ticked_at = time.monotonic()
        with logging_faults("starting jobs"):
            self._step(Tick())

    def _step(self, event: QueueEvent) -> list[Action]:
        actions = step(self._state, event, time.monotonic())
        for action in actions:
            with logging_faults(f"carrying out {type(action).__name__}"):
                self._perform(action)
        return actions
