"""Time limits, preemptions, scancel, and a head that is killed or runs on another login node."""

import os
import re
import runpy
import signal
import time
from dataclasses import asdict
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.protocol.inventory import Inventory
from tests.provision import REPOSITORY
from tests.support.processes import alive, wait_for
from tests.support.ranges import attached

slurm_job = gp.function(lambda: os.environ["SLURM_JOB_ID"])


@pytest.mark.long
def test_training_that_outlasts_the_time_limit_ends_with_the_weights_of_an_uninterrupted_run(cluster):
    train = runpy.run_path(REPOSITORY / "examples/resumable.py")["train"].options(nodes=2)
    with attached(cluster.pool(time_limit="2m")):
        job = train.submit(250, seconds_a_step=0.5)
        weights = job.result()
        assert job.record.seconds > 120 and job.record.attempt > 1
        assert "reached the time limit of its allocation" in job.logs() and "Going on after step" in job.logs()
        uninterrupted = train.submit(250)
        assert uninterrupted.result() == weights and "Going on" not in uninterrupted.logs()


@gp.distributed(gpus=2, nodes=2)
def save_on_notice():
    checkpoint = Path(f"checkpoint-{os.environ['RANK']}")
    if checkpoint.exists():
        return checkpoint.read_text(), os.environ["SLURM_JOB_ID"]
    notices = []
    signal.signal(signal.SIGTERM, lambda *_: notices.append(True))
    print("waiting")
    while not notices:
        time.sleep(0.02)
    time.sleep(1)
    checkpoint.write_text("saved on notice")
    return "cut short, and yet returned"


@pytest.mark.parametrize("accident", ["scancel", "preemption"])
def test_a_job_whose_allocation_is_taken_away_saves_and_resumes_in_another(cluster, lab, accident):
    job = save_on_notice.submit()
    wait_for(lambda: job.logs().count("waiting") == 2)
    (first,) = cluster.squeue()
    if accident == "scancel":
        cluster.run("scancel", first)
    else:
        cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true", user="eve")
    ((saved, second),) = set(job.result())
    assert saved == "saved on notice" and second != first
    assert "got notice that its allocation is cancelled or preempted. Retrying." in job.logs()


def test_a_killed_head_comes_back_with_its_queue_and_its_place_in_slurms(cluster, lab):
    others = cluster.occupy()
    jobs = [slurm_job.submit(), slurm_job.submit()]
    (waiting,) = wait_for(lambda: set(cluster.squeue()) - {others})
    head = cluster.head_of(lab)
    head.kill()
    wait_for(lambda: not alive(head.pid))
    assert [job.status() for job in jobs] == ["queued"] * 2
    cluster.run("scancel", others)
    assert [job.result() for job in jobs] == [waiting] * 2


def test_an_allocation_with_no_head_ends_itself_and_its_job_resumes_at_the_next_command(cluster):
    @gp.function
    def resumable():
        if Path("checkpoint").exists():
            return Path("checkpoint").read_text()
        Path("checkpoint").write_text("epoch 7")
        gp.runtime.commit()
        print("committed")
        time.sleep(600)

    with attached(cluster.pool(release_after="15s")) as runner:
        job = resumable.submit()
        wait_for(lambda: "committed" in job.logs())
        cluster.head_of(runner).kill()
        wait_for(lambda: not cluster.squeue(), what="the allocation to end")
        assert job.result() == "epoch 7"


def through(cluster, login, inventory):
    """The same stack, for a client that the cluster's name has led to this login node."""
    stored = asdict(inventory)
    stored["pools"][0]["nodes"][0]["port"] = cluster.logins[login].port
    return Inventory.load(stored)


def test_a_client_on_another_login_node_uses_the_same_head(cluster, lab):
    first = slurm_job()
    head = cluster.head_of(lab)
    with gp.Runner(through(cluster, "login2", lab.inventory)):
        assert slurm_job() == first
    assert cluster.head_of(lab) == head


def test_a_head_that_was_killed_on_one_login_node_comes_back_on_the_other(cluster, lab):
    with gp.Runner(through(cluster, "login2", lab.inventory)) as other:
        first = slurm_job.submit()
        first.wait()
        lab.jobs()
        assert cluster.head_of(lab) in cluster.processes_of("ada", "login2")
        cluster.head_of(other).kill()
    assert lab.job(first.id).result() == slurm_job()
    assert cluster.head_of(lab) in cluster.processes_of("ada", "login1")


def test_down_on_one_login_node_ends_the_head_on_the_other(cluster):
    with attached(cluster.pool()) as runner, gp.Runner(through(cluster, "login2", runner.inventory)):
        slurm_job()
        head = cluster.head_of(runner)
    assert not alive(head.pid) and cluster.squeue() == []


@pytest.mark.long
def test_a_machine_whose_gpu_has_failed_is_not_asked_for_again(cluster, lab):
    @gp.function(gpus=2)
    def train():
        print("on", os.uname().nodename, "with", os.environ["CUDA_VISIBLE_DEVICES"])
        time.sleep(600 if os.environ["GPUPOOL_ATTEMPT"] == "1" else 0)
        return os.uname().nodename

    job = train.submit()
    _, first, _, cards = wait_for(lambda: re.search("on .* with .*\n", job.logs()))[0].split()
    cluster.cards.raise_xid(cards[0], 119)
    assert job.result() != first
