"""When a failed run of the engine is repeated."""

import time

import pytest

import gpupool as gp
from gpupool.placement import place
from gpupool.stack.engine.outcome import Outcome
from gpupool.stack.engine.reruns import Reruns

THROTTLED = "creating EC2 VPC: StatusCode: 503, api error RequestLimitExceeded: Request limit exceeded."


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    return slept


@pytest.fixture
def reruns():
    return Reruns(place(gp.ClusterSpec(pools={"train": {"cloud": "aws", "gpu": "l4"}})))


def test_reruns_that_add_nothing_end_after_some_minutes(reruns, pauses):
    while reruns.pause_after(Outcome(errors={"vpc": THROTTLED})):
        reruns.note_progress(0)
    assert len(pauses) == 7 and 120 < sum(pauses) < 300


def test_reruns_go_on_while_the_stack_grows(reruns, pauses):
    for resources in range(1, 20):
        reruns.note_progress(resources)
        assert reruns.pause_after(Outcome(errors={"vpc": THROTTLED}))
    assert set(pauses) == {1}


def test_a_lasting_error_beside_a_transient_one_is_not_rerun(reruns, pauses):
    assert not reruns.pause_after(Outcome(errors={"vpc": THROTTLED, "role": "api error MalformedPolicyDocument"}))


def test_a_throttled_look_up_of_our_own_is_rerun_and_any_other_error_is_raised(reruns, pauses):
    throttled = gp.ProvisionError("AWS refused describe_images: RequestLimitExceeded: Request limit exceeded.")
    assert reruns.pause_after(reruns.outcome_of(throttled))
    with pytest.raises(gp.ProvisionError, match="no subnet"):
        reruns.outcome_of(gp.ProvisionError("There is no subnet subnet-1 in us-east-2."))
