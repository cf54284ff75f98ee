"""The head's side of a `Provider`: how one kind of pool gets nodes and gives them back.

A kind that takes a range has a module `allocator` in its package under `clouds/`, with a class `KindAllocator`. It
runs in the head's agent, so it may import only what a node has.
"""

from __future__ import annotations

import abc
import importlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from gpupool.protocol.nodes import NodeSettings
from gpupool.protocol.scaling import Phase, Scaling


@dataclass(frozen=True)
class Order:
    """An allocation, as its allocator is told of it. The head has made its nodes' folders."""

    token: str
    """Random, and stored before the allocation is asked for. So the next agent finds it, if this one dies then."""
    folders: list[Path]
    log: Path
    """For what it prints until its agents keep logs of their own."""
    end_mark: Path
    """A file that it may leave as it ends, so that the head looks at once."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What an allocator knows of an allocation that is not gone. LIVE means only that it has its machines."""

    title: str
    phase: Phase
    reason: str | None = None
    starts_at: float | None = None
    time_limit: float | None = None
    seconds_left: float | None = None


class AllocatorError(Exception):
    """An allocator could not do what it was asked. The text has the cause and the remedy, in whole sentences."""

    def __init__(self, text: str, is_final: bool = False) -> None:
        super().__init__(text)
        self.is_final = is_final
        """Asking again would not help."""


class Allocator(abc.ABC):
    """Requests, lists and releases allocations. Each method may raise AllocatorError."""

    shortest_pause: float
    """The fewest seconds between two calls of `look`."""
    longest_pause: float
    """The seconds between them while nothing changes."""

    @abc.abstractmethod
    def request(self, order: Order, scaling: Scaling, head: NodeSettings) -> None:
        """Ask for machines that run `gpupool.node.launched.run` on the order's folders. It does not wait for them."""

    @abc.abstractmethod
    def look(self, orders: Collection[Order], scaling: Scaling) -> dict[str, Report]:
        """The allocations that are not gone, by token."""

    @abc.abstractmethod
    def release(self, order: Order, scaling: Scaling) -> None:
        """Begin to end an allocation. Doing so twice is harmless."""


def allocator_for(scaling: Scaling) -> Allocator:
    """A new allocator for a pool's kind."""
    return importlib.import_module(f"gpupool.clouds.{scaling.kind}.allocator").KindAllocator()
