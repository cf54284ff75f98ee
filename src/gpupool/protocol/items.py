"""The messages between a map with `reuse=True` and an item server: the job that runs items for it on one slot.

The server listens on a terminal, as `protocol/terminals.py` has them. The caller sends a `Batch`, and the server
answers with `Outcomes`, in turns, while its process goes on with the items that it holds. Pickles follow their message
as raw bytes. A batch that is sent again, on a new link, gets the same answer and runs nothing twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import field
from typing import NamedTuple

from gpupool.protocol.failures import Failure
from gpupool.protocol.wire import CHUNK, Link, Message
from gpupool.util.frozen import frozen

MOST_HELD_BYTES = 32 << 20
"""A server that holds so much of items is sent no more, and one that holds so much of results starts no more."""

Pickle = bytes | bytearray


class Outcome(NamedTuple):
    """How one item ended. An item is known by its position among the map's inputs."""

    position: int
    pickled: Pickle
    """Its result. With a failure it is its exception, or empty."""
    failure: Failure | None = None


@frozen()
class Batch(Message):
    """More items for a server. An empty one only asks for outcomes, and shows that the caller is there."""

    op = "batch"
    number: int
    positions: list[int]
    sizes: list[int]
    hold_seconds: float
    """An item that has waited so long behind others is handed back, for a server that is free."""
    is_last: bool = False


@frozen()
class ItemFailure:
    """Why one item failed."""

    position: int
    failure: Failure


@frozen()
class Outcomes(Message):
    """The items that have ended since the last answer."""

    op = "outcomes"
    positions: list[int]
    sizes: list[int]
    failures: list[ItemFailure] = field(default_factory=list)
    handed_back: list[int] = field(default_factory=list)
    item_seconds: float = 0
    """How long these items ran, together."""
    answer_seconds: float = 0
    """How long the server kept the caller waiting. The rest of the caller's wait was the network's."""


def send_pickles(link: Link, pickles: Iterable[Pickle], on_progress: Callable[[], object] = lambda: None) -> None:
    """Send pickles back to back: small ones in one write, and large ones in pieces, since a write has a time limit."""
    gathered = bytearray()
    for pickled in pickles:
        if len(pickled) < CHUNK:
            gathered += pickled
            if len(gathered) < CHUNK:
                continue
            pickled = b""
        for data in (gathered, pickled):
            for start in range(0, len(data), CHUNK):
                link.write(memoryview(data)[start : start + CHUNK])
                on_progress()
        gathered = bytearray()
    if gathered:
        link.write(memoryview(gathered))


def receive_pickle(link: Link, size: int, on_progress: Callable[[], object] = lambda: None) -> bytearray:
    """Receive so many raw bytes."""
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        rest = rest[link.read_into(rest) :]
        on_progress()
    return data
