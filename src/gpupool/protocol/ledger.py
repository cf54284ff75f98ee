"""What the head of a cloud pool has rented, and what that leaves of the pool's ttl and budget. Pure.

Each head keeps one ledger, in its folder and under `ledgers/` in the bucket, where its successor and `status` read it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field

from gpupool.errors import GpuPoolError
from gpupool.protocol.codec import decode
from gpupool.util.frozen import frozen

FORMAT = 1
LEDGERS = "ledgers/"
OVERHEAD_SECONDS = 1200
"""How long a node may bill outside its lifetime: while it boots, while it saves, and until its backstop acts."""


@frozen()
class Rental:
    """The time for which one machine bills: the head, or a node that it has launched."""

    node: str
    start: float
    usd_per_hour: float | None
    ceiling_usd_per_hour: float
    end: float | None = None
    """When it was first seen to be gone."""


@frozen(kw_only=True)
class Ledger:
    """One head's rentals. A run is the time that one ttl and one budget cover, and outlasts a head that is lost."""

    format: int = FORMAT
    run_started: float
    inherited_extension: float = 0
    """The seconds that `extend` had added under the run's earlier heads."""
    extension: float = 0
    saved: float
    """When its head was last known to be there."""
    is_over: bool = False
    """Its head has ended by a limit, and was not lost."""
    rentals: dict[str, Rental] = field(default_factory=dict)

    @property
    def most_usd(self) -> float:
        """The most that its rentals cost, if those that were running when it was saved were ended then."""
        latest_end = self.saved + OVERHEAD_SECONDS
        costs = (each.ceiling_usd_per_hour * ((each.end or latest_end) - each.start) for each in self.rentals.values())
        return sum(costs) / 3600

    @property
    def usd_per_hour(self) -> float:
        """The ceiling price of what was running when it was saved."""
        return sum(each.ceiling_usd_per_hour for each in self.rentals.values() if each.end is None)

    @property
    def whole_extension(self) -> float:
        """The seconds that `extend` has added to its run."""
        return self.inherited_extension + self.extension


def load_ledger(stored: object, name: str) -> Ledger:
    """A ledger from its JSON. One of a later format is refused."""
    ledger = decode(Ledger, stored)
    if ledger.format > FORMAT:
        raise GpuPoolError(f"The ledger {name} has format {ledger.format}, from a newer gpupool. Upgrade gpupool.")
    return ledger


def first_ledger(earlier: Sequence[Ledger], now: float, ttl: float | None) -> Ledger:
    """The ledger of a new head. It goes on with the run of one that was lost, unless that run's time is up."""
    last = max(earlier, key=lambda each: each.saved, default=None)
    if last is None or last.is_over or (ttl and now >= last.run_started + ttl + last.whole_extension):
        return Ledger(run_started=now, saved=now)
    return Ledger(run_started=last.run_started, inherited_extension=last.whole_extension, saved=now)


def usd_left(budget: float, own: Ledger, earlier: Sequence[Ledger], stack_started: float) -> float:
    """What a budget has left. Earlier heads count if they were of this run, or if other pools have run since then."""
    since = min(own.run_started, stack_started)
    return budget - own.most_usd - sum(each.most_usd for each in earlier if each.saved >= since)
