"""Tells when a GPU fault follows a job from node to node. Retries, or a map, would else drain the whole pool."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)

# Real faults are days apart in a pool of this size, so two alike within this time have one cause.
MEMORY_SECONDS = 3600


class Suspicion(Generic[Node]):
    """The GPU faults that jobs have lately met. Jobs of one name count as one."""

    def __init__(self) -> None:
        self._met: dict[tuple[str, str, Node], float] = {}
        """Until when each job's name, symptom and node are remembered."""
        self._lock = threading.Lock()

    def note(
        self, job: str, symptoms: Mapping[Node, str], now: float, longer_by: float
    ) -> tuple[str, list[Node]] | None:
        """Take in what an attempt met. Returns a symptom that has followed its job, with the nodes that showed it."""
        with self._lock:
            self._met = {key: until for key, until in self._met.items() if until > now}
            for node, symptom in symptoms.items():
                self._met[job, symptom, node] = now + MEMORY_SECONDS + longer_by
            for symptom in symptoms.values():
                nodes = [node for *key, node in self._met if key == [job, symptom]]
                if len(nodes) > 1:
                    return symptom, nodes
        return None
