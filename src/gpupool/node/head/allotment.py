"""Chooses the slots that a job gets. Pure."""

from __future__ import annotations

from collections.abc import Set

from gpupool.protocol.request import Shape

Slots = dict[str, list[str]]
"""The names of slots, such as `gpu0`, by node."""
NodeSlot = tuple[str, str]
"""A node's name, and that of one of its slots."""


def allot(shape: Shape, sizes: dict[str, int], taken: Set[NodeSlot] = frozenset()) -> Slots | None:
    """All the slots of a shape, on as few nodes as could ever hold it, or None if they are not free.

    `sizes` has each node's number of slots of the kind asked for, the head first.
    """
    if not sizes:
        return None
    if not shape.count:
        return {next(iter(sizes)): []}
    nodes = shape.nodes or _fewest_nodes(shape.count, sizes)
    kind = shape.slot.value
    free = {}
    for node, size in sizes.items():
        names = [f"{kind}{number}" for number in range(size)]
        free[node] = [name for name in names if (node, name) not in taken]
    chosen = _choose_nodes(free, nodes, shape.count)
    if len(chosen) < nodes or sum(len(free[node]) for node in chosen) < shape.count:
        return None
    return _deal({node: free[node] for node in sizes if node in chosen}, shape.count)


def _fewest_nodes(count: int, sizes: dict[str, int]) -> int:
    total = 0
    for nodes, size in enumerate(sorted(sizes.values(), reverse=True), 1):
        total += size
        if total >= count:
            return nodes
    return len(sizes)


def _choose_nodes(free: Slots, nodes: int, count: int) -> set[str]:
    if nodes == 1:
        # The tightest fit leaves whole nodes for larger jobs.
        fitting = [node for node in free if len(free[node]) >= count]
        return set(sorted(fitting, key=lambda node: len(free[node]))[:1])
    usable = [node for node in free if free[node]]
    return set(sorted(usable, key=lambda node: -len(free[node]))[:nodes])


def _deal(free: Slots, count: int) -> Slots:
    """Take one slot from each node in turn, so that they get about the same number."""
    given: Slots = {node: [] for node in free}
    while count:
        for node, names in free.items():
            if count and names:
                given[node].append(names.pop(0))
                count -= 1
    return given
