"""A retry starts from the last state that all the job's nodes committed together."""

import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import gpupool as gp
from tests.support.checkpoints import kill_in_second_checkpoint
from tests.support.files import texts, until
from tests.support.pools import Machines
from tests.support.processes import wait_for


@pytest.fixture
def hosts(project):
    """Two SSH hosts that share no disk, and that a test may break."""
    machines = Machines(project.parent / "machines", "ssh", gpus=1)
    yield machines
    machines.close()


def attempt():
    return int(os.environ["GPUPOOL_ATTEMPT"])


@pytest.mark.parametrize(("victim", "shared"), [(1, False), (0, False), (1, True)])
def test_a_node_is_killed_in_a_checkpoint_and_the_job_resumes_from_the_last_whole_one(hosts, victim, shared):
    with hosts.runner() as runner:
        job = kill_in_second_checkpoint(runner, lambda: hosts.reboot(victim), shared=shared)
        assert job.result() == [{"shard-0": "step 1", "shard-1": "step 1"}] * 2


def test_files_that_stand_still_are_committed_with_no_call(hosts):
    @gp.distributed(torch=False, retries=1)
    def train():
        if attempt() == 1:
            Path(f"shard-{os.environ['RANK']}.pt").write_text("step 1")
            time.sleep(600)
        return sorted(path.name for path in Path().glob("*.pt"))

    with hosts.runner():
        job = train.submit()
        wait_for((hosts.root(0) / "jobs" / job.id / "saved/states.json").exists)
        hosts.reboot(1)
        assert job.result() == [["shard-0.pt", "shard-1.pt"]] * 2


def test_a_retry_on_another_node_has_the_same_paths(project):
    @gp.function(retries=1)
    def train():
        paths = f"{os.getcwd()} {os.environ['GPUPOOL_OUTPUT_DIR']}"
        if attempt() == 2:
            return os.environ["GPUPOOL_NODE"], Path("paths.pt").read_text() == paths
        Path("paths.pt").write_text(paths)
        gp.runtime.commit()
        print("committed", flush=True)
        time.sleep(600)

    machines = Machines(project.parent / "machines", "local", gpus=1)
    with machines.runner():
        holder = gp.function(time.sleep, gpus=1).submit(600)
        job = train.options(gpus=1).submit()
        wait_for(lambda: "committed" in job.logs())
        holder.cancel()
        machines.lose(1)
        assert job.result() == ("main-0", True)


def test_a_retry_is_forked_from_the_same_warm_process(pool):
    @gp.distributed(gpus=1, retries=1, retry_on_error=True)
    def train():
        # Above a rank are torch's agent and the supervisor.
        print(psutil.Process().parents()[2].pid, "torch" in sys.modules)
        assert attempt() == 2

    job = train.submit()
    job.result()
    first, second = re.findall(r"(?m)^(\d+) True$", job.logs(rank=0))
    assert first == second and "warm" in " ".join(psutil.Process(int(first)).cmdline())


def test_a_retry_that_fails_on_its_state_gets_the_one_before(pool):
    @gp.function(retries=1, retry_on_error=True)
    def train():
        if attempt() > 1:
            return int(Path("last.pt").read_text())
        for content in ("1", "torn"):
            Path("last.pt").write_text(content)
            gp.runtime.commit()
        raise ValueError

    job = train.submit()
    assert (job.result(), job.record.attempt) == (1, 3)


def test_a_retry_that_got_further_before_it_failed_is_not_sent_back(pool):
    @gp.function(retries=1, retry_on_error=True)
    def train():
        for step in (1, 2):
            Path("last.pt").write_text(f"{attempt()}.{step}")
            gp.runtime.commit()
        raise ValueError

    job = train.submit()
    assert (job.wait(), job.record.attempt) == ("failed", 2)


def test_only_the_last_three_states_are_kept(pool):
    @gp.function(retries=1, retry_on_error=True)
    def train():
        if attempt() > 1:
            print("found", Path("last.pt").read_text())
        for step in range(1, 6) if attempt() == 1 else ():
            Path("last.pt").write_text(str(step))
            gp.runtime.commit()
        raise ValueError

    job = train.submit()
    assert job.wait() == "failed"
    assert [line for line in job.logs().splitlines() if line.startswith("found")] == ["found 5", "found 4", "found 3"]


def test_a_checkpoint_that_one_rank_rotates_away_after_a_retry_is_gone_from_the_output(pool):
    @gp.distributed(gpus=2, nodes=2, torch=False, retries=1, retry_on_error=True)
    def train():
        if os.environ["RANK"] == "0":
            Path(f"step-{attempt()}").mkdir()
            Path(f"step-{attempt()}/model.pt").write_text("w")
            if attempt() == 2:
                os.remove("step-1/model.pt"), os.rmdir("step-1")
        gp.runtime.commit()
        assert attempt() == 2

    job = train.submit()
    job.result()
    assert (os.listdir(job.fetch()), texts(job.fetch())) == (["step-2"], {"step-2/model.pt": "w"})


def test_a_folder_that_a_retry_removes_does_not_come_home_from_the_node_that_was_lost(hosts):
    @gp.distributed(torch=False, retries=1)
    def train():
        shard = Path(f"step-1/shard-{os.environ['RANK']}")
        if attempt() == 2:
            return shutil.rmtree(shard.parent)
        shard.parent.mkdir()
        shard.write_text("w")
        gp.runtime.commit()
        print("committed", flush=True)
        time.sleep(600)

    with hosts.runner():
        job = train.submit()
        wait_for(lambda: job.logs().count("committed") == 2)
        hosts.reboot(1)
        job.result()
        assert os.listdir(job.fetch()) == []


def test_a_log_goes_on_in_a_retry(pool):
    @gp.function(retries=1, retry_on_error=True)
    def train():
        with open("train.log", "a") as log:
            print("attempt", attempt(), file=log)
        assert attempt() == 2

    job = train.submit()
    job.result()
    assert texts(job.fetch()) == {"train.log": "attempt 1\nattempt 2\n"}


def test_the_store_keeps_only_the_output_of_a_job_that_has_succeeded(pool):
    @gp.function(retries=1)
    def train():
        for step in range(3):
            Path("last.pt").write_text(f"step {step}")
            gp.runtime.commit()

    job = train.submit()
    job.wait()
    pieces = pool.machines.root(0) / "jobs" / job.id / "saved/pieces"
    wait_for(lambda: len(list(pieces.glob("*/*"))) == 1)
    assert texts(job.fetch()) == {"last.pt": "step 2"}


def test_what_a_job_wrote_in_its_working_folder_outlives_its_nodes_crash(project):
    @gp.function
    def train():
        Path("model.pt").write_text("a day's work")
        print("written", flush=True)
        time.sleep(600)

    (project / "code.py").write_text("not output")
    machines = Machines(project.parent / "machines", "local", nodes=1)
    with machines.runner():
        job = train.submit()
        wait_for(lambda: "written" in job.logs())
        machines.reboot(0)
        assert (job.wait(), texts(job.fetch())) == ("lost", {"model.pt": "a day's work"})


def test_a_spot_notice_starts_a_save_while_the_ranks_still_have_their_grace(project, monkeypatch):
    @gp.distributed(torch=False)
    def train():
        import signal

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path(f"model-{os.environ['RANK']}.pt").write_text("w")
        print("written", flush=True)
        time.sleep(600)

    machines = Machines(project.parent / "machines", "local", gpus=1)
    machines.runner().close()
    machines.start_agent(1, "from gpupool.node.host import part_saving; part_saving.SAVE_SECONDS = 600")
    with machines.runner():
        job = train.submit()
        wait_for(lambda: job.logs().count("written") == 2)
        (machines.root(1) / "notice").touch()
        wait_for(lambda: (job.fetch() / "model-1.pt").exists())
        assert job.status() == "running"


@pytest.mark.parametrize("retries", [0, 1])
def test_a_followed_folder_stays_current_and_its_logs_grow_in_place(pool, signals, retries):
    @gp.function(retries=retries)
    def train():
        with open("events.out.tfevents.1", "w", buffering=1) as events:
            for step in (1, 2):
                print(step, file=events)
                Path(f"step-{step}.pt").write_text("w")
                Path(f"step-{step - 1}.pt").unlink(missing_ok=True)
                gp.runtime.commit()
                until(signals / str(step))

    job, here = train.submit(), Path("here")
    following = threading.Thread(target=pool.job(job.id).fetch, args=[here, True])
    following.start()
    wait_for(lambda: (here / "step-1.pt").exists() and (here / "events.out.tfevents.1").exists())
    with open(here / "events.out.tfevents.1") as tensorboard:
        assert tensorboard.read() == "1\n"
        (signals / "1").touch()
        assert wait_for(tensorboard.read) == "2\n"
    (signals / "2").touch()
    following.join()
    assert texts(here) == {"events.out.tfevents.1": "1\n2\n", "step-2.pt": "w"}


def test_a_followed_folder_keeps_the_last_whole_copy_of_a_file_that_the_job_is_cut_off_in(pool, signals):
    @gp.function
    def train():
        Path("last.pt").write_text("whole")
        until(signals / "go")
        with open("last.pt", "w") as file:
            print("ha", file=file, end="", flush=True)
            print("stalled", flush=True)
            time.sleep(600)

    job = train.submit()
    following = threading.Thread(target=pool.job(job.id).fetch, args=["here", True])
    following.start()
    wait_for(Path("here/last.pt").exists)
    (signals / "go").touch()
    wait_for(lambda: "stalled" in job.logs())
    job.cancel()
    following.join()
    assert texts("here") == {"last.pt": "whole", "last.pt.unfinished": "ha"}
