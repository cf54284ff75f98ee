"""Running the examples as a user does: today's, and those of earlier releases."""

import os
import re
import shutil
import sys

import gpupool as gp
from tests.provision import REPOSITORY
from tests.support.commands import gpupool, run
from tests.support.processes import processes_under

# What each prints when it has worked.
PRINTED = {
    "demo": r"accuracy: (9[5-9]|100)\.\d%\nRay tasks by node: \{'main-.': 50, 'main-.': 50\}",
    "hello": r"\[rank 1\] Hello from rank 1 of 2",
    "ray_tasks": r"\[0, 1, 4, 9, 16\]",
    "function_cnn": r"Training accuracy: (9\d|100)%",
    "dask_optuna": "Best x: [123]\n",
    "pipeline": r"\[3, 4, 3, 4, 4\]",
    "data": r"(?s)Total: 570\n.*starting after epoch 2",
    "runtime_loop": r"\[rank 0\] epoch 2",
    "ddp_mlflow": r"Runs: \w+",
    "resumable": "Weights: 0.52 0.60 0.46 0.35",
}


def run_example(source, name, project, monkeypatch):
    """Run one from a copy of `source`, see that it works and leaves no process, and return what it printed."""
    for folder in ("examples", "stacks"):
        shutil.copytree(source / folder, project / folder)
    shutil.copy(source / "Pulumi.yaml", project)
    monkeypatch.setenv("GPUPOOL_CLOUD", "local")
    printed = run(sys.executable, f"examples/{name}.py").stdout
    assert re.search(PRINTED[name], printed), printed
    assert not processes_under(project.parent / "home")
    return printed


def run_own_program(source, project, monkeypatch):
    """Bring up `examples/own_program` with plain Pulumi, run a job on it, and destroy it."""
    shutil.copytree(source / "examples" / "own_program", project, dirs_exist_ok=True)
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{project.parent}")
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "")
    run("pulumi", "stack", "init", "dev")
    assert "nodes: 2" in run("pulumi", "up", "--yes", "--skip-preview").stdout
    with gp.attach("dev"):
        assert gp.distributed(torch=False)(gp.runtime.get_node_rank).distributed() == [0, 1]
    assert "holds another Pulumi project" in gpupool("init", code=2).stderr
    run("pulumi", "destroy", "--yes", "--skip-preview")
    assert not processes_under(project.parent / "home")


def run_example_on(stack, project):
    """Run the same training example, as it is, on a stack that is up. It must learn the same everywhere."""
    shutil.copy(REPOSITORY / "examples" / "resumable.py", project)
    printed = run(sys.executable, "resumable.py", env={**os.environ, "GPUPOOL_STACK": stack}).stdout
    assert re.search(PRINTED["resumable"], printed), printed
    assert len(list(project.glob("gpupool_runs/*/checkpoint.pt"))) == 1
