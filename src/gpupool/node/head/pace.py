"""Judges from its nodes' readings whether an attempt gets on, and which of its ranks hold the others up.

It reads no clock, so it can be tested with none.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gpupool.protocol.dumps import Activity, RankProgress
from gpupool.protocol.parts import Usage
from gpupool.protocol.records import SlowRank

# How long a rank's pulse may take to tell of a collective.
PULSE_SECONDS = 1.5

# A rank is looked at 5 times a second. So it is judged after 10 s, and mostly by its last 5 minutes.
FEWEST_LOOKS, MOST_LOOKS = 50, 1500
FEWEST_ADVANCES = 3
"""In how many readings it must have begun a collective. One long wait is no pattern."""
LEAST_SHARE = 0.2
"""How much more of their time the others must wait than it does."""
STANDARD_ERRORS = 4


@dataclass
class _Waits:
    """How much of its time a rank has been waiting."""

    node: str
    looks: float = 0
    waits: float = 0
    advances: int = 0

    @property
    def share(self) -> float:
        return self.waits / self.looks


class Pace:
    """What the readings of one attempt have shown."""

    def __init__(self, nodes: Iterable[str], now: float) -> None:
        self.ranks: dict[int, RankProgress] = {}
        """The latest reading of each."""
        self._waits: dict[int, _Waits] = {}
        self._heard = dict.fromkeys(nodes, now)
        self._progressed = now

    def note_progress(self, now: float) -> None:
        """Count this moment as one of progress."""
        self._progressed = now

    def note(self, node: str, usage: Usage, now: float) -> None:
        """Take in a node's reading."""
        self._heard[node] = now
        if usage.has_progressed:
            self.note_progress(now)
        for reading in usage.ranks:
            before, self.ranks[reading.rank] = self.ranks.get(reading.rank), reading
            waits = self._waits.setdefault(reading.rank, _Waits(node))
            if not (before and before.collectives):
                continue
            waits.looks += reading.looks
            waits.waits += reading.waits
            waits.advances += reading.collectives != before.collectives
            if waits.looks > MOST_LOOKS:
                waits.looks, waits.waits = waits.looks / 2, waits.waits / 2

    @property
    def stalled_for(self) -> float:
        """For how long every node is known to have made no progress. A node that is silent may have made some."""
        return max(min(self._heard.values()) - self._progressed - PULSE_SECONDS, 0)

    def slow_ranks(self) -> list[SlowRank]:
        """The ranks that wait far less than the others do, since those are waiting for them."""
        judged = {
            rank: waits
            for rank, waits in self._waits.items()
            if waits.looks >= FEWEST_LOOKS and waits.advances >= FEWEST_ADVANCES
        }
        shares = sorted(waits.share for waits in judged.values())
        if not shares:
            return []
        # Not the median, since all the ranks of one node in two may be slow.
        usual = shares[len(shares) * 3 // 4]
        slow = []
        for rank, waits in sorted(judged.items()):
            chance = STANDARD_ERRORS * math.sqrt(0.5 / waits.looks)
            if usual - waits.share > max(LEAST_SHARE, chance) and self.ranks[rank].activity is not Activity.FAILED:
                slow.append(SlowRank(rank, waits.node, round(usual - waits.share, 2)))
        return slow
