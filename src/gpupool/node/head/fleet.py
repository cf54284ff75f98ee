"""What the queue knows of a pool that sizes itself, with the events and the actions that concern its allocations."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from gpupool.protocol.failures import Failure
from gpupool.protocol.scaling import Phase, Scaling

START_TRIES = 3
"""For an allocation that got its machines and took no work: one bad machine must not fail a job."""


@dataclass(frozen=True)
class Allocation:
    """Nodes that come and go together."""

    number: int
    nodes: tuple[str, ...]
    request: int
    """The number of the first of the allocations that were asked for with it. They all come, or none does."""
    site: str | None = None
    """On a cloud: its type of machine and its zone, once those are known."""
    phase: Phase = Phase.PENDING
    reason: str = "Waiting for new nodes."
    """What the jobs that wait for it are told."""
    ends_at: float = math.inf
    """When its jobs must stop, to have saved by its time limit."""
    idle_since: float | None = None
    """Since when no job has run on it, or waited for it to come."""


def site_of(allocation: Allocation, scaling: Scaling) -> str:
    """What an allocation has in common with all the others that a job on it can also have."""
    if scaling.is_gang or scaling.has_zones:
        return allocation.site or f"request {allocation.request}"
    return "anywhere"


# Events.


@dataclass(frozen=True)
class RangeChanged:
    """These are the pool's settings now. `found` are the allocations that an earlier agent asked for."""

    scaling: Scaling
    found: tuple[Allocation, ...] = ()


@dataclass(frozen=True)
class AllocationChanged:
    """The fields are those of `Allocation`. One that is leaving stays so."""

    number: int
    phase: Phase
    reason: str = Allocation.reason
    ends_at: float = math.inf
    longest_job: float = math.inf
    """The longest timeout that fits in a new allocation, by what this one has shown."""


@dataclass(frozen=True)
class AllocationEnded:
    """An allocation is gone, though the queue did not release it."""

    number: int
    problem: str | None = None
    """Why it never took work, though it got its machines."""


@dataclass(frozen=True)
class RequestPlaced:
    """A request's machines are of this site."""

    request: int
    site: str


@dataclass(frozen=True)
class RequestRefused:
    """A request got no machines, so its allocations are gone."""

    request: int
    problem: str
    is_final: bool
    """Asking again would not help."""


ScalingEvent = RangeChanged | AllocationChanged | AllocationEnded | RequestPlaced | RequestRefused

# Actions.


@dataclass(frozen=True)
class RequestNodes:
    """Ask for all of these allocations at once. If they have a site, no other will do."""

    allocations: tuple[Allocation, ...]


@dataclass(frozen=True)
class ReleaseNodes:
    """Give back an allocation that has no job. Its nodes' names are free at once."""

    number: int
    why: str


@dataclass(frozen=True)
class NoteIdle:
    """An allocation has become idle, or with None is in use again."""

    number: int
    since: float | None


@dataclass(frozen=True)
class Evict:
    """Stop the jobs of an allocation whose time is up. They may be retried elsewhere."""

    number: int
    jobs: tuple[str, ...]
    why: Failure


@dataclass(frozen=True)
class BackOff:
    """Ask for no allocation until then, since so many requests in a row have failed."""

    until: float = 0
    failures: int = 0
    problem: str = ""
    failed_starts: int = 0
    """How many of those requests got machines that took no work."""
    has_given_up: bool = False
    """Ask only for a job that cannot do with the nodes that are there."""


@dataclass(frozen=True)
class NoteFull:
    """A site has refused more nodes, so a job that it is too small for gets all of its nodes elsewhere."""

    site: str


ScalingAction = RequestNodes | ReleaseNodes | NoteIdle | Evict | BackOff | NoteFull


@dataclass
class Fleet:
    """A pool's range and its allocations. Only `apply` changes it."""

    scaling: Scaling
    allocations: dict[int, Allocation] = field(default_factory=dict)
    next_number: int = 0
    backoff: BackOff = BackOff()
    full_sites: set[str] = field(default_factory=set)

    def apply(self, change: ScalingEvent | ScalingAction) -> None:
        """Take note of an action, or of an event."""
        match change:
            case RangeChanged(scaling, found):
                self.scaling = scaling
                self.backoff = BackOff()
                for allocation in found:
                    self._add(allocation)
            case RequestNodes(allocations):
                for allocation in allocations:
                    self._add(allocation)
            case RequestPlaced(request, site):
                self.allocations |= {each.number: replace(each, site=site) for each in self.of_request(request)}
            case RequestRefused(request):
                for allocation in self.of_request(request):
                    del self.allocations[allocation.number]
            case NoteFull(site):
                self.full_sites.add(site)
            case AllocationChanged(number) if number in self.allocations:
                self._change(self.allocations[number], change)
            case AllocationEnded(number) | ReleaseNodes(number):
                self.allocations.pop(number, None)
            case NoteIdle(number, since):
                self.allocations[number] = replace(self.allocations[number], idle_since=since)
            case Evict(number):
                self.allocations[number] = replace(self.allocations[number], phase=Phase.LEAVING, ends_at=math.inf)
            case BackOff():
                self.backoff = change

    def of_request(self, request: int) -> list[Allocation]:
        """The allocations that are left of one request."""
        return [each for each in self.allocations.values() if each.request == request]

    def _add(self, allocation: Allocation) -> None:
        self.allocations[allocation.number] = allocation
        self.next_number = max(self.next_number, allocation.number + 1)

    def _change(self, was: Allocation, change: AllocationChanged) -> None:
        if was.phase is Phase.LEAVING:
            return
        if was.phase is Phase.PENDING and change.phase is Phase.LIVE:
            self.backoff = BackOff()
            self.full_sites.clear()
        self.allocations[was.number] = replace(was, phase=change.phase, reason=change.reason, ends_at=change.ends_at)

    def refusal(self, now: float) -> str | None:
        """Why it is not asking for the nodes that it lacks, if something has gone wrong."""
        if self.backoff.has_given_up:
            return (
                f"It has stopped asking for nodes, until a job cannot do without or `up` is run. {self.backoff.problem}"
            )
        return f"It waits to ask for nodes again. {self.backoff.problem}" if now < self.backoff.until else None

    def moments(self) -> list[float]:
        """The moments at which there is something to decide, with no other event."""
        moments = [self.backoff.until]
        for allocation in self.allocations.values():
            moments += [allocation.ends_at, self.released_at(allocation)]
        return [moment for moment in moments if moment < math.inf]

    def released_at(self, allocation: Allocation) -> float:
        """When an allocation will have been idle for long enough."""
        if allocation.idle_since is None or self.scaling.release_after is None:
            return math.inf
        return allocation.idle_since + self.scaling.release_after
