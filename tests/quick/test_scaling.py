"""The queue of a pool that sizes itself: single decisions, and seeded weeks of work."""

import pytest

from gpupool.node.head import fleet
from gpupool.node.head import queue_state as q
from gpupool.node.head.queue import MOST_FREE_ATTEMPTS
from gpupool.protocol.failures import NOTICE, Failure, FailureKind
from gpupool.protocol.records import JobState
from gpupool.protocol.scaling import Phase
from tests.support.scaling_simulation import GPUS, RELEASE_AFTER, Pool, Week, scaling

both_ways = pytest.mark.parametrize("is_gang", [False, True])


@pytest.mark.parametrize("seed", range(40))
def test_after_a_week_every_job_has_ended_and_the_pool_is_back_at_its_least(seed):
    week = Week(seed).work(bursts=25).run(7 * 86400)
    assert not week.state.jobs and len(week.did(q.Finish)) == len(week.did(q.Enqueue)) > 0
    held = sum(len(each.nodes) for each in week.allocations.values())
    backoff = week.state.fleet.backoff
    assert held == week.scaling.least or week.now < backoff.until or backoff.has_given_up


def test_the_weeks_reach_every_action_that_concerns_allocations():
    reached = {type(action) for seed in range(10) for action in Week(seed).work(bursts=25).log}
    assert reached >= set(fleet.ScalingAction.__args__)


@both_ways
def test_a_sweep_asks_for_as_many_single_nodes_as_it_fills(is_gang):
    pool = Pool(is_gang=is_gang)
    for _ in range(2 * GPUS + 1):
        pool.submit()
    assert pool.requested() == [1, 1, 1]


@both_ways
def test_a_long_sweep_stops_at_the_top_of_the_range(is_gang):
    pool = Pool(most=2, is_gang=is_gang)
    for _ in range(100):
        pool.submit()
    assert pool.requested() == [1, 1]


@pytest.mark.parametrize(("is_gang", "requested"), [(False, [1, 1, 1]), (True, [1, 3])])
def test_a_larger_job_gets_the_nodes_that_it_lacks_or_an_allocation_of_its_own(is_gang, requested):
    pool = Pool(is_gang=is_gang)
    small = pool.submit()
    pool.grant(0)
    pool.post(q.AttemptEnded(small, None))
    pool.submit(3 * GPUS)
    assert pool.requested() == requested


@pytest.mark.parametrize("shape", [{"gpus": 2 * GPUS + 1}, {"gpus": 3, "nodes": 3}, {"gpus": GPUS + 1, "nodes": 1}])
def test_a_job_larger_than_the_range_is_refused(shape):
    pool = Pool(most=2)
    pool.submit(**shape)
    assert [action.kind for action in pool.did(q.Reject)] == [FailureKind.TOO_LARGE] and not pool.requested()


@both_ways
def test_an_idle_allocation_goes_after_release_after_and_use_starts_that_anew(is_gang):
    pool = Pool(is_gang=is_gang)
    job = pool.submit()
    pool.grant(0)
    for _ in range(2):
        pool.post(q.AttemptEnded(job, None))
        pool.wait(RELEASE_AFTER - 1)
        job = pool.submit()
    pool.wait(10 * RELEASE_AFTER)
    pool.post(q.AttemptEnded(job, None))
    pool.wait(RELEASE_AFTER - 1)
    assert not pool.did(fleet.ReleaseNodes)
    pool.wait(1)
    assert not pool.allocations


def test_a_pending_allocation_outlives_a_cancelled_job_for_the_next_to_use():
    pool = Pool(is_gang=True)
    pool.post(q.Withdrawn(pool.submit(), Failure(FailureKind.CANCELLED, "was cancelled")))
    pool.wait(RELEASE_AFTER - 1)
    pool.submit()
    pool.wait(10 * RELEASE_AFTER)
    assert pool.requested() == [1] and list(pool.allocations) == [0]


def test_a_small_job_passes_one_whose_allocation_is_pending():
    pool = Pool(is_gang=True)
    first = pool.submit()
    pool.grant(0)
    pool.submit(2 * GPUS)
    small = pool.submit()
    assert list(pool.state.running) == [first, small]


def test_no_job_passes_one_that_a_running_jobs_end_makes_room_for():
    pool = Pool(is_gang=True)
    first = pool.submit()
    pool.grant(0)
    whole = pool.submit(GPUS)
    pool.submit()
    assert list(pool.state.running) == [first]
    pool.post(q.AttemptEnded(first, None))
    assert list(pool.state.running) == [whole]


def test_in_a_full_range_small_allocations_drain_and_make_way_for_a_large_one():
    pool = Pool(most=2, is_gang=True)
    jobs = [pool.submit(GPUS), pool.submit(GPUS)]
    pool.grant(0), pool.grant(1)
    pool.submit(2 * GPUS)
    pool.submit()
    for job in jobs:
        pool.post(q.AttemptEnded(job, None))
    assert pool.requested() == [1, 1, 2] and not pool.state.running


def test_a_job_is_not_started_where_its_timeout_does_not_fit():
    pool = Pool(is_gang=True)
    first = pool.submit()
    pool.grant(0, lasts=1000)
    pool.wait(500)
    late = pool.submit(seconds=600)
    assert list(pool.state.running) == [first]
    pool.grant(1, lasts=1000)
    assert list(pool.state.running[late]) == ["node-1"]


def test_a_timeout_beyond_the_time_limit_is_refused():
    pool = Pool(time_limit=3600)
    pool.submit(seconds=3500)
    assert "a job has 55m, less than this one's timeout" in pool.did(q.Reject)[0].message


def test_a_timeout_that_a_new_allocation_cannot_hold_fails_the_job_and_asks_for_no_other():
    pool = Pool(is_gang=True)
    pool.submit(seconds=2000)
    pool.grant(0, lasts=1000)
    assert [action.state for action in pool.did(q.Finish)] == [JobState.FAILED] and pool.requested() == [1]


def attempts_until_it_fails(has_advanced, failure):
    pool = Pool(is_gang=True)
    job = pool.submit(retries=3)
    pool.grant(0)
    while job in pool.state.jobs:
        pool.post(q.AttemptEnded(job, failure, has_advanced=has_advanced))
    return len(pool.did(q.StartAttempt))


def test_only_a_notice_after_progress_takes_no_retry_and_even_that_has_an_end():
    assert attempts_until_it_fails(False, NOTICE) == 4
    assert attempts_until_it_fails(True, Failure(FailureKind.NODE, "was lost")) == 4
    assert attempts_until_it_fails(True, NOTICE) == MOST_FREE_ATTEMPTS + 3


def test_at_the_time_limit_the_jobs_are_stopped_and_the_allocation_goes_when_they_have_saved():
    pool = Pool(most=1, is_gang=True)
    job = pool.submit()
    pool.grant(0, lasts=1000)
    pool.wait(1000)
    (evict,) = pool.did(fleet.Evict)
    assert evict.jobs == (job,) and list(pool.allocations) == [0]
    pool.post(q.AttemptEnded(job, evict.why))
    assert [each.phase for each in pool.allocations.values()] == [Phase.PENDING]


def test_failed_requests_are_repeated_ever_later_and_the_third_fails_the_job():
    pool = Pool()
    pool.submit()
    for number, pause in enumerate([5, 10]):
        pool.post(fleet.AllocationEnded(number, "It broke."))
        pool.wait(pause - 0.1)
        assert not pool.allocations
        pool.wait(0.1)
    pool.post(fleet.AllocationEnded(2, "It broke."))
    assert [action.failure.message for action in pool.did(q.Finish)] == ["got no nodes for it. It broke."]


def test_a_refusal_of_a_large_allocation_leaves_the_small_jobs_waiting():
    pool = Pool(is_gang=True)
    large, small = pool.submit(3 * GPUS), pool.submit()
    pool.post(fleet.RequestRefused(0, "Too many nodes.", is_final=True))
    assert [action.job for action in pool.did(q.Finish)] == [large] and list(pool.state.jobs) == [small]


def test_a_problem_that_will_pass_fails_no_job_however_long_it_lasts():
    pool = Pool()
    job = pool.submit()
    for number in range(30):
        pool.post(fleet.RequestRefused(number, "Its controller is down.", is_final=False))
        pool.wait(600)
    pool.grant(30)
    assert list(pool.state.running) == [job]


def test_a_refusal_fails_no_job_that_the_live_nodes_can_run():
    pool = Pool(is_gang=True)
    jobs = [pool.submit(GPUS), pool.submit(GPUS)]
    pool.grant(0)
    pool.post(fleet.RequestRefused(1, "One job at a time.", is_final=True))
    assert list(pool.state.jobs) == jobs


def test_the_allocations_of_an_earlier_agent_are_used_and_not_asked_for_again():
    pool = Pool(is_gang=True)
    pool.post(fleet.RangeChanged(pool.scaling, (fleet.Allocation(0, ("node-2", "node-3"), 0),)))
    pool.submit(2 * GPUS), pool.submit()
    assert pool.did(fleet.RequestNodes) == [fleet.RequestNodes((fleet.Allocation(1, ("node-0",), 1),))]


def test_after_up_has_shrunk_the_range_the_jobs_that_it_cannot_hold_fail():
    pool = Pool()
    large, _ = pool.submit(4 * GPUS), pool.submit()
    pool.post(fleet.RangeChanged(scaling(most=2)))
    assert [action.job for action in pool.post(q.PoolResized()) if isinstance(action, q.Finish)] == [large]


def up_in(pool, request, site):
    pool.post(fleet.RequestPlaced(request, site))
    for each in pool.state.fleet.of_request(request):
        pool.grant(each.number)


def after_losing_one_of_two():
    pool = Pool(has_zones=True)
    job = pool.submit(2 * GPUS)
    up_in(pool, 0, "zone a")
    pool.post(fleet.AllocationEnded(1))
    pool.post(q.AttemptEnded(job, NOTICE))
    return pool


def test_on_a_cloud_a_lost_node_is_replaced_beside_the_one_that_is_left():
    first, second = after_losing_one_of_two().did(fleet.RequestNodes)
    assert [each.site for each in first.allocations] == [None, None]
    assert [each.site for each in second.allocations] == ["zone a"]


def test_when_that_zone_is_full_the_job_gets_all_its_nodes_elsewhere():
    pool = after_losing_one_of_two()
    pool.post(fleet.RequestRefused(2, "Out of stock.", is_final=False))
    up_in(pool, 3, "zone b")
    (slots,) = pool.state.running.values()
    assert [each.site for each in pool.allocations.values() if each.nodes[0] in slots] == ["zone b"] * 2


def test_the_node_that_is_left_goes_in_time_though_its_job_keeps_asking_for_another():
    pool = after_losing_one_of_two()
    while pool.now <= RELEASE_AFTER:
        for request in {each.request for each in pool.allocations.values() if each.phase is Phase.PENDING}:
            pool.post(fleet.RequestRefused(request, "Out of stock.", is_final=False))
        pool.wait(1)
    assert 0 not in pool.allocations


def test_a_cloud_with_no_stock_is_asked_ever_less_often_but_at_least_once_a_minute():
    pool, asked = Pool(has_zones=True), []
    pool.submit()
    while pool.now < 300:
        for number in list(pool.allocations):
            asked.append(pool.now)
            pool.post(fleet.RequestRefused(number, "Out of stock.", is_final=False))
        pool.wait(1)
    assert asked == [0, 5, 15, 35, 75, 135, 195, 255]


def test_a_job_is_told_of_a_stockout_once_however_often_the_cloud_is_asked():
    pool = Pool(has_zones=True)
    pool.submit()
    for number in range(30):
        pool.post(fleet.AllocationChanged(number, Phase.PENDING, f"Waiting for launch {number}."))
        pool.post(fleet.RequestRefused(number, "Out of stock.", is_final=False))
        pool.wait(60)
    assert [action.reason for action in pool.did(q.ExplainWait)] == [
        "Waiting for new nodes.",
        "Waiting for launch 0.",
        "Waiting for new nodes, which the pool keeps asking for. Out of stock.",
    ]
