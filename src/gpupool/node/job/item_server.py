"""The function of each job of a map with `reuse=True`. `protocol/items.py` says how it talks to the caller.

Its main thread hands items to an `ItemProcess` one at a time, so it knows which one a death or a timeout belongs to.
Another thread answers the caller.
"""

from __future__ import annotations

import collections
import os
import socket
import sys
import threading
import time
from dataclasses import replace
from typing import NamedTuple

from gpupool.node import masking
from gpupool.node.job import instruments
from gpupool.node.job.item_process import ItemProcess
from gpupool.protocol import items
from gpupool.protocol.items import Batch, ItemFailure, Outcome, Outcomes, Pickle
from gpupool.protocol.terminals import ITEMS_SOCKET
from gpupool.protocol.wire import BEAT_SECONDS, SILENCE_SECONDS, Link, LinkLost
from gpupool.util.log import ignoring
from gpupool.util.threads import in_background, logging_faults
from gpupool.util.units import show_duration


class _Queued(NamedTuple):
    position: int
    pickled: Pickle
    arrived: float


class _Server:
    """The items that a job holds, and the outcomes that it still owes."""

    def __init__(self, pickled_call: bytes, timeout: float | None, patience: float) -> None:
        self._pickled_call = pickled_call
        self._timeout = timeout
        self._patience = patience
        self._prefix = os.environ[instruments.RANK_VARIABLE]
        secrets = os.environ.get(masking.VARIABLE, "").split(",")
        self._masker = masking.Masker(os.environ[name] for name in secrets if name in os.environ)
        self._listener = socket.socket(socket.AF_UNIX)
        self._caller: socket.socket | None = None
        self._lock = threading.Lock()
        self._may_run = threading.Condition(self._lock)
        self._may_answer = threading.Condition(self._lock)
        self._queued: collections.deque[_Queued] = collections.deque()
        self._held = 0
        """How many items are queued or running."""
        self._answer_at = 0
        """The caller is answered when no more than these are held, so that the next batch comes in time."""
        self._ended: list[Outcome] = []
        self._ended_bytes = 0
        self._ended_seconds = 0.0
        self._number = 0
        self._answer = Outcomes([], [])
        self._answered: list[Outcome] = []
        """Those of the last answer. Only the next batch shows that they have arrived."""
        self._heard = time.monotonic()
        self._is_over = False
        self._is_abandoned = False
        self._process = self._new_process()

    def run(self) -> list[Outcome]:
        """Run items until the caller has no more, or is gone. Returns the outcomes that it may not have had."""
        path = os.path.join(os.path.dirname(self._prefix), ITEMS_SOCKET)
        self._listener.bind(f"{path}.new")
        self._listener.listen(8)
        # The worker connects as soon as it sees the name.
        os.rename(f"{path}.new", path)
        in_background(self._serve_caller)
        while item := self._next_item():
            began = time.monotonic()
            outcome = self._process.run(item.position, item.pickled, self._timeout)
            self._record(outcome, time.monotonic() - began)
        self._process.finish()
        return [*self._answered, *self._ended]

    def _new_process(self) -> ItemProcess:
        return ItemProcess(self._pickled_call, after_fork=self._close_sockets)

    def _close_sockets(self) -> None:
        self._listener.close()
        if self._caller:
            self._caller.close()

    def _next_item(self) -> _Queued | None:
        while True:
            with self._lock:
                self._may_run.wait_for(lambda: self._is_over or (self._queued and not self._is_full))
                if self._is_over:
                    return None
                if self._process.is_alive():
                    return self._queued.popleft()
            # The items stay queued meanwhile, and so go to other servers if this is slow.
            self._process = self._new_process()

    @property
    def _is_full(self) -> bool:
        return self._ended_bytes >= items.MOST_HELD_BYTES

    def _record(self, outcome: Outcome, seconds: float) -> None:
        if outcome.failure:
            failure, exception = self._masker.mask_error(outcome.failure, bytes(outcome.pickled))
            outcome = Outcome(outcome.position, exception, replace(failure, node=os.environ["GPUPOOL_NODE"]))
        with self._lock:
            if self._is_abandoned:
                return
            self._ended.append(outcome)
            self._ended_bytes += len(outcome.pickled)
            self._ended_seconds += seconds
            self._held -= 1
            if self._is_answer_due():
                self._may_answer.notify()

    # The rest runs in the caller's thread.

    def _serve_caller(self) -> None:
        has_finished = False
        with logging_faults("answering a map's caller"):
            self._hear()
            while not has_finished and (left := self._heard + self._patience - time.monotonic()) > 0:
                self._listener.settimeout(left)
                with ignoring("talking to a map's caller", LinkLost, OSError), self._listener.accept()[0] as stream:
                    self._caller = stream
                    stream.settimeout(min(SILENCE_SECONDS, self._patience))
                    self._converse(Link(stream))
                    has_finished = True
        if not has_finished:
            silence = show_duration(self._patience)
            print(f"gpupool: The map's caller has been silent for {silence}, so this job ends.", file=sys.stderr)
        with self._lock:
            self._is_over = True
            self._is_abandoned = not has_finished
            if self._is_abandoned and self._held > len(self._queued):
                self._process.interrupt()
            self._may_run.notify()

    def _hear(self) -> None:
        self._heard = time.monotonic()

    def _converse(self, link: Link) -> None:
        """Answer batches, up to the last."""
        while True:
            batch = link.receive(Batch)
            pickles = [items.receive_pickle(link, size, self._hear) for size in batch.sizes]
            self._hear()
            if batch.number > self._number:
                self._number = batch.number
                self._exchange(batch, pickles)
            link.send(self._answer)
            items.send_pickles(link, (outcome.pickled for outcome in self._answered), self._hear)
            if batch.is_last:
                return

    def _is_answer_due(self) -> bool:
        return self._held <= self._answer_at or self._is_full

    def _exchange(self, batch: Batch, pickles: list[bytearray]) -> None:
        """Queue a batch, wait until there is something to tell, and make that the answer."""
        began = time.monotonic()
        with self._lock:
            self._answered = []
            self._queued.extend(_Queued(*item, began) for item in zip(batch.positions, pickles, strict=True))
            self._answer_at = (self._held + len(pickles) + len(self._ended)) // 2
            self._held += len(pickles)
            self._may_run.notify()
            is_alone = self._held == 1 and not self._ended
            self._may_answer.wait_for(
                self._is_answer_due, BEAT_SECONDS if is_alone else min(batch.hold_seconds, BEAT_SECONDS)
            )
            handed_back = self._hand_back(batch.hold_seconds)
            ended, seconds = self._ended, self._ended_seconds
            self._answered, self._ended, self._ended_bytes, self._ended_seconds = ended, [], 0, 0
            is_stuck = self._held and not ended
            self._may_run.notify()
        if not is_stuck:
            instruments.note_progress(self._prefix)
        self._answer = Outcomes(
            positions=[outcome.position for outcome in ended],
            sizes=[len(outcome.pickled) for outcome in ended],
            failures=[ItemFailure(outcome.position, outcome.failure) for outcome in ended if outcome.failure],
            handed_back=handed_back,
            item_seconds=seconds,
            answer_seconds=time.monotonic() - began,
        )

    def _hand_back(self, hold_seconds: float) -> list[int]:
        """Give up the queued items, if the first has waited too long. One stays, so that the server has work."""
        if not self._queued or time.monotonic() - self._queued[0].arrived < hold_seconds:
            return []
        positions = []
        while self._queued and self._held > 1:
            positions.append(self._queued.pop().position)
            self._held -= 1
        return positions[::-1]


def serve_items(pickled_call: bytes, timeout: float | None, patience: float) -> list[Outcome]:
    """Run a map's items with the call's function and keywords. It ends after `patience` seconds with no caller."""
    return _Server(pickled_call, timeout, patience).run()
