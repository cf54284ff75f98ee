"""Each kind of job, with client and nodes on the lowest versions that pyproject.toml allows."""

import json
import os
import re

import pytest

from tests.provision import REPOSITORY, lowest
from tests.support.commands import run
from tests.support.lan import lan
from tests.support.pools import Machines

SCRIPT = """
import json, sys
import gpupool as gp

@gp.function
def versions():
    import importlib.metadata as metadata
    return ["{}.{}".format(*sys.version_info), metadata.version("torch"), metadata.version("ray")]

@gp.function
def warm_start_problems():
    from gpupool.node.compat import ray, torch
    return [torch.warm_start_problem(), ray.warm_start_problem()]

@gp.distributed(gpus=2)
def train():
    import torch
    from gpupool.pytorch import Runtime
    with Runtime("cpu") as run:
        model = run.module(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([[run.global_rank + 1.0]])).backward()
        return model.module.weight.grad

@gp.ray_launch(gpus=2)
def square():
    import os, ray
    ray.init(namespace="mine")
    is_spare = os.environ["RAY_TMPDIR"] != os.environ["GPUPOOL_CONTROL_DIR"]
    return ray.get(ray.remote(num_gpus=1)(lambda x: x * x).remote(3)), ray.cluster_resources()["GPU"], is_spare

@gp.distributed(gpus=2, hang_timeout=15)
def skip():
    import time, torch.distributed as dist
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        time.sleep(600)
    dist.barrier()

with gp.Stack("lab.yaml"):
    gradients = [each.item() for each in train.distributed()]
    found = {"function": versions(), "problems": warm_start_problems(), "ddp": gradients, "ray": square.distributed()}
    found["next ray"] = square.distributed()
    try:
        skip.distributed()
    except gp.JobError as error:
        found["hang"] = str(error)
    print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowest")
    machines = Machines(folder / "machines", "ssh", gpus=1, python=str(lowest.PYTHON))
    (project := folder / "project").mkdir()
    definition = machines.spec().to_data()
    # This Ray tells its nodes apart by their addresses.
    definition["pools"]["main"]["private_hosts"] = ["198.51.100.1", "198.51.100.2"]
    (project / "lab.yaml").write_text(json.dumps(definition))
    (project / "jobs.py").write_text(SCRIPT)
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY / "src"), "GPUPOOL_HOME": str(folder / "home")}
    try:
        with lan():
            return json.loads(run(lowest.PYTHON, "jobs.py", cwd=project, env=env).stdout.splitlines()[-1])
    finally:
        machines.close()


def test_a_function_runs_on_exactly_the_declared_versions(results):
    python, torch, ray = (lowest.declared(name) for name in ("requires-python", "torch", "ray[default]"))
    assert results["function"] == [python, f"{torch}.0", f"{ray}.0"]


def test_torch_and_ray_start_warm(results):
    assert results["problems"] == [None, None]


def test_ddp_averages_over_two_hosts(results):
    assert results["ddp"] == [1.5, 1.5]


def test_the_rank_that_skips_a_collective_is_named(results):
    line = SCRIPT.splitlines().index("        time.sleep(600)") + 1
    assert re.search(rf"waited for rank 1, at \S*jobs.py:{line} in skip", results["hang"])


def test_ray_spans_two_hosts(results):
    assert results["ray"] == [9, 2, False]


def test_the_next_ray_job_takes_a_spare_cluster(results):
    assert results["next ray"] == [9, 2, True]


def test_the_command_line_makes_a_plan(project):
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY / "src")}
    definition = REPOSITORY / "stacks" / "aws-t4.yaml"
    assert "g4dn" in run(lowest.PYTHON, "-m", "gpupool", "plan", definition, "--offline", env=env).stdout
