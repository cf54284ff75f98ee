"""Today's client on nodes whose agents are those of commit 57815ad, which a client of that commit has started."""

import contextlib
import io
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import gpupool as gp
from tests.support.commands import run
from tests.support.isolation import signals_folder
from tests.support.pools import TRANSPORTS, Machines, as_json
from tests.support.processes import alive, wait_for
from tests.support.releases import unpack_package

RELEASE = "57815ad"
OLD_CLIENT = """
import json, os, pathlib, sys, time

import gpupool as gp
from gpupool.inventory import Inventory


@gp.distributed(gpus=int(sys.argv[3]), torch=False)
def train(gate):
    rank, output = gp.runtime.get_global_rank(), pathlib.Path(os.environ["GPUPOOL_OUTPUT_DIR"])
    (output / f"early-{rank}.txt").write_text(os.environ["GPUPOOL_NODE"])
    print("waiting", flush=True)
    while not os.path.exists(gate):
        time.sleep(0.05)
    (output / "checkpoints").mkdir(exist_ok=True)
    (output / "checkpoints" / f"{rank}.bin").write_bytes(bytes([rank]) + bytes(range(256)) * 12288)
    print("done", flush=True)
    return {"rank": rank, "node": os.environ["GPUPOOL_NODE"]}


@gp.function(torch=False)
def double(number):
    return 2 * number


@gp.function(torch=False)
def nested():
    return double(21), double, gp.PoolSpec(cloud="local", nodes=3)


@gp.function(torch=False)
def refuse():
    raise gp.SpecError("Not that way.")


with gp.Runner(Inventory.model_validate_json(sys.argv[1])) as runner:
    runner.wait_ready()
    jobs = {"train": train.submit(sys.argv[2]), "nested": nested.submit(), "refuse": refuse.submit()}
    while jobs["train"].is_active and jobs["train"].logs().count("waiting") < int(sys.argv[3]):
        time.sleep(0.05)
print(json.dumps({name: job.id for name, job in jobs.items()}))
"""
LOG = ["[rank 0] done", "[rank 0] waiting", "[rank 1] done", "[rank 1] waiting"]


@dataclass
class OldPool:
    """Two nodes of one slot. `train` holds both until `gate` exists, and `nested` and `refuse` are queued behind it."""

    machines: Machines
    runner: gp.Runner
    ids: dict[str, str]
    gate: Path
    old_agents: list[int]

    def job(self, name):
        return self.runner.job(self.ids[name])

    def finish(self):
        """Open the gate, and wait until every job is over and has left the nodes."""
        self.gate.touch()
        for name in self.ids:
            self.job(name).wait()
        self.machines.wait_until_clear()

    def run_new_job(self):
        """Run a job of today's on both nodes, and return it. The runner must be entered."""
        job = gp.distributed(gpus=2, torch=False)(gp.runtime.get_node_rank).submit()
        job.wait()
        return job


@contextlib.contextmanager
def old_pool(transport, folders, gpus=2):
    """An `OldPool`, whose runner is today's and has not connected yet. `train` gets so many `gpus`."""
    folder = folders.mktemp(f"old-{transport}")
    gate = signals_folder() / folder.name
    (folder / "project").mkdir()
    (folder / "project" / "submit.py").write_text(OLD_CLIENT)
    with contextlib.closing(Machines(folder / "machines", transport, gpus=1)) as machines:
        env = {**os.environ, "PYTHONPATH": str(unpack_package(RELEASE, folder / "release"))}
        inventory = machines.inventory()
        submit = [sys.executable, "submit.py", as_json(inventory), gate, gpus]
        done = run(*submit, cwd=folder / "project", env=env)
        agents = [machines.agent(index).pid for index in range(2)]
        pool = OldPool(machines, gp.Runner(inventory), json.loads(done.stdout), gate, agents)
        yield pool
        pool.runner.close()


@pytest.fixture(scope="module", params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def busy(transport, tmp_path_factory):
    """A pool whose gate stays shut."""
    with old_pool(transport, tmp_path_factory) as pool:
        yield pool


@pytest.fixture(scope="module")
def finished(transport, tmp_path_factory):
    """A pool whose jobs have ended under the old agents, while today's client was attached."""
    with old_pool(transport, tmp_path_factory) as pool:
        pool.finish()
        yield pool


@pytest.fixture(scope="module")
def upgraded(transport, tmp_path_factory):
    """A pool whose jobs have ended unfetched, and on which a later client has run the job `new`."""
    with old_pool(transport, tmp_path_factory) as pool:
        pool.finish()
        pool.runner.close()
        pool.runner = gp.Runner(pool.machines.inventory())
        with pool.runner, pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("project"))
            pool.ids["new"] = pool.run_new_job().id
        yield pool


@pytest.fixture(scope="module")
def rebooted(transport, tmp_path_factory):
    """A pool whose old agents were killed, with `train` running and the rest queued."""
    with old_pool(transport, tmp_path_factory) as pool:
        for index in range(2):
            pool.machines.reboot(index)
        yield pool


@pytest.fixture
def own(transport, tmp_path_factory):
    """A pool that the test may change."""
    with old_pool(transport, tmp_path_factory) as pool:
        yield pool


@pytest.fixture(params=["finished", "upgraded"])
def over(request, transport):
    """A pool whose old jobs are over: before its agents are replaced, and after."""
    return request.getfixturevalue(request.param)


def test_running_and_queued_jobs_are_listed_with_their_states(busy):
    listed = [(job.id, job.status()) for job in busy.runner.jobs()]
    assert listed == [(busy.ids["train"], "running"), (busy.ids["nested"], "queued"), (busy.ids["refuse"], "queued")]


def test_a_running_jobs_log_has_both_nodes_lines(busy):
    assert sorted(busy.job("train").logs().splitlines()) == ["[rank 0] waiting", "[rank 1] waiting"]


def test_a_new_job_is_refused_while_the_old_agents_are_busy(busy, project):
    with busy.runner, pytest.raises(gp.NodeError, match="(?s)another release of gpupool.*when they are over"):
        busy.run_new_job()
    assert len(busy.runner.jobs()) == 3


def test_busy_agents_stay(busy):
    busy.runner.wait_ready()
    assert all(alive(pid) for pid in busy.old_agents)
    assert busy.job("train").status() == "running"


def test_an_idle_worker_stays_for_as_long_as_its_old_head_is_busy(tmp_path_factory):
    with old_pool("local", tmp_path_factory, gpus=1) as pool:
        pool.job("refuse").wait()
        pool.runner.wait_ready()
        assert all(alive(pid) for pid in pool.old_agents)


def test_an_old_head_sends_no_job_to_a_worker_of_todays(tmp_path_factory):
    with old_pool("local", tmp_path_factory, gpus=1) as pool:
        pool.machines.reboot(1)
        (group,) = pool.runner.groups

        def why_unavailable():
            group.refresh_members(pause=0)
            return group.members[1].unavailable

        wait_for(lambda: why_unavailable() == "runs a newer gpupool than its head")


def test_a_job_is_followed_to_its_end(own):
    class OpensTheGate(io.BytesIO):
        def write(self, data):
            own.gate.touch()
            return super().write(data)

    log = OpensTheGate()
    assert own.job("train").follow(into=log) == "succeeded"
    assert sorted(log.getvalue().decode().splitlines()) == LOG


def test_a_running_job_is_cancelled_and_the_queue_moves_on(own):
    own.job("train").cancel()
    assert (own.job("train").status(), own.job("nested").wait()) == ("cancelled", "succeeded")


def test_each_ranks_result_comes_home(over):
    assert over.job("train").result() == [{"rank": 0, "node": "main-0"}, {"rank": 1, "node": "main-1"}]


def test_the_whole_log_comes_home(over):
    assert sorted(over.job("train").logs().splitlines()) == LOG


def test_both_nodes_files_come_home_whole(over, tmp_path):
    folder = over.job("train").fetch(tmp_path)
    fetched = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert sorted(fetched) == ["checkpoints/0.bin", "checkpoints/1.bin", "early-0.txt", "early-1.txt"]
    for rank in range(2):
        assert fetched[f"early-{rank}.txt"] == f"main-{rank}".encode()
        assert fetched[f"checkpoints/{rank}.bin"] == bytes([rank]) + bytes(range(256)) * 12288


def check_nested(job):
    """Its pickles name the old release's modules."""
    doubled, double, spec = job.result()
    assert (doubled, double.local(4)) == (42, 8)
    assert type(double) is type(gp.function(abs))
    assert spec.nodes == 3 and isinstance(spec, gp.PoolSpec)


def test_a_result_that_holds_gpupools_own_objects_loads(over):
    check_nested(over.job("nested"))


def test_a_failure_has_gpupools_own_error_as_its_cause(over):
    with pytest.raises(gp.JobError, match="Not that way") as caught:
        over.job("refuse").result()
    assert isinstance(caught.value.__cause__, gp.SpecError)


def test_a_new_job_replaces_the_idle_agents(upgraded):
    assert upgraded.job("new").result() == [0, 1]
    wait_for(lambda: not any(alive(pid) for pid in upgraded.old_agents), what="the old agents to end")


def test_a_client_that_was_refused_can_submit_once_the_old_jobs_are_over(own, project):
    with own.runner:
        with pytest.raises(gp.NodeError):
            own.run_new_job()
        own.finish()
        assert own.run_new_job().result() == [0, 1]


def test_old_jobs_are_listed_before_the_new_one(upgraded):
    listed = [(job.id, job.status()) for job in upgraded.runner.jobs()]
    assert listed == list(zip(upgraded.ids.values(), ["succeeded", "succeeded", "failed", "succeeded"], strict=True))


def test_todays_agent_runs_a_function_that_was_queued_under_the_old_one(rebooted):
    check_nested(rebooted.job("nested"))


def test_a_job_that_ran_when_the_old_agents_were_killed_is_lost(rebooted):
    assert rebooted.job("train").wait() == "lost"
