"""A saved file is whole, and nothing that a job wrote is dropped or overwritten on its way home."""

import os
import signal
import stat
import time
from pathlib import Path

import pytest

import gpupool as gp
from tests.support.files import until
from tests.support.pools import Machines
from tests.support.processes import wait_for

HALF = 1 << 16


@pytest.fixture
def two(project):
    """Two local nodes that a test may break."""
    machines = Machines(project.parent / "machines", "local", gpus=1)
    yield machines
    machines.close()


def output():
    return Path(os.environ["GPUPOOL_OUTPUT_DIR"])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@gp.distributed(torch=False)
def stall_in_second_save(gate, node, mode):
    """One node saves a checkpoint, and after `gate` stops for good in the middle of the next, as torch.save would."""
    if os.environ["GPUPOOL_NODE"] == node:
        (output() / "last.ckpt").write_bytes(b"1" * 2 * HALF)
        print("saved", flush=True)
        until(gate)
        with open(output() / "last.ckpt", mode, buffering=0) as file, open(output() / "train.log", "w") as log:
            file.write(b"2" * HALF)
            print("step 2", file=log, flush=True)
            print(f"stalled {os.getpid()}\n", end="", flush=True)
            time.sleep(600)
    time.sleep(600)


@pytest.mark.parametrize(("mode", "end"), [("wb", "lose"), ("r+b", "cancel")])
def test_a_checkpoint_that_is_being_written_never_replaces_the_good_copy(two, signals, capfd, mode, end):
    with two.runner():
        job = stall_in_second_save.submit(signals / "go", "main-1", mode)
        wait_for(lambda: (job.fetch("early") / "last.ckpt").exists())
        (signals / "go").touch()
        wait_for(lambda: (job.fetch("early") / "train.log").exists())
        assert contents(Path("early")) == {"last.ckpt": b"1" * 2 * HALF, "train.log": b"step 2\n"}
        said = capfd.readouterr().err
        assert "Node main-1 last saved a change" in said and "last.ckpt on main-1 is still being written" in said
        two.lose(1) if end == "lose" else job.cancel()
        job.wait()
        assert (job.fetch() / "last.ckpt").read_bytes() == b"1" * 2 * HALF


@pytest.mark.parametrize("end", ["cancel", "reboot", "kill the rank"])
def test_a_file_that_the_job_was_cut_off_in_comes_home_under_another_name(two, signals, capfd, end):
    with two.runner(1):
        job = stall_in_second_save.submit(signals, "main-0", "r+b")
        wait_for(lambda: "stalled" in job.logs())
        assert sorted(contents(job.fetch("early"))) == ["train.log"]
        assert "Not in this copy: last.ckpt is still being written" in capfd.readouterr().err
        if end == "kill the rank":
            os.kill(int(job.logs().split()[-1]), signal.SIGKILL)
        else:
            job.cancel() if end == "cancel" else two.reboot(0)
        job.wait()
        assert sorted(contents(job.fetch())) == ["last.ckpt.unfinished", "train.log"]
        assert "may not be whole: last.ckpt.unfinished" in capfd.readouterr().err


def test_a_file_of_the_working_folder_that_was_cut_off_is_marked_too(two):
    @gp.function
    def save_here():
        with open("last.ckpt", "wb", buffering=0) as file:
            file.write(b"half")
            print("stalled", flush=True)
            time.sleep(600)

    with two.runner(1):
        job = save_here.submit()
        wait_for(lambda: "stalled" in job.logs())
        job.cancel()
        assert contents(job.fetch()) == {"last.ckpt.unfinished": b"half"}


def test_a_slow_checkpoint_that_sigterm_prompts_counts_as_finished(two):
    @gp.function
    def save_at_sigterm():
        def save(*_):
            with open(output() / "last.ckpt", "wb", buffering=0) as file:
                file.write(b"first half, ")
                time.sleep(0.5)
                file.write(b"second half")
            os._exit(0)

        signal.signal(signal.SIGTERM, save)
        print("ready", flush=True)
        time.sleep(600)

    with two.runner(1):
        job = save_at_sigterm.submit()
        wait_for(lambda: "ready" in job.logs())
        (two.root(0) / "notice").touch()
        job.wait()
        assert contents(job.fetch()) == {"last.ckpt": b"first half, second half"}


def test_what_a_job_wrote_just_before_it_raised_keeps_its_name(pool):
    @gp.function
    def fail():
        (output() / "debug.pt").write_bytes(b"state")
        raise ValueError

    job = fail.submit()
    assert job.wait() == "failed" and contents(job.fetch()) == {"debug.pt": b"state"}


@gp.distributed(torch=False)
def shard(size, linger):
    if os.environ["GPUPOOL_NODE"] == "main-1":
        (output() / "shard-1.pt").write_bytes(b"w" * size)
        print("written", flush=True)
    time.sleep(linger)


def test_a_worker_keeps_what_a_full_head_could_not_take(two):
    folder = two.root(0) / "jobs"
    folder.mkdir(parents=True)
    two.run_on(0, "mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder)
    try:
        with two.runner():
            job = shard.submit(5 << 20, 0)
            with pytest.raises(gp.JobError, match="main-0 has a full disk"):
                job.result()
            two.reboot(1)
            assert contents(job.fetch()) == {"shard-1.pt": b"w" * (5 << 20)}
    finally:
        two.run_on(0, "umount", "--lazy", folder)


def test_a_worker_keeps_its_output_when_the_head_dies(two, capfd):
    with two.runner():
        job = shard.submit(10, 600)
        wait_for(lambda: "written" in job.logs() and (two.root(1) / "copies" / job.id).exists())
        two.lose(0)
    with gp.Runner(two.inventory()) as runner:
        assert contents(runner.job(job.id).fetch()) == {"shard-1.pt": b"w" * 10}
    assert "only what its other nodes kept" in capfd.readouterr().err


def test_a_fetch_past_a_head_that_is_out_of_reach_names_the_worker_that_may_hold_files(two):
    with two.runner():
        job = shard.submit(10, 600)
        wait_for(lambda: "written" in job.logs() and (two.root(1) / "copies" / job.id).exists())
    two.shut_out(0)
    with gp.Runner(two.inventory()) as runner, pytest.raises(gp.CouldNotLook, match="main-1 may hold newer files"):
        runner.job(job.id).fetch()


def test_a_worker_removes_what_the_store_has(two):
    with two.runner():
        assert shard.submit(10, 0).wait() == "succeeded"
    wait_for(lambda: not [*two.root(1).glob("parts/*"), *two.root(1).glob("trash/*")])


@pytest.mark.parametrize("place", ["output", "working"])
def test_folders_links_times_and_modes_come_home_from_every_node(pool, place):
    @gp.distributed(gpus=2, nodes=2, torch=False)
    def save():
        own = (output() if place == "output" else Path()) / os.environ["RANK"]
        for step in (10, 9):
            (own / f"step-{step}").mkdir(parents=True)
            (own / f"step-{step}/weights").write_text(str(step))
            (own / f"step-{step}/weights").chmod(0o770)
            for path in (own / f"step-{step}/weights", own / f"step-{step}"):
                os.utime(path, (1000 * step, 1000 * step))
        (own / "empty").mkdir()
        (own / "latest").symlink_to("step-10")

    job = save.submit()
    job.wait()
    for own in (job.fetch() / rank for rank in "01"):
        assert (os.readlink(own / "latest"), os.listdir(own / "empty")) == ("step-10", [])
        times = [(own / name).stat().st_mtime for name in ("step-9", "step-9/weights", "step-10", "step-10/weights")]
        assert times == [9000, 9000, 10000, 10000]
        assert stat.S_IMODE((own / "step-9/weights").stat().st_mode) == 0o770


def test_a_retry_finds_the_times_and_links_of_the_attempt_before(pool):
    @gp.distributed(gpus=2, nodes=2, torch=False, retries=1, retry_on_error=True)
    def resume():
        is_retry, step = os.environ["GPUPOOL_ATTEMPT"] == "2", output() / "step"
        if os.environ["RANK"] == "0":
            return None if is_retry else time.sleep(600)
        if is_retry:
            found = (output() / "latest/weights").stat().st_mtime
            (step / "weights").write_text("second")
            return found
        step.mkdir()
        (step / "weights").write_text("first")
        os.utime(step / "weights", (1234, 1234))
        (output() / "latest").symlink_to("step")
        raise ValueError

    job = resume.submit()
    assert job.result() == [None, 1234]
    assert contents(job.fetch()) == {"step/weights": b"second"}


def test_what_cannot_come_home_is_named(pool, capfd):
    @gp.function
    def odd():
        (output() / "data").symlink_to("/usr")
        os.mkfifo(output() / "pipe")

    odd()
    said = capfd.readouterr().err
    assert "data is a link to /usr, a folder that is not saved; pipe is neither a file nor a folder" in said


@pytest.mark.parametrize("place", ["output", "working"])
def test_of_two_files_of_one_name_the_lowest_rank_keeps_it(pool, place, capfd):
    @gp.distributed(gpus=2, nodes=2, torch=False)
    def clash():
        folder = output() if place == "output" else Path()
        (folder / "model.pt").write_text(os.environ["RANK"])
        (folder / "config.json").write_text("same")

    job = clash.submit()
    job.wait()
    expected = {"model.pt": b"0", f"model.pt.from-{pool.nodes[1].name}": b"1", "config.json": b"same"}
    assert contents(job.fetch()) == expected and "Several nodes wrote model.pt" in capfd.readouterr().err


def test_the_working_folder_does_not_overwrite_the_output_folder(pool):
    job = gp.function(
        lambda: [(output() / "model.pt").write_text("best"), Path("model.pt").write_text("last")]
    ).submit()
    job.wait()
    assert contents(job.fetch()) == {"model.pt": b"best", "model.pt.from-workdir": b"last"}


def test_a_report_leaves_the_jobs_own_report_alone(pool):
    job = gp.function(lambda: (output() / "report.html").write_text("mine")).submit()
    job.wait()
    home = job.fetch()
    assert job.report() == job.report() == home / "gpupool-report.html"
    assert (home / "report.html").read_text() == "mine"
