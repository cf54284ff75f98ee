"""The queue's decisions for a pool that sizes itself, other than a tick's. Pure."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from gpupool.node.head.fleet import (
    START_TRIES,
    Allocation,
    AllocationChanged,
    BackOff,
    Fleet,
    NoteFull,
    ReleaseNodes,
    RequestRefused,
    site_of,
)
from gpupool.node.head.queue_state import Action, Demand, Finish, QueueState
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.records import JobState
from gpupool.protocol.scaling import Phase, Scaling, saving_seconds
from gpupool.util.units import count, show_duration

FIRST_PAUSE_SECONDS = 5
LONGEST_PAUSE_SECONDS = 600
# Stock comes and goes by the minute, and asking a cloud bothers nobody.
LONGEST_CLOUD_PAUSE_SECONDS = 60


def misfit(scaling: Scaling, demand: Demand) -> Failure | None:
    """Why the pool can never run a job, if the definition tells."""
    if scaling.nodes_for(demand.shape) is None:
        most = count(scaling.most, "node")
        return Failure(FailureKind.TOO_LARGE, f"can have {most}, too few for this job. Ask for less, or raise `nodes`")
    longest = scaling.time_limit - saving_seconds(scaling.time_limit) if scaling.time_limit else math.inf
    return _too_long(longest) if demand.seconds > longest else None


def _too_long(longest: float) -> Failure:
    problem = f"gets allocations in which a job has {show_duration(longest)}, less than this one's timeout"
    remedy = "Raise the pool's `time_limit`, or leave out the timeout: the job then goes on in the next allocation"
    return Failure(FailureKind.SETUP, f"{problem}. {remedy}")


def _fail_waiting(state: QueueState, failure: Failure, is_meant: Callable[[Demand], bool]) -> list[Action]:
    lines = [line for demand, line in state.waiting.items() if is_meant(demand)]
    return [Finish(job, JobState.FAILED, failure) for line in lines for _, job in line]


def fail_too_long(state: QueueState, change: AllocationChanged) -> list[Action]:
    """End the jobs whose timeout no allocation holds. They would ask for one after another."""
    return _fail_waiting(state, _too_long(change.longest_job), lambda demand: demand.seconds > change.longest_job)


def after_refusal(state: QueueState, fleet: Fleet, refused: RequestRefused, now: float) -> list[Action]:
    """Look elsewhere, wait longer after each request that is refused, or give up if the refusal is final."""
    if not (allocations := fleet.of_request(refused.request)):
        return []
    if refused.is_final:
        return _give_up(state, fleet, allocations, refused.problem, now)
    if site := allocations[0].site:
        return [NoteFull(site)]
    return [_longer_pause(fleet, refused.problem, now)] if now >= fleet.backoff.until else []


def after_failed_start(state: QueueState, fleet: Fleet, number: int, problem: str, now: float) -> list[Action]:
    """Wait longer after each allocation that got its machines and took no work, and in the end give up."""
    # Those that fail together count once.
    if now < fleet.backoff.until:
        return []
    failed_starts = fleet.backoff.failed_starts + 1
    if failed_starts >= START_TRIES:
        return _give_up(state, fleet, [fleet.allocations[number]], problem, now)
    return [replace(_longer_pause(fleet, problem, now), failed_starts=failed_starts)]


def _longer_pause(fleet: Fleet, problem: str, now: float) -> BackOff:
    was = fleet.backoff
    longest = LONGEST_CLOUD_PAUSE_SECONDS if fleet.scaling.has_zones else LONGEST_PAUSE_SECONDS
    pause = min(FIRST_PAUSE_SECONDS * 2 ** min(was.failures, 16), longest)
    return replace(was, until=now + pause, failures=was.failures + 1, problem=problem)


def _give_up(state: QueueState, fleet: Fleet, failed: list[Allocation], problem: str, now: float) -> list[Action]:
    """Fail the jobs that need as many nodes as could not be had, and more than the pool holds."""
    asked = sum(len(each.nodes) for each in failed)
    held: Counter[str] = Counter()
    for each in fleet.allocations.values():
        if each.phase is Phase.LIVE and each not in failed:
            held[site_of(each, fleet.scaling)] += len(each.nodes)

    def needs_it(demand: Demand) -> bool:
        nodes = fleet.scaling.nodes_for(demand.shape) or 0
        return nodes >= asked and nodes > max(held.values(), default=0)

    finished = _fail_waiting(state, Failure(FailureKind.SETUP, f"got no nodes for it. {problem}"), needs_it)
    # Whoever mends the cause and submits again should not have to wait.
    until = 0 if finished else _longer_pause(fleet, problem, now).until
    return [*finished, BackOff(until, problem=problem, has_given_up=True)]


def release_all(state: QueueState, fleet: Fleet) -> list[Action]:
    """Give back the allocations that have no job, since the pool has ended."""
    busy = {node for slots in state.running.values() for node in slots}
    unused = [each for each in fleet.allocations.values() if busy.isdisjoint(each.nodes)]
    return [ReleaseNodes(each.number, "its pool has ended") for each in unused]
