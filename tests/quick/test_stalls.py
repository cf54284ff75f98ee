"""Which rank is blamed for a hang, when a job counts as stalled, and which ranks count as slow."""

import random

import pytest

from gpupool.node.head.blame import explain_hang, name_ranks
from gpupool.node.head.pace import PULSE_SECONDS, Pace
from gpupool.node.head.suspicion import MEMORY_SECONDS, Suspicion
from gpupool.node.job.dumping import read_threads
from gpupool.protocol.dumps import Activity, Frame, RankDump, RankProgress
from gpupool.protocol.parts import Usage

RUNS, WAITS, DONE = Activity.RUNNING, Activity.WAITING, Activity.FINISHED


def explain(*ranks):
    """Each rank is its activity, its count of collectives, and its line."""
    return explain_hang(
        [
            RankDump(RankProgress(rank, activity, begun), [[Frame("t.py", line, "f", True)]])
            for rank, (activity, begun, line) in enumerate(ranks)
        ]
    )


@pytest.mark.parametrize(
    ("ranks", "blamed"),
    [
        ([(WAITS, 5, 1), (RUNS, 4, 2)], 1),
        ([(WAITS, 5, 1), (RUNS, 9, 2)], 1),
        ([(RUNS, 4, 1), (Activity.STOPPED, 5, 2), (WAITS, 5, 2)], 1),
        ([(RUNS, 5, 1), (RUNS, 4, 2)], 1),
        ([(WAITS, 5, 1), (WAITS, 5, 2), (WAITS, 5, 1)], 1),
        ([(WAITS, 5, 1), (DONE, 4, 1)], 1),
        ([(RUNS, None, 1), (RUNS, None, 2), (RUNS, None, 1)], 1),
        ([(WAITS, 5, 1), (WAITS, 5, 2)], None),
        ([(WAITS, 5, 1), (WAITS, 5, 1)], None),
    ],
    ids=["absent", "other group", "stopped", "no recorder", "odd line", "left", "before the group", "tie", "all alike"],
)
def test_the_rank_that_is_blamed(ranks, blamed):
    assert explain(*ranks)[0] == blamed


def test_two_ranks_in_different_collectives_are_both_named():
    assert "rank 0, at t.py:1 in f; rank 1, at t.py:2 in f" in explain((WAITS, 5, 1), (WAITS, 5, 2))[1]


def test_the_error_of_a_thousand_ranks_on_as_many_lines_is_short():
    assert len(explain(*((WAITS, 5, line) for line in range(1000)))[1]) < 300


def test_ranks_are_named_in_runs():
    assert (name_ranks([2]), name_ranks([6, 0, 1, 2, 8, 9])) == ("rank 2", "ranks 0-2, 6, 8-9")


def test_a_dump_is_read_with_its_own_thread_first_and_its_names_as_they_are():
    text = (
        'Thread 0x1 (most recent call first):\n  File "/v/site-packages/a/b.py", line 2 in g\n\n'
        'Current thread 0x2 (most recent call first):\n  File "/code/donn\\xe9es.py", line 7 in <module>\n'
    )
    assert read_threads(text, "/code") == [[Frame("données.py", 7, "<module>", True)], [Frame("a/b.py", 2, "g", False)]]


class TestStalls:
    def test_it_counts_from_the_last_progress_of_any_node(self):
        pace = Pace("ab", now=0)
        pace.note("a", Usage(0, [], has_progressed=True), now=50)
        for node in "ab":
            pace.note(node, Usage(0, []), now=60)
        assert pace.stalled_for == 10 - PULSE_SECONDS

    def test_a_node_that_is_not_heard_from_may_be_making_progress(self):
        pace = Pace("ab", now=0)
        pace.note("a", Usage(0, []), now=1000)
        assert pace.stalled_for == 0


def slow_ranks_over(readings, shares, advancing=True):
    """All the ranks that are ever named, where each waits for its share of the time."""
    chance, pace, named = random.Random(0), Pace("a", now=0), set()
    for reading in range(1, readings):
        begun = reading if advancing else 1
        waits = [sum(chance.random() < share for _ in range(10)) for share in shares]
        pace.note(
            "a", Usage(0, [], ranks=[RankProgress(rank, RUNS, begun, 10, each) for rank, each in enumerate(waits)]), 0
        )
        named |= {slow.rank for slow in pace.slow_ranks()}
    return named


class TestSlowRanks:
    def test_one_that_the_others_wait_for_is_named(self):
        assert slow_ranks_over(100, [0.5, 0.5, 0.1, 0.5]) == {2}

    def test_so_are_all_of_one_node_in_two(self):
        assert slow_ranks_over(100, [0.6] * 4 + [0.1] * 4) == {4, 5, 6, 7}

    def test_chance_names_none_in_an_hour(self):
        assert slow_ranks_over(1800, [0.5] * 16) == set()

    def test_one_long_wait_names_none(self):
        assert slow_ranks_over(100, [1, 0], advancing=False) == set()


class TestAFaultThatFollowsAJob:
    def after(self, job="train", node="b", symptom="Xid 79", at=10, longer_by=0):
        suspicion = Suspicion()
        assert suspicion.note("train", {"a": "Xid 79"}, 0, longer_by) is None
        return suspicion.note(job, {node: symptom}, at, 0)

    def test_the_same_symptom_on_a_second_node_has_followed(self):
        assert self.after() == ("Xid 79", ["a", "b"])

    def test_so_it_has_when_a_long_attempt_was_run_again(self):
        assert self.after(at=3 * MEMORY_SECONDS, longer_by=3 * MEMORY_SECONDS)

    @pytest.mark.parametrize("other", [{"job": "eval"}, {"node": "a"}, {"symptom": "Xid 48"}, {"at": MEMORY_SECONDS}])
    def test_any_other_has_not(self, other):
        assert self.after(**other) is None
