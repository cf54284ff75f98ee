"""The arithmetic of a job's report: its axes, its timeline and its arguments."""

import argparse
import dataclasses
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.protocol.records import AttemptRecord, GpuSample, JobRecord, JobState, UsageSample, UsageSummary
from gpupool.protocol.request import JobKind
from gpupool.runner.jobs import arguments
from gpupool.runner.jobs.charts import MOST_STEPS, Axis
from gpupool.runner.jobs.report import job_html
from gpupool.runner.jobs.summary import summary
from gpupool.runner.jobs.timeline import timeline_of

RECORD = JobRecord(
    **dict.fromkeys(["error", "python", "snapshot", "resumed"]),
    **{"id": "j", "name": "train", "kind": JobKind.FUNCTION, "service": False, "state": JobState.FAILED},
    **{"pool": "main", "head": "a", "nodes": ["a"], "gpus": 1, "ranks": 1, "attempt": 1, "retries": 1},
    **{"submitted": 0, "started": 0, "ended": 1800, "seconds": 1800, "usd_per_hour": 10},
    usage=UsageSummary(mean_gpu=75),
    unfetched=[],
)
FIRST = AttemptRecord(
    number=1, nodes=["a"], usd_per_hour=36, started=10, ranks_started=30, committed=70, ended=110, cause="lost"
)
SECOND = AttemptRecord(number=2, nodes=["b"], usd_per_hour=72, started=160, ranks_started=165, ended=260)


@pytest.mark.parametrize(
    ("most", "ticks"), [(100, [0, 20, 40, 60, 80, 100]), (79.6, [0, 20, 40, 60, 80]), (7.8, [0, 2, 4, 6, 8])]
)
def test_an_amounts_ticks_are_round(most, ticks):
    assert Axis.of_amount(most).ticks == ticks


@pytest.mark.parametrize(
    ("seconds", "labels"),
    [(7.3, "0s 2s 4s 6s 8s"), (3500, "0s 10m 20m 30m 40m 50m 1h"), (9 * 86400, "0s 2d 4d 6d 8d 10d"), (0, "0s 0.2s")],
)
def test_a_times_ticks_are_round(seconds, labels):
    assert " ".join(label for _, label in Axis.of_time(seconds).time_labels) == labels


@given(st.floats(0.001, 1e9))
def test_an_axis_holds_its_values_in_a_few_steps(most):
    for axis in (Axis.of_amount(most), Axis.of_time(most)):
        assert axis.top >= most * (1 - 1e-9) and len(axis.ticks) <= MOST_STEPS + 2


def test_a_days_readings_make_a_small_page():
    card = GpuSample(index=0, use=75, memory=20 << 30, memory_total=80 << 30)
    samples = [UsageSample("a", at=second, cpu=5, gpus=[card]) for second in range(86401)]
    page = job_html(RECORD, samples, leavings=None)
    assert "720.0,40.0" in page and "720.0,120.0" in page and len(page) < 30_000


def test_a_record_with_no_attempts_costs_its_price_for_its_time():
    assert summary(RECORD).endswith("failed in 30m, cost $5.00, mean GPU use 75%.")


def test_each_attempt_has_its_stretches_and_its_own_price():
    record = dataclasses.replace(RECORD, attempt=2, attempts=[FIRST, SECOND])
    first, second = timeline_of(record, now=999)
    assert (list(first.stretches.values()), first.usd) == ([10, 20, 40, 40], 1)
    assert (list(second.stretches.values()), second.usd) == ([50, 5, 95, 0], 2)
    assert "cost $3.00" in summary(record)


@pytest.mark.parametrize("state", [JobState.QUEUED, JobState.CANCELLED])
def test_an_attempt_keeps_its_number_before_the_next_has_started(state):
    (first,) = timeline_of(dataclasses.replace(RECORD, attempt=2, state=state, attempts=[FIRST]), now=999)
    assert (first.number, first.lost) == (1, 40)


@dataclasses.dataclass
class Config:
    rate: float
    api_key: str
    hidden: str = dataclasses.field(default="x", repr=False)


class Hostile:
    def __repr__(self):
        raise AssertionError


@pytest.mark.parametrize(
    ("positional", "keywords", "shown"),
    [
        ((1, "a"), {"on": True}, "first=1, 'a', on=True"),
        ((Config(0.1, "abc"),), {}, "first=Config(rate=0.1, api_key=***)"),
        ((argparse.Namespace(data=Path("/d"), max_tokens=5),), {}, "first=Namespace(data='/d', max_tokens=5)"),
        (({"password": "abc", "tokenizer": "gpt2"},), {}, "first={'password': ***, 'tokenizer': 'gpt2'}"),
        ((["with s3cret in it", "postgres://ada:pw@db/x"],), {}, "first=['with *** in it', 'postgres://***@db/x']"),
        (("hf_" + "a" * 30, "https://h/f?sig=abc"), {}, "first='***', 'https://h/f?***'"),
        ((Hostile(), 10**5000), {}, "first=<Hostile>, <int>"),
    ],
)
def test_a_calls_arguments(positional, keywords, shown):
    assert arguments.of_call((lambda first, *_: None, positional, keywords), ["s3cret"]) == shown


def test_a_commands_arguments():
    command = ["train.py", "--name", "my run", "--hf-token", "abc", "--api-key=abc", "--tag=s3cret"]
    assert (
        arguments.of_command(command, ["s3cret"]) == "train.py --name 'my run' --hf-token *** --api-key=*** '--tag=***'"
    )


def test_large_and_circular_arguments_are_cut():
    circle = [list(range(10**5))] * 10**5
    circle[0] = circle
    assert len(arguments.of_call((print, (circle, "a" * 10**7), {}), [])) <= arguments.LONGEST + 3
