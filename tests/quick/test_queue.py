"""The queue's promises, over seeded simulations, and its rules one by one."""

import collections
import copy
import functools

import pytest

from gpupool.node.head import queue
from gpupool.node.head import queue_state as q
from gpupool.node.head.allotment import allot
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.nodes import SlotCounts
from gpupool.protocol.records import JobState
from gpupool.protocol.request import Shape, SlotKind
from tests.support.queue_simulation import CANCELLED, LOST, RESTARTED, Simulation

SEEDS = range(60)
EVENTS = 80


@functools.cache
def finished_simulations():
    return [(seed, Simulation(seed).run(EVENTS).settle()) for seed in SEEDS]


def starts():
    """Each start in any simulation, with how things stood before it."""
    for seed, simulation in finished_simulations():
        for action, nodes, queued, holding in simulation.history:
            if isinstance(action, q.StartAttempt):
                entry = next(each for each in queued if each.id == action.job)
                yield seed, entry, action.slots, nodes, queued, holding


def test_the_simulations_reach_every_action_and_every_end():
    actions = [action for _, simulation in finished_simulations() for action, *_ in simulation.history]
    assert {type(action) for action in actions} == set(q.Action.__args__) - set(q.ScalingAction.__args__)
    ends = {action.state for action in actions if isinstance(action, q.Finish)}
    assert ends == {JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED}


def test_no_slot_is_given_twice():
    for seed, _, slots, _, _, holding in starts():
        held = {pair for others in holding.values() for pair in q.node_slots(others)}
        assert not held & q.node_slots(slots), f"seed {seed}"


def test_a_job_gets_all_that_it_asked_for_on_nodes_that_work():
    for seed, entry, slots, nodes, _, _ in starts():
        shape = entry.demand.shape
        assert len(q.node_slots(slots)) == shape.count and shape.nodes in (None, len(slots)), f"seed {seed}"
        for name, names in slots.items():
            assert nodes[name].is_available, f"seed {seed}"
            assert set(names) <= {f"{shape.slot}{n}" for n in range(nodes[name].slots.of(shape.slot))}, f"seed {seed}"
            assert entry.demand.shares_gpus or not nodes[name].occupied & set(names), f"seed {seed}"


def test_no_job_is_lost_or_ends_twice():
    for seed, simulation in finished_simulations():
        ends = collections.Counter(action.job for action in simulation.actions((q.Finish, q.Reject)))
        assert ends == dict.fromkeys(simulation.submitted, 1), f"seed {seed}"


def test_nothing_is_left_of_the_jobs_that_are_over():
    for seed, simulation in finished_simulations():
        assert simulation.state == q.QueueState(simulation.healthy), f"seed {seed}"


def test_no_job_is_starved_by_later_ones_unless_the_pool_as_it_is_could_never_run_it():
    for seed, entry, _, nodes, queued, _ in starts():
        occupied = {(name, slot) for name, node in nodes.items() for slot in node.occupied}
        for passed in [each for each in queued if each.turn < entry.turn and entry.demand.shape.count]:
            shape = passed.demand.shape
            sizes = {name: node.slots.of(shape.slot) for name, node in nodes.items() if node.is_available}
            assert allot(shape, sizes, set() if passed.demand.shares_gpus else occupied) is None, f"seed {seed}"


def test_no_job_runs_more_often_than_its_retries_allow():
    for seed, entry, *_ in starts():
        assert entry.attempt <= entry.retries + 1 and not entry.withdrawn, f"seed {seed}"


def test_deciding_changes_nothing_and_gives_the_same_answer_again():
    for seed in SEEDS:
        simulation = Simulation(seed).run(EVENTS // 2)
        state, before = simulation.state, copy.deepcopy(simulation.state)
        endings = [q.AttemptEnded(job, LOST) for job in state.running]
        for event in [simulation.next_event(), q.Tick(), q.HeadEnded(LOST), q.PoolResized(), *endings]:
            assert queue.decide(state, event, 1e9) == queue.decide(state, event, 1e9), f"seed {seed}"
        assert state == before, f"seed {seed}"


def test_a_restart_from_the_stored_state_changes_nothing_but_the_attempts_that_it_cut_off():
    def what_follows(simulation, seed):
        simulation.random.seed(seed)
        simulation.history.clear()
        simulation.now += queue.BUSY_SECONDS
        simulation.post(q.HeadChanged(accepts_jobs=True, starts_jobs=True))
        return simulation.run(EVENTS // 2).settle().actions((q.StartAttempt, q.Requeue, q.Finish, q.Reject))

    for seed in SEEDS:
        unbroken = Simulation(seed).run(EVENTS // 2)
        restarted = unbroken.clone()
        restarted.restart()
        unbroken.post(q.HeadChanged(accepts_jobs=True, starts_jobs=False))
        for job in list(unbroken.holding):
            unbroken.post(q.AttemptEnded(job, RESTARTED))
        assert what_follows(restarted, seed) == what_follows(unbroken, seed), f"seed {seed}"


def pool(*gpus):
    return q.QueueState({f"node-{index}": q.QueueNode(SlotCounts(count, 4)) for index, count in enumerate(gpus)})


def job(number, gpus=1, is_service=False, **more):
    demand = q.Demand(Shape(SlotKind.GPU, gpus, None), is_service=is_service)
    return q.QueueEntry(f"job-{number}", number, demand, **more)


def post(state, *events, now=0):
    return [action for event in events for each in (event, q.Tick()) for action in queue.step(state, each, now)]


def lose(state, name):
    return q.NodesChanged({**state.nodes, name: q.QueueNode(state.nodes[name].slots, is_available=False)})


@pytest.mark.parametrize(
    ("kind", "policy", "outcome"),
    [
        (FailureKind.NODE, {"retries": 1}, q.Requeue),
        (FailureKind.PREEMPTED, {"retries": 1}, q.Requeue),
        (FailureKind.NODE, {"retries": 1, "attempt": 2}, q.Finish),
        (FailureKind.RAISED, {"retries": 1}, q.Finish),
        (FailureKind.RAISED, {"retries": 1, "retry_on_error": True}, q.Requeue),
        (FailureKind.TIMEOUT, {"retries": 1, "retry_on_error": True}, q.Finish),
        (FailureKind.HUNG, {"retries": 1}, q.Requeue),
        (FailureKind.HUNG, {}, q.Finish),
        (FailureKind.FOLLOWED, {"retries": 1, "retry_on_error": True}, q.Finish),
        (FailureKind.BUSY, {}, q.Requeue),
    ],
)
def test_which_failures_are_retried(kind, policy, outcome):
    post(state := pool(1), q.Submitted(job(0, **policy)))
    assert type(post(state, q.AttemptEnded("job-0", Failure(kind, "")))[0]) is outcome


def test_a_job_that_found_its_slots_busy_waits_a_moment():
    post(state := pool(1), q.Submitted(job(0)), q.AttemptEnded("job-0", Failure(FailureKind.BUSY, "")))
    assert not state.running and queue.next_tick(state, 0) == queue.BUSY_SECONDS
    assert post(state, q.Tick(), now=queue.BUSY_SECONDS) == [q.StartAttempt("job-0", {"node-0": ["gpu0"]})]


@pytest.mark.parametrize(("withdrawn", "end"), [(None, JobState.LOST), (CANCELLED, JobState.CANCELLED)])
def test_a_restart_ends_a_running_job_that_may_not_run_again(withdrawn, end):
    entry = job(0, withdrawn=withdrawn, retries=1 if withdrawn else 0)
    assert post(pool(1), q.Resumed(entry, RESTARTED))[-1] == q.Finish("job-0", end, withdrawn or RESTARTED)


def test_a_job_that_is_sent_twice_is_taken_once():
    post(state := pool(2), q.Submitted(job(0)))
    assert post(state, q.Submitted(job(0))) == []


def test_a_closed_head_takes_no_job():
    (rejection,) = post(pool(1), q.HeadChanged(accepts_jobs=False, starts_jobs=True), q.Submitted(job(0)))
    assert rejection.kind is FailureKind.CLOSED


def test_nothing_starts_until_every_node_has_been_tried():
    state = pool(1)
    post(state, q.NodesChanged({**state.nodes, "new": q.QueueNode(SlotCounts(1, 4), is_available=None)}))
    assert post(state, q.Resumed(job(0, gpus=2), None), q.Resumed(job(1), None)) and not state.running


def test_each_job_that_waits_for_nodes_is_told_once():
    state = pool(1, 1)
    post(state, *(q.Submitted(job(number, gpus=2)) for number in range(4)))
    actions = post(state, lose(state, "node-1"), q.Tick(), q.Tick())
    assert sorted(action.job for action in actions) == ["job-1", "job-2", "job-3"]


def test_a_job_that_waits_for_lost_nodes_does_not_keep_the_pool_billing():
    state = pool(1, 1)
    post(state, q.Submitted(job(0, gpus=2, retries=1)))
    assert queue.has_work(state)
    post(state, lose(state, "node-1"), q.AttemptEnded("job-0", LOST))
    assert state.jobs and not queue.has_work(state)


def test_a_service_does_not_keep_the_pool_billing():
    post(state := pool(1), q.Submitted(job(0, is_service=True)))
    assert state.running and not queue.has_work(state)


def test_a_head_that_ends_keeps_only_the_retries_that_wait():
    state = pool(1)
    post(state, q.Submitted(job(0)), q.Submitted(job(1)), q.Resumed(job(2, retries=1, attempt=2), None))
    ended = Failure(FailureKind.ENDED, "ended")
    assert post(state, q.HeadEnded(ended)) == [q.StopAttempt("job-0", ended), q.Finish("job-1", JobState.FAILED, ended)]


def test_a_pool_that_has_shrunk_fails_only_the_jobs_that_no_longer_fit():
    state = pool(1, 1)
    post(state, q.Submitted(job(0)), q.Submitted(job(1, gpus=2)), q.Submitted(job(2)))
    post(state, q.NodesChanged(pool(1).nodes), q.PoolResized())
    assert list(state.jobs) == ["job-0", "job-2"]


def test_the_work_of_a_submission_does_not_grow_with_the_queue(monkeypatch):
    calls = []
    monkeypatch.setattr(queue, "allot", lambda *arguments: calls.append(1) or allot(*arguments))
    state, costs = pool(1), []
    for number in range(1000):
        calls.clear()
        post(state, q.Submitted(job(number)))
        costs.append(len(calls))
    assert costs[-1] == costs[10] > 0


def one_gpu_queue():
    state = q.QueueState()
    queue.step(state, q.NodesChanged({"node": q.QueueNode(SlotCounts(gpu=1, cpu=1))}), 0)
    return state


def started_by(state, event):
    queue.step(state, event, 0)
    return [action.job for action in queue.step(state, q.Tick(), 0) if isinstance(action, q.StartAttempt)]


def test_a_held_job_is_passed_and_once_released_has_its_old_turn():
    state, demand = one_gpu_queue(), q.Demand(Shape(SlotKind.GPU, 1, None))
    assert started_by(state, q.Submitted(q.QueueEntry("held", 1, demand, is_held=True))) == []
    assert not queue.has_work(state)
    assert started_by(state, q.Submitted(q.QueueEntry("first", 2, demand))) == ["first"]
    assert (
        started_by(state, q.Submitted(q.QueueEntry("later", 3, demand))) == started_by(state, q.Released("held")) == []
    )
    assert started_by(state, q.AttemptEnded("first", None)) == ["held"]


@pytest.mark.parametrize("fell_back", [False, True])
def test_an_earlier_state_is_tried_with_no_retry_left(fell_back):
    state = one_gpu_queue()
    started_by(state, q.Submitted(q.QueueEntry("job", 1, q.Demand(Shape(SlotKind.GPU, 1, None)), retries=1, attempt=2)))
    assert started_by(state, q.AttemptEnded("job", Failure(FailureKind.RAISED, ""), fell_back)) == ["job"] * fell_back
