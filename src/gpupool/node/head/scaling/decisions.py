"""The queue's decisions for a pool that sizes itself, other than a tick's. Pure."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpupool.node.head.fleet import AllocationChanged, AllocationEnded, BackOff, Fleet, ReleaseNodes
from gpupool.node.head.queue_state import Action, Demand, Finish, QueueState
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.records import JobState
from gpupool.protocol.scaling import Phase, Scaling, saving_seconds
from gpupool.util.units import count, show_duration

FIRST_PAUSE_SECONDS = 5
LONGEST_PAUSE_SECONDS = 600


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


def after_failure(state: QueueState, fleet: Fleet, ended: AllocationEnded, now: float) -> list[Action]:
    """Wait longer after each request that fails, and in the end fail the jobs that need one as large."""
    # Requests that were made together count once.
    is_news = now >= fleet.backoff.until
    failures = fleet.backoff.failures + is_news
    problem = ended.problem or ""
    if failures >= ended.tries:
        asked = len(fleet.allocations[ended.number].nodes)
        others = [each for each in fleet.allocations.values() if each.number != ended.number]
        sizes = [len(each.nodes) for each in others if each.phase is Phase.LIVE]
        held = max(sizes, default=0) if fleet.scaling.is_gang else sum(sizes)

        def needs_it(demand: Demand) -> bool:
            nodes = fleet.scaling.nodes_for(demand.shape) or 0
            return nodes >= asked and nodes > held

        if failed := _fail_waiting(state, Failure(FailureKind.SETUP, f"got no nodes for it. {problem}"), needs_it):
            # Whoever mends the cause and submits again should not have to wait.
            return [*failed, BackOff()]
    if not is_news:
        return []
    pause = min(FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, 16), LONGEST_PAUSE_SECONDS)
    return [BackOff(now + pause, failures, problem)]


def release_all(state: QueueState, fleet: Fleet) -> list[Action]:
    """Give back the allocations that have no job, since the pool has ended."""
    busy = {node for slots in state.running.values() for node in slots}
    unused = [each for each in fleet.allocations.values() if busy.isdisjoint(each.nodes)]
    return [ReleaseNodes(each.number, "its pool has ended") for each in unused]
