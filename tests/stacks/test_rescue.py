"""Nothing is deleted without a copy or consent, on real nodes and with no engine."""

import os
import sys
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.protocol.inventory import Limits
from gpupool.protocol.rpc import GetLimits, SaveNow
from gpupool.stack.accounts import Accounts
from gpupool.stack.rescue import Busy, Consent, ResultsKept, bring_home, has_been_reopened, vacate
from tests.support.commands import run
from tests.support.pools import Machines, change_limits
from tests.support.processes import wait_for


@gp.function(gpus=1)
def train(seconds=0):
    Path(os.environ["GPUPOOL_OUTPUT_DIR"], "model.pt").write_text("weights")
    print("written", flush=True)
    time.sleep(seconds)


@pytest.fixture
def make(project):
    made = []

    def make(transport, nodes=1, name="machines"):
        made.append(Machines(project.parent / name, transport, nodes=nodes, gpus=1))
        return made[-1]

    yield make
    for machines in made:
        machines.close()


def before_down(machines, consent=Consent.NOTHING):
    inventory = machines.inventory()
    bring_home(inventory, Accounts.of(inventory), consent, "lab")


def lose_ssh(host):
    """The agent and its jobs go on."""
    host.cut_connections()
    host.process.kill()
    host.process.wait()


def test_down_refuses_while_it_cannot_look_at_a_host(make):
    machines = make("ssh")
    with machines.runner():
        job = train.submit()
        job.wait()
    lose_ssh(machines.hosts[0])
    with pytest.raises(gp.CouldNotLook, match="(?s)Nothing of the stack.*main-0.*cannot be reached.*--force"):
        before_down(machines)
    machines.hosts[0].start()
    before_down(machines)
    assert Path("gpupool_runs", job.id, "model.pt").read_text() == "weights"


def test_force_ends_the_hosts_that_it_can_reach_and_says_which_it_could_not(make):
    machines = make("ssh", nodes=2)
    with machines.runner():
        job = train.submit(600)
        wait_for(lambda: "written" in job.logs())
    lose_ssh(machines.hosts[1])
    with pytest.raises(ResultsKept, match="(?s)is not all gone.*main-1.*cannot be reached.*--discard"):
        before_down(machines, Consent.MACHINES)
    assert Path("gpupool_runs", job.id, "model.pt").exists()
    wait_for(lambda: not machines.processes(0))


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_job_whose_head_cannot_be_asked_is_not_called_lost(make, nodes):
    machines = make("ssh", nodes)
    with machines.runner() as runner:
        job = train.submit(600)
        lose_ssh(machines.hosts[0])
        for look in (job.status, job.cancel, runner.jobs):
            with pytest.raises(gp.CouldNotLook, match="cannot be reached"):
                look()
        machines.hosts[0].start()
        wait_for(lambda: runner.groups[0].refresh_members(pause=0) or not runner.finder.search().problems)
        assert job.status() == "running"


def test_no_job_is_accepted_once_down_has_looked(make):
    machines = make("local", nodes=2)
    with machines.runner():
        before_down(machines)
        for _ in ("with the agent that was closed", "and with the next"):
            with pytest.raises(gp.NodeError, match="takes no new job, because a `down`"):
                train.submit()
            machines.reboot(0)
    with machines.runner():
        assert train.submit().wait() == "succeeded"


def test_a_refused_down_leaves_the_pool_open(make):
    machines = make("local", nodes=2)
    with machines.runner():
        job = train.submit(600)
        with pytest.raises(Busy, match=job.id):
            before_down(machines)
        assert train.submit().wait() == "succeeded" and job.status() == "running"


def test_down_finds_the_jobs_of_a_node_that_was_head_for_a_while(make):
    machines = make("ssh", nodes=2)
    machines.runner().close()
    machines.hosts[0].stop()
    with gp.Runner(machines.inventory()):
        job = train.submit()
        job.wait()
    machines.hosts[0].start()
    before_down(machines)
    assert Path("gpupool_runs", job.id, "model.pt").exists()


def test_a_corrupt_record_stops_down(make):
    machines = make("local")
    with machines.runner():
        job = train.submit()
        job.wait()
    (machines.root(0) / "jobs" / job.id / "record.json").write_text("")
    with pytest.raises(gp.CouldNotLook, match=f"{job.id}/record.json is corrupt"):
        before_down(machines)


def test_a_node_is_not_removed_while_its_result_cannot_come_home_even_by_force(make, project):
    machines = make("local")
    with machines.runner():
        job = train.submit()
        job.wait()
        (project / "gpupool_runs").write_text("in the way")
        with pytest.raises(gp.ProvisionError, match=f"(?s)Job {job.id} could not be brought home.*gpupool dismiss"):
            vacate(machines.inventory(), ["main-0"], force=True)
        job.dismiss()
        vacate(machines.inventory(), ["main-0"], force=False)


def test_a_queued_job_that_a_shrunken_pool_cannot_hold_fails_and_says_why(make, capfd):
    machines = make("local", nodes=2)
    with machines.runner():
        train.submit(600)
        queued = gp.distributed(gpus=2, torch=False)(abs).submit(-1)
    with machines.runner(1) as shrunken, pytest.raises(gp.JobError, match="needs more than the pool has"):
        shrunken.job(queued.id).result()
    assert f"Job {queued.id} was waiting for more than its pool now has" in capfd.readouterr().err


@pytest.fixture
def one_pool_has_ended(make):
    """A runner on two pools, of which the first has idled out."""
    inventory, (train_pool,) = make("local").inventory(), make("local", name="other").inventory().pools
    train_pool.name, train_pool.nodes[0].name = "train", "train-0"
    inventory.pools.append(train_pool)
    inventory.limits = Limits(ttl_seconds=3600)
    runner = gp.Runner(inventory)
    runner.wait_ready()
    change_limits(runner.agent("main-0"), idle_seconds=0.01)
    wait_for(Path(inventory.nodes[0].root, "ending").exists)
    with runner:
        yield runner


def test_extend_moves_the_deadline_of_the_pool_that_is_left(one_pool_has_ended):
    assert one_pool_has_ended.extend("2h") - time.time() > 2.9 * 3600
    assert one_pool_has_ended.agent("train-0").ask(GetLimits()).extension == pytest.approx(7200)


def test_a_job_goes_to_the_pool_that_is_left(one_pool_has_ended):
    assert gp.function(gpus=0)(lambda: os.environ["GPUPOOL_NODE"])() == "train-0"


def test_a_host_that_falls_silent_in_the_middle_of_the_copy_stops_down(make, monkeypatch):
    machines, rescue = make("ssh"), gp.Job.rescue
    with machines.runner():
        train.submit().wait()
    monkeypatch.setattr(gp.Job, "rescue", lambda job: lose_ssh(machines.hosts[0]) or rescue(job))
    with pytest.raises(gp.ProvisionError, match="could not be brought home"):
        before_down(machines)


def test_a_second_down_can_tell_that_the_nodes_were_opened_again(make):
    machines = make("local")
    machines.runner().close()
    before_down(machines)
    assert not has_been_reopened(machines.inventory())
    machines.runner().close()
    assert has_been_reopened(machines.inventory())


def test_output_of_a_job_with_no_stack_comes_home_when_its_caller_ends(project):
    code = """
import os, pathlib, gpupool as gp
save = lambda: pathlib.Path(os.environ["GPUPOOL_OUTPUT_DIR"], "model.pt").write_text("weights")
gp.function(remote=False)(save).submit().wait()
"""
    run(sys.executable, "-c", code)
    assert [path.read_text() for path in project.glob("gpupool_runs/*/model.pt")] == ["weights"]


def test_a_node_with_no_bucket_is_saved_only_once_its_results_are_fetched(make):
    with make("local").runner() as runner:
        job = train.submit()
        job.result()
        assert runner.agent().ask(SaveNow()).yes is False
        job.fetch()
        assert runner.agent().ask(SaveNow()).yes is True
