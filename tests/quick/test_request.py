"""A job's request is a value, and `gpupool run --dry-run` prints it. The guard here lets nothing connect."""

import pytest

import gpupool as gp
from gpupool.protocol.codec import to_json
from gpupool.protocol.inventory import Pool
from gpupool.protocol.nodes import SlotCounts
from gpupool.protocol.request import JobKind, Shape, SlotKind
from gpupool.runner.jobs.request import Work, build_request
from gpupool.runner.jobs.sizing import PoolHardware, shape_for
from gpupool.runner.options import Options
from tests.support.commands import gpupool

GPU, CPU = SlotKind.GPU, SlotKind.CPU
UNEVEN = PoolHardware({"a": SlotCounts(gpu=2, cpu=8), "b": SlotCounts(gpu=4, cpu=16)})
NO_GPUS = PoolHardware({"a": SlotCounts(gpu=0, cpu=8), "b": SlotCounts(gpu=0, cpu=16)})
HOSTS = Pool(name="lab", cloud="ssh", nodes=[], python="python3")


@pytest.mark.parametrize(
    ("kind", "options", "hardware", "shape"),
    [
        (JobKind.DISTRIBUTED, {}, UNEVEN, Shape(GPU, 6, None)),
        (JobKind.DISTRIBUTED, {"nodes": 1}, UNEVEN, Shape(GPU, 4, 1)),
        (JobKind.DISTRIBUTED, {"gpus": 3}, UNEVEN, Shape(GPU, 3, None)),
        (JobKind.DISTRIBUTED, {"gpus": 0}, UNEVEN, Shape(CPU, 2, 2)),
        (JobKind.DISTRIBUTED, {}, PoolHardware(UNEVEN.slots, occupied={"b": 3}), Shape(GPU, 3, None)),
        (JobKind.FUNCTION, {}, UNEVEN, Shape(GPU, 1, 1)),
        (JobKind.FUNCTION, {}, NO_GPUS, Shape(CPU, 1, 1)),
        (JobKind.RAY, {}, NO_GPUS, Shape(CPU, 24, 2)),
        (JobKind.SERVICE, {}, UNEVEN, Shape(CPU, 0, 1)),
    ],
)
def test_how_much_of_a_pool_a_job_takes(kind, options, hardware, shape):
    assert shape_for(kind, Options(**options), hardware) == shape


def test_fewer_gpus_than_nodes_are_refused():
    with pytest.raises(gp.SpecError, match="gpus=1 cannot be spread over nodes=2"):
        shape_for(JobKind.DISTRIBUTED, Options(gpus=1, nodes=2), UNEVEN)


@pytest.fixture
def script(project):
    (project / "train.py").write_text("import torch\n")
    return Work.of_command(["train.py", "--lr", "0.1"], ray=False)


def test_the_same_job_gives_the_same_request(script):
    first, second = (build_request(script, Options(timeout="1m"), HOSTS, UNEVEN, in_place=False) for _ in range(2))
    assert first.request == second.request and first.request.timeout == 60


@pytest.mark.parametrize("in_place", [False, True])
def test_a_request_holds_no_secret(script, monkeypatch, in_place):
    monkeypatch.setenv("TOKEN", "hunter2")
    prepared = build_request(script, Options(secrets=["TOKEN"]), HOSTS, UNEVEN, in_place)
    assert prepared.secrets.job["TOKEN"] == "hunter2" and b"hunter2" not in to_json(prepared.request)


@pytest.fixture
def dry_run(project, script):
    def run(pool, *flags, **more):
        (project / "lab.yaml").write_text(f"pools:\n  train: {pool}\n")
        done = gpupool("run", "lab.yaml", "--dry-run", *flags, "--", "train.py", "a b", **more)
        return " ".join((done.stdout + done.stderr).split())

    return run


H100S = "{cloud: aws, gpu: 'h100:8', nodes: 4, image: {pip: [torch, tabulate]}}"


def test_a_dry_run_prints_the_ranks_and_their_nodes_for_a_stack_that_is_not_up(dry_run):
    said = dry_run(H100S, "--gpus", "12")
    assert "Command train.py 'a b' Pool train: 4 nodes of p5.48xlarge on aws" in said
    assert "Ranks 12, under torch's elastic agent, forked with torch imported Nodes 2 with 6 h100 GPUs" in said


def test_a_dry_run_prints_the_environment(dry_run):
    assert "built on the nodes" in (said := dry_run(H100S)) and "torch tabulate" in said


def test_a_dry_run_prints_the_files_that_would_travel(dry_run, project):
    (project / ".gitignore").write_text("*.bin\n")
    (project / "weights.bin").write_text("left out")
    (project / "labels.bin").write_text("sent")
    said = dry_run(H100S, "--include", "labels.bin")
    assert "4 B labels.bin" in said and "13 B train.py" in said and "weights.bin" not in said


def test_a_dry_run_names_a_secret_and_does_not_show_it(dry_run, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    said = dry_run(H100S, "--secret", "TOKEN", "--env", "SEED=1")
    assert "SEED=1 TOKEN, a secret" in said and "hunter2" not in said


def test_a_dry_run_says_when_only_the_hosts_know_their_gpus(dry_run):
    assert "This is a guess" in dry_run("{cloud: ssh, hosts: [gpu1.invalid], python: python3}")


def test_a_dry_run_refuses_what_a_run_would(dry_run):
    assert "No pool can ever hold" in dry_run(H100S, "--gpus", "33", code=2)
