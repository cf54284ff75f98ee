"""`gpupool doctor --live`, with the real engine."""

import json
import signal
import subprocess

import pytest

import gpupool as gp
from gpupool.doctor.live import TTL_SECONDS, LiveCheck, trial_of
from gpupool.doctor.node_checks import NodeChecks
from gpupool.doctor.results import attempt
from gpupool.placement import place
from gpupool.stack.engine.project import init
from tests.provision import REPOSITORY
from tests.support.cards import DRIVER_MISMATCH, show_cards
from tests.support.clouds import definition, emulated
from tests.support.commands import gpupool
from tests.support.fleet import Fleet
from tests.support.pools import Machines
from tests.support.processes import processes_under, wait_for


def save(project, spec):
    (project / "lab.yaml").write_text(json.dumps(spec.to_data()))
    return "lab.yaml"


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("stacks/*.yaml")), ids=lambda path: path.stem)
def test_a_trial_has_one_node_of_each_pool_and_ends_soon(path):
    spec = gp.ClusterSpec.load(path)
    trial = place(gp.ClusterSpec(**trial_of(spec).to_data()))
    assert {pool.name: sum(len(group.nodes) for group in pool.groups) for pool in trial.pools} == dict.fromkeys(
        spec.pools, 1
    )
    assert {pool.spec.size for pool in trial.pools} == {1}
    assert trial.lifetime <= TTL_SECONDS


def test_a_reservation_that_a_trial_makes_ends_with_it():
    pool = gp.PoolSpec(cloud="aws", gpu="t4", reservation="create", reserve_for="30d")
    priced = gp.Stack("trial", trial_of(gp.ClusterSpec(pools={"a": pool}))).plan(offline=True).to_data()
    assert priced["pools"][0]["reserved_seconds"] == TTL_SECONDS


def test_a_trial_shares_neither_name_nor_state_with_the_users_stack(project):
    init(project)
    own = gp.Stack("local")
    first, second = LiveCheck(own.spec).stack, LiveCheck(own.spec).stack
    assert len({own.name, first.name, second.name}) == 3
    assert first.engine.project.folder != own.engine.project.folder


def test_it_needs_a_stack(project):
    assert "--live needs a stack" in gpupool("doctor", "--live", code=2).stderr


def test_it_says_the_price_and_starts_nothing_without_a_yes(project):
    with emulated("aws") as aws:
        done = gpupool("doctor", save(project, definition(aws, nodes=4)), "--live", input="n\n", code=1)
        assert "1 x g6.xlarge" in done.stdout and "/h, at most $" in done.stdout and "[y/N]" in done.stdout
        assert not [each for each in aws.requests if "Create" in each.action or "Run" in each.action]


@pytest.mark.long
def test_a_cloud_node_with_no_cuda_fails_that_step_and_is_torn_down(project):
    with emulated("gcp", "0.0.0.0") as gcp, Fleet(gcp, project.parent / "hosts") as fleet:
        gcp.storage.create_bucket({"name": "lab-results"})
        spec = definition(gcp, {"storage": "gs://lab-results"}, nodes=3)
        done = gpupool("doctor", save(project, spec), "--live", "--yes", "--json", code=1)
        steps = {step["check"]: step for step in json.loads(done.stdout)["steps"]}
        live = {name: step["state"] for name, step in steps.items() if not name.startswith("pool")}
        assert live == {
            **dict.fromkeys(["engine", "ssh", "gcp", "up", "teardown"], "ok"),
            **{f"train: {name}": "ok" for name in ("boot", "driver", "environment", "bucket", "watchdog")},
            **{f"train: {name}": "FAILED" for name in ("CUDA", "all-reduce")},
        }, done.stdout
        assert "in cuda_with_torch" in steps["train: CUDA"]["detail"]
        assert "in measure" in steps["train: all-reduce"]["detail"]
        assert steps["up"]["seconds"] > 0
        (host,) = fleet.hosts.values()
        assert host.instance.id.split("/")[1] not in done.stdout and host.instance.public_ip not in done.stdout
        assert [each for each in gcp.leftovers() if "lab-results" not in each] == []
        assert not gcp.storage.objects["lab-results"]
    assert [path.name for path in project.iterdir()] == ["lab.yaml"]


@pytest.mark.long
def test_on_ssh_hosts_what_does_not_apply_is_skipped_and_a_dead_host_fails_alone(project):
    machines = Machines(project.parent / "machines", "ssh", nodes=1, gpus=2)
    try:
        pools = {"dead": gp.PoolSpec(cloud="ssh", hosts=["ada@127.0.0.1:1"]), **machines.spec().pools}
        done = gpupool("doctor", save(project, gp.ClusterSpec(pools=pools)), "--live", "--yes", code=1)
        report = done.stdout.split("```")[1]
        for line in [
            *("[FAILED] dead: boot", "[not run] dead: environment", "[ok] main: environment", "[ok] teardown"),
            *(f"[skipped] main: {name}" for name in ("driver", "CUDA", "bucket", "watchdog")),
            *("[ok] main: all-reduce", "2 ranks on 1 node, an all-reduce at", "/s over gloo"),
        ]:
            assert line in report
        assert "ada" not in report
        assert not list(machines.hosts[0].home.glob(".gpupool/nodes/*"))
    finally:
        machines.close()


def test_a_driver_that_does_not_answer_fails_its_step(project, monkeypatch):
    show_cards(project.parent / "cards", monkeypatch).show(error=DRIVER_MISMATCH)
    machines = Machines(project.parent / "machines", "local", nodes=1, gpus=1)
    with machines.runner() as runner:
        result = attempt("driver", NodeChecks(runner, runner.groups[0]).driver)
    assert result.failed and "mismatch" in result.detail


@pytest.mark.long
def test_ctrl_c_ends_the_checks_but_not_the_teardown(project):
    command = ["gpupool", "doctor", save(project, gp.ClusterSpec(pools={"main": {}})), "--live", "--yes"]
    doctor = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    for step in ("main: environment", "teardown"):
        wait_for(lambda step=step: step in doctor.stderr.readline())
        doctor.send_signal(signal.SIGINT)
    output, remarks = doctor.communicate()
    assert doctor.returncode == 130 and "Still removing" in remarks
    assert "interrupted" in output and "[ok] teardown" in output
    assert not list(project.parent.glob("home/nodes/*")) and not processes_under(project.parent / "home")
