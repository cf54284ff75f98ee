"""Ordinary scripts of Hugging Face, FSDP2 and Ray keep their checkpoints on two hosts that share no disk."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.node.head.states import States
from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.manifests import read_manifests, shown_name
from gpupool.protocol.rpc import ListActive
from tests.support.pools import Machines
from tests.support.processes import wait_for

SCRIPTS = Path(__file__).with_name("workloads")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TRAINER_ARGUMENTS = [
    *("--output_dir", "out", "--max_steps", "12", "--save_steps", "4", "--save_total_limit", "2"),
    *("--per_device_train_batch_size", "2", "--use_cpu", "--report_to", "none", "--disable_tqdm", "true"),
]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    machines = Machines(tmp_path_factory.mktemp("workloads") / "machines", "ssh", gpus=1)
    yield machines
    machines.close()


@pytest.fixture
def runner(hosts, project):
    with hosts.runner() as runner:
        yield runner
        for job in runner.groups[0].ask(ListActive()).jobs:
            runner.job(job).cancel()


@pytest.fixture
def launch(runner, project):
    """Submits one of the scripts, as the only file of a project. By default it gets both hosts."""

    def launch(script, *arguments, **options):
        shutil.copy(SCRIPTS / script, project)
        return runner.launch(script, arguments, **{"gpus": 2, **options})

    return launch


def output_of(job):
    assert job.wait() == "succeeded", job.logs()
    return job.fetch()


def committed_files(hosts, job):
    store = FolderStore(hosts.root(0) / "jobs" / job.id)
    states = States(store, attempt=1)
    states.load()
    manifests = read_manifests(store, states.kept[-1].manifests) if states.kept else []
    return {shown_name(name) for manifest in manifests for name in manifest.listing.files}


def steps_of(job, rank):
    return [int(step) for step in re.findall(rf"rank {rank} has done step (\d+)", job.logs())]


def weights_of(job):
    output_of(job)
    (weights,) = re.findall("weights: (.*)", job.logs())
    return weights


def nodes_that_wrote(folder, pattern):
    return sorted(path.read_text() for path in folder.glob(pattern))


@pytest.mark.long
def test_a_trainer_that_loses_a_node_resumes_and_ends_with_the_weights_of_an_unbroken_run(hosts, launch, signals):
    unbroken = output_of(launch("trainer.py", *TRAINER_ARGUMENTS, env=OFFLINE)) / "out"
    job = launch("trainer.py", *TRAINER_ARGUMENTS, env={**OFFLINE, "GATE": signals / "go"}, retries=1)
    wait_for(lambda: 6 in steps_of(job, 0) and 6 in steps_of(job, 1))
    # On a slow machine, an earlier state has only the empty folder that the Trainer makes as it starts.
    last_files = {"out/checkpoint-4/trainer_state.json", "out/checkpoint-4/rng_state_1.pth"}
    wait_for(lambda: last_files <= committed_files(hosts, job))
    hosts.reboot(1)
    (signals / "go").touch()
    resumed = output_of(job) / "out"
    assert steps_of(job, 0) == steps_of(job, 1) == [*range(1, 7), *range(5, 13)]
    assert (resumed / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


def test_a_sharded_checkpoint_of_two_nodes_loads_on_one_rank_of_the_next_job(launch):
    saving = launch("sharded.py", "save", "out")
    loading = launch("sharded.py", "load", "ckpt/out", gpus=1, data={"ckpt": saving})
    assert len(list(output_of(saving).glob("out/*.distcp"))) == 2
    assert weights_of(loading) == weights_of(saving)


@pytest.mark.long
def test_ray_train_checkpoints_from_both_nodes_into_a_shared_working_folder(launch):
    output = output_of(launch("ray_train.py", ray=True, shared=True))
    assert nodes_that_wrote(output, "results/run/checkpoint_*/shard-?") == ["main-0", "main-1"]


@pytest.mark.long
def test_ray_tune_checkpoints_from_both_nodes_into_the_storage_path(launch):
    output = output_of(launch("ray_tune.py", ray=True))
    assert nodes_that_wrote(output, "storage/run/*/checkpoint_*/shard") == ["main-0", "main-1"]


def test_a_ray_worker_on_the_second_node_can_commit_after_the_driver_has(hosts, runner):
    @gp.ray_launch(gpus=2, retries=1)
    def drive():
        import ray

        def save():
            Path(f"{os.environ['GPUPOOL_NODE']}.pt").write_text("w")
            gp.runtime.commit()

        save()
        own = ray.get_runtime_context().get_node_id()
        ray.get(ray.remote(label_selector={"ray.io/node-id": f"!{own}"})(save).remote())
        print("committed", flush=True)
        time.sleep(600)

    job = drive.submit()
    wait_for(lambda: "committed" in job.logs())
    assert committed_files(hosts, job) == {"main-0.pt", "main-1.pt"}
