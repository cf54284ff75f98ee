"""Every example, run as a user runs it."""

import contextlib
import os
import subprocess
import sys

import pytest

import gpupool as gp
from gpupool.util.hardware import free_port
from tests.provision import REPOSITORY
from tests.support.commands import run
from tests.support.examples import PRINTED, run_example, run_own_program
from tests.support.pools import Machines
from tests.support.processes import wait_for
from tests.support.sshd import listening

WITH_A_TEST_OF_THEIR_OWN = ("runtime_loop", "ddp_mlflow", "resumable")


@pytest.mark.parametrize("name", [name for name in PRINTED if name not in WITH_A_TEST_OF_THEIR_OWN])
def test_an_example(name, project, monkeypatch):
    run_example(REPOSITORY, name, project, monkeypatch)


def test_a_script_launches_itself_and_its_output_comes_home(project, monkeypatch):
    run_example(REPOSITORY, "runtime_loop", project, monkeypatch)
    assert len(list(project.glob("gpupool_runs/*/model.pt"))) == 1
    (project / "exits.py").write_text("import sys, gpupool as gp\ngp.launch(torch=False)\nsys.exit(int(sys.argv[1]))")
    run(sys.executable, "exits.py", "5", code=5)
    assert run(sys.executable, "exits.py", "6", code=6, env={**os.environ, "TORCHELASTIC_RUN_ID": "x"}).stderr == ""


def test_pools_in_a_program_of_ones_own(project, monkeypatch):
    run_own_program(REPOSITORY, project, monkeypatch)


def test_with_no_server_tracking_comes_home_in_the_output_folder(project, monkeypatch):
    import mlflow

    (run_id,) = run_example(REPOSITORY, "ddp_mlflow", project, monkeypatch).split("Runs:")[1].split()
    (folder,) = project.glob("gpupool_runs/*")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    tracked = mlflow.MlflowClient((folder / "mlruns").as_uri()).get_run(run_id)
    assert set(tracked.data.metrics) == {"loss/rank0", "loss/rank1"} and (folder / "checkpoint.pt").exists()
    assert tracked.info.artifact_uri.startswith(folder.as_uri())


def test_ranks_on_two_nodes_log_one_metric_and_a_later_fetch_brings_the_rest(project, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")

    @gp.distributed(gpus=3, torch=False)
    def track():
        rank = gp.runtime.get_global_rank()
        with mlflow.start_run() as run:
            for step in (0, 1):
                mlflow.log_metric("train/loss", rank, step=step)
                mlflow.log_text(f"step {step}", f"metrics/{rank}.txt")
                mlflow.log_text(f"rank {rank}", "metrics/shared.txt")
                print("logged")
                wait_for((project / "go").exists, 300)
            return run.info.run_id

    with Machines(project.parent / "machines", "local").runner():
        job = track.submit()
        wait_for(lambda: job.logs().count("logged") == 3, 300)
        job.fetch()
        (project / "go").touch()
        (run_id,) = set(job.result())
        folder = job.fetch().absolute()
    client = mlflow.MlflowClient((folder / "mlruns").as_uri())
    logged = sorted((each.value, each.step) for each in client.get_metric_history(run_id, "train/loss"))
    assert logged == [(rank, step) for rank in range(3) for step in (0, 1)]
    texts = {path.name: path.read_text() for path in folder.glob(f"mlruns/0/{run_id}/artifacts/metrics/*")}
    assert texts == {"0.txt": "step 1", "1.txt": "step 1", "2.txt": "step 1", "shared.txt": "rank 0"}
    assert client.get_run(run_id).info.status == "FINISHED" and os.listdir(folder) == ["mlruns"]


@pytest.mark.parametrize("choice", ["set_experiment('mine')", "set_tracking_uri('file:mlruns')"])
def test_a_script_that_chooses_where_mlflow_logs_runs_unchanged(project, monkeypatch, capfd, choice):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    (project / "own.py").write_text(f"import mlflow\nmlflow.{choice}\nmlflow.log_metric('loss', 1)\n")
    with Machines(project.parent / "machines", "local", nodes=1).runner() as runner:
        job = runner.launch("own.py", gpus=1, torch=False)
        job.result()
        client = mlflow.MlflowClient((job.fetch().absolute() / "mlruns").as_uri())
    experiment = client.get_experiment_by_name("mine" if "mine" in choice else "Default")
    assert [run.data.metrics for run in client.search_runs([experiment.experiment_id])] == [{"loss": 1}]
    assert "each start_run() makes a run of its own" in capfd.readouterr().err


@contextlib.contextmanager
def mlflow_server(folder):
    port = free_port()
    command = ["mlflow", "server", "--workers=1", f"--port={port}", f"--backend-store-uri=sqlite:///{folder}/runs.db"]
    env = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=env) as server:
        wait_for(lambda: listening(port), 300)
        yield f"http://127.0.0.1:{port}"
        server.terminate()


def test_every_rank_joins_one_run_on_a_server_that_only_the_caller_reaches(project, monkeypatch):
    import mlflow

    from examples.ddp_mlflow import train

    machines = Machines(project.parent / "machines", "ssh", gpus=1)
    with mlflow_server(project.parent) as uri, machines.runner():
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        first, second = train.distributed(steps=3)
        (tracked,) = mlflow.MlflowClient(uri).search_runs(["0"])
        assert first == second == tracked.info.run_id and set(tracked.data.metrics) == {"loss/rank0", "loss/rank1"}
        assert gp.function(env={"MLFLOW_EXPERIMENT_NAME": "mine"})(os.getenv)("MLFLOW_TRACKING_URI") != uri
        client = mlflow.MlflowClient(uri)
        assert len(client.search_runs([client.get_experiment_by_name("mine").experiment_id])) == 1
        with pytest.raises(gp.SpecError, match="so the job cannot be detached"):
            train.submit(steps=3)
