"""How much work a map keeps on its way, and where `reuse=True` is refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpupool as gp
from gpupool.api.launching import run_command
from gpupool.runner.jobs.map_windows import MOST_ITEMS, MOST_JOBS, hold_seconds, items_held, jobs_in_flight
from gpupool.runner.options import Options

SECONDS = st.floats(0, 1e5)


def test_a_map_begins_with_twice_what_fits():
    assert jobs_in_flight(8) == 16


@pytest.mark.parametrize("job_seconds", [2, 60, 3600])
def test_long_jobs_bury_nobody_in_the_queue(job_seconds):
    assert jobs_in_flight(8, job_seconds, delay=0.2) == 16


def test_short_jobs_keep_the_slots_busy_across_a_slow_network():
    in_flight = jobs_in_flight(2, job_seconds=0.01, delay=0.16)
    assert in_flight / (0.16 + 0.01) >= 2 / 0.01


@given(st.integers(1, 10_000), SECONDS, SECONDS)
def test_the_jobs_in_flight_are_bounded(places, job_seconds, delay):
    assert 2 <= jobs_in_flight(places, job_seconds, delay) <= MOST_JOBS


def test_a_slow_item_goes_alone():
    assert items_held(500, item_seconds=5, delay=0.08) == 1


def test_half_of_a_servers_quick_items_last_for_a_round_trip():
    assert items_held(500, item_seconds=0.001, delay=0.08) == 160


def test_one_quick_item_does_not_give_a_server_the_whole_map():
    assert items_held(1, item_seconds=1e-6, delay=0.08) == 16


@given(st.integers(1, MOST_ITEMS), SECONDS, SECONDS)
def test_items_that_take_as_long_as_the_last_are_not_handed_back(before, item_seconds, delay):
    held = items_held(before, item_seconds, delay)
    assert 1 <= held <= MOST_ITEMS
    assert hold_seconds(held, item_seconds) > (held - 1) * item_seconds


@pytest.mark.parametrize(
    "use",
    [
        gp.function(print, reuse=True),
        gp.function(print, reuse=True).submit,
        lambda: gp.distributed(print, reuse=True).map([1]),
        lambda: gp.ray_launch(print, reuse=True).map([1]),
        lambda: run_command(["train.py"], False, Options(reuse=True)),
    ],
)
def test_reuse_is_refused_outside_the_map_of_a_function(use):
    with pytest.raises(gp.SpecError, match=r"only for the `map` of a @gp.function"):
        use()
