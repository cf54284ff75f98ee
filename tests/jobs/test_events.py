"""What `gpupool events` has to tell, and the agent's log."""

import os
import time

import pytest

import gpupool as gp
from gpupool.runner.jobs.events import gather_events
from tests.support.pools import Machines, change_limits
from tests.support.processes import wait_for


@pytest.fixture
def two(project):
    return Machines(project.parent / "machines", "local", nodes=2, gpus=1)


def story(runner, subject):
    return [(event.kind.value, event.detail) for event in gather_events(runner.finder, subject, last=100).events]


@gp.distributed(torch=False, retries=1)
def survive():
    if os.environ["GPUPOOL_ATTEMPT"] == "1":
        print("waiting", flush=True)
        time.sleep(600)


def test_a_jobs_events_say_why_it_failed(pool):
    job = gp.function(int).submit("seven")
    job.wait()
    node = job.record.nodes[0]
    assert story(pool, job.id) == [
        ("queued", "int"),
        ("started", f"attempt 1 on {node}"),
        ("failed", f"rank 0 on node {node} raised ValueError: invalid literal for int() with base 10: 'seven'"),
    ]


def test_a_lost_node_and_the_retry_that_follows_are_both_told(two):
    with two.runner() as runner:
        job = survive.submit()
        wait_for(lambda: job.logs().count("waiting") == 2)
        two.reboot(1)
        job.wait()
        of_job, of_node = story(runner, job.id), story(runner, "main-1")
    kinds = [kind for kind, _ in of_job if kind != "waiting"]
    assert kinds == ["queued", "started", "retrying", "started", "succeeded"]
    assert "Attempt 1 is over: main-1 was lost" in dict(of_job)["retrying"]
    assert [kind for kind, _ in of_node] == ["agent started", "available", "unavailable", "agent started", "available"]


def test_a_node_says_why_it_ended_also_after_its_agent_has_gone(two):
    with two.runner() as runner:
        change_limits(runner.agent(0), deadline=time.time())
        wait_for(lambda: runner.agent(0).greet().leaving and "leaving" in dict(story(runner, "main-0")))
        two.reboot(0)
        assert ("leaving", "ended, because its ttl or budget ran out") in story(runner, "main-0")


def test_a_node_that_cannot_be_asked_is_named(two):
    two.runner().close()
    two.lose(1)
    found = gather_events(gp.Runner(two.inventory()).finder, None, last=100)
    assert found.events and [problem.split()[:2] for problem in found.problems] == [["Node", "main-1"]]


def test_the_agents_log_has_what_its_supervisors_did_and_no_secret(two, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    with two.runner():
        job = gp.function(secrets=["TOKEN"], timeout=0.1)(time.sleep).submit(60)
        job.wait()
    said = (two.root(0) / "agent.log").read_text()
    assert f"Job {job.id}: stopping its ranks" in said and "hunter2" not in said
