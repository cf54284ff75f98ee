"""Which slots a job gets. Pure."""

from __future__ import annotations

from typing import Any

Slots = dict[str, list[str]]


def runs_in_place(request: dict[str, Any]) -> bool:
    """Whether the job runs in its caller's own folder. Such a job may use the cards that its caller is using."""
    return not request["snapshot"]


def allot(request: dict[str, Any], sizes: dict[str, int], taken: set[tuple[str, str]]) -> Slots | None:
    """All that the request needs, on as few nodes as could ever hold it, or nothing.

    `sizes` has each node's number of slots of the kind asked for, the head first.
    """
    wanted, nodes = request["count"], request["nodes"]
    if not wanted:
        return {name: [] for name in [*sizes][:1]} or None
    if not nodes:
        largest = sorted(sizes.values(), reverse=True)
        nodes = next((n for n in range(1, len(largest) + 1) if sum(largest[:n]) >= wanted), len(largest))
    free = {
        name: [slot for n in range(size) if (name, slot := f"{request['slot']}{n}") not in taken]
        for name, size in sizes.items()
    }
    if nodes == 1:
        # The tightest fit leaves whole nodes for larger jobs.
        chosen = sorted((name for name in free if len(free[name]) >= wanted), key=lambda n: len(free[n]))[:1]
    else:
        chosen = sorted((name for name in free if free[name]), key=lambda n: -len(free[n]))[:nodes]
    if len(chosen) < nodes or sum(len(free[name]) for name in chosen) < wanted:
        return None
    given: Slots = {name: [] for name in sizes if name in chosen}
    while wanted:
        for name in given:
            if wanted and free[name]:
                given[name].append(free[name].pop(0))
                wanted -= 1
    return given
