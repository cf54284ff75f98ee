"""Hung, slow and silent jobs. Each script is one that torchrun would run, and knows nothing of gpupool."""

import os
import signal
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import gpupool as gp
from gpupool.runner.jobs.summary import warnings_of
from tests.support.commands import gpupool
from tests.support.pools import Machines
from tests.support.processes import wait_for

START = """\
import ctypes, os, sys, threading, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(4)
"""
# Longer than a busy machine takes to start the ranks' process group.
LIMIT = "8s"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    machines = Machines(tmp_path_factory.mktemp("hangs"), "local", nodes=2, gpus=2)
    yield machines
    machines.close()


@pytest.fixture
def runner(shared, project):
    with shared.runner() as runner:
        yield runner
        for job in runner.jobs():
            job.cancel()
    shared.wait_until_clear()


def write(text):
    """Write train.py. Returns the numbers of its lines that end in a comment, by that."""
    lines = (START + textwrap.dedent(text)).splitlines()
    with open("train.py", "w") as file:
        file.write("\n".join(lines))
    return {line.rpartition("# ")[2]: number for number, line in enumerate(lines, 1) if "# " in line}


def error_of(job):
    with pytest.raises(gp.JobError) as caught:
        job.result()
    return caught.value


def once_printed(job, text):
    wait_for(lambda: text in job.logs() or not job.is_active)
    assert job.is_active, job.logs()
    return job


def dump_with(job, words):
    wait_for(job.usage)
    return wait_for(lambda: words in (text := job.dump()) and text, 180)


class TestHangs:
    def test_a_rank_that_skips_a_collective_for_other_work(self, runner):
        line = write("""
            if rank == 2:
                time.sleep(600)  # odd
            dist.all_reduce(x)  # rest
        """)
        error = error_of(runner.launch("train.py", hang_timeout=LIMIT))
        assert (error.rank, error.node) == (2, "main-1")
        assert f"waited for rank 2, at train.py:{line['odd']} in <module>." in str(error)
        assert f"ranks 0-1, 3, at train.py:{line['rest']} in <module>" in str(error)

    def test_a_rank_that_skips_a_collective_and_is_in_the_next(self, runner):
        line = write("""
            if rank != 1:
                dist.all_reduce(x)
            dist.barrier()  # odd
        """)
        error = error_of(runner.launch("train.py", hang_timeout=LIMIT))
        assert error.rank == 1 and f"waited for rank 1, at train.py:{line['odd']} " in str(error)

    def test_a_rank_that_skips_the_last_collective_and_leaves(self, runner):
        line = write("""
            dist.barrier()
            if rank != 1:
                dist.all_reduce(x)  # skipped
        """)
        error = str(error_of(runner.launch("train.py", gpus=2)))
        assert "Rank 1 had already finished, and may have skipped" in error and f"line {line['skipped']}" in error

    def test_a_deadlock_in_a_data_loader(self, runner):
        line = write("""
            lock = threading.Lock()
            class Data(torch.utils.data.Dataset):
                def __len__(self):
                    return 100
                def __getitem__(self, index):
                    if rank == 1 and index in (5, 7):
                        lock.acquire()  # worker
                    return x
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            for batch in torch.utils.data.DataLoader(Data(), num_workers=2):  # loop
                model(batch).sum().backward()
        """)
        error = error_of(runner.launch("train.py", gpus=2, hang_timeout=LIMIT))
        where = (
            f"at train.py:{line['loop']} in <module>, with a child process at train.py:{line['worker']} in __getitem__."
        )
        assert error.rank == 1 and f"waited for rank 1, {where}" in str(error)

    def test_a_rank_that_is_stopped(self, runner):
        line = write("""
            dist.barrier()
            if rank == 3:
                print("pid", os.getpid())
                while True: pass  # odd
            dist.all_reduce(x)
        """)
        job = once_printed(runner.launch("train.py", hang_timeout=LIMIT), "pid")
        time.sleep(0.5)
        os.kill(int(job.logs().split("pid")[1]), signal.SIGSTOP)
        error = error_of(job)
        assert error.rank == 3 and f"rank 3, stopped by a signal at train.py:{line['odd']} " in str(error)

    def test_a_rank_that_holds_the_interpreter_in_c_code(self, runner):
        line = write("""
            dist.barrier()
            if rank == 0:
                libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
                libc.pthread_mutex_lock(mutex)
                libc.pthread_mutex_lock(mutex)  # odd
            dist.all_reduce(x)
        """)
        error = error_of(runner.launch("train.py", gpus=2, hang_timeout=LIMIT))
        assert f"waited for rank 0, at train.py:{line['odd']} " in str(error)

    def test_a_hung_job_is_retried(self, runner):
        @gp.function(hang_timeout=1, retries=1)
        def hangs_once():
            time.sleep(600 if int(os.environ["GPUPOOL_ATTEMPT"]) == 1 else 0)
            return int(os.environ["GPUPOOL_ATTEMPT"])

        job = hangs_once.submit()
        assert job.result() == 2 and "in hangs_once" in job.logs()


class TestJobsThatAreLeftAlone:
    def test_a_silent_one_that_finishes_collectives(self, runner):
        write("""
            for _ in range(15):
                time.sleep(1)
                dist.all_reduce(x)
        """)
        assert runner.launch("train.py", gpus=2, hang_timeout=LIMIT).wait() == "succeeded"

    @pytest.mark.parametrize("sign", ["print", "output", "elsewhere"])
    def test_a_slow_one_that_only_prints_or_writes(self, runner, project, sign):
        @gp.function(hang_timeout=3)
        def slow():
            for step in range(9):
                time.sleep(1)
                if sign == "print":
                    print(step)
                else:
                    ((Path(os.environ["GPUPOOL_OUTPUT_DIR"]) if sign == "output" else project) / str(step)).write_text(
                        "saved"
                    )

        assert slow.submit().wait() == "succeeded"

    def test_one_that_seems_hung_and_has_no_limit_gets_a_warning(self, project, signals):
        machines = Machines(project.parent / "machines", "local", nodes=1, gpus=1)
        machines.runner().close()
        machines.start_agent(0, "from gpupool.node.head import lookout; lookout.WARNING_SECONDS = 1")
        with machines.runner():
            job = once_printed(gp.function(lambda: wait_for((signals / "go").exists)).submit(), "The job seems hung")
            assert warnings_of(job.record) == ["It seems hung. `gpupool dump` shows where each rank is."]
            (signals / "go").touch()
            assert job.wait() == "succeeded" and not warnings_of(job.record)


class TestAScriptThatAProgramStarts:
    def test_its_collectives_and_its_line_are_seen(self, runner):
        line = write("""
            if rank == 1:
                time.sleep(600)  # odd
            dist.all_reduce(x)
        """)
        job = runner.launch("sh", ["-c", "python train.py"], gpus=2)
        text = dump_with(job, "Rank 0 on main-0: waiting in a collective, having begun 1 collective")
        assert f'"train.py", line {line["odd"]} in' in text.partition("Rank 1")[2]

    def test_the_environments_own_sitecustomize_still_runs(self, runner, project):
        (project.parent / "site").mkdir()
        (project.parent / "site/sitecustomize.py").write_text("WHOSE = 'theirs'")
        code = "import sitecustomize; print(sitecustomize.WHOSE)"
        job = runner.launch("python", ["-c", code], gpus=1, torch=False, env={"PYTHONPATH": project.parent / "site"})
        assert (job.wait(), job.logs()) == ("succeeded", "theirs\n")


class TestDump:
    def test_like_ranks_are_grouped_and_the_odd_one_comes_first(self, runner):
        line = write("""
            dist.barrier()
            if rank == 2:
                time.sleep(600)  # odd
            dist.all_reduce(x)  # rest
        """)
        odd, rest = dump_with(runner.launch("train.py"), "Ranks 0-1, 3 on 2 nodes: waiting in a").split("\n\n")
        assert odd.startswith("Rank 2 on main-1: running") and f'"train.py", line {line["odd"]} in' in odd
        assert f'"train.py", line {line["rest"]} in' in rest and '"torch/distributed/distributed_c10d.py"' in rest

    def test_a_job_that_is_busy_in_python_survives_many(self, runner):
        @gp.function
        def busy():
            def deep(depth):
                return deep(depth - 1) + sum(each for each in range(3)) if depth else 0

            print("busy")
            while True:
                deep(40)

        job = once_printed(busy.submit(), "busy")
        assert all("in busy" in job.dump() for _ in range(200))

    def test_a_stopped_rank_stays_stopped(self, runner):
        job = once_printed(gp.function(lambda: (print("pid", os.getpid()), time.sleep(600))).submit(), "\n")
        rank = psutil.Process(int(job.logs().split()[1]))
        rank.suspend()
        assert "stopped by a signal" in job.dump()
        wait_for(lambda: rank.status() == psutil.STATUS_STOPPED, 5)

    def test_a_secret_in_it_is_masked(self, runner, monkeypatch):
        monkeypatch.setenv("TOKEN", "hunter22hunter22")
        write("""exec(compile("time.sleep(600)", os.environ["TOKEN"], "exec"))""")
        assert f'File "{"*" * 16}"' in dump_with(runner.launch("train.py", gpus=1, secrets=["TOKEN"]), "line 1 in")

    def test_a_job_that_is_over_has_none(self, runner):
        job = gp.function(abs).submit(1)
        job.wait()
        with pytest.raises(gp.SpecError, match="is not running, so it has no ranks. Its state is: succeeded"):
            job.dump()


SLOW_RANK = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    while True:
        time.sleep(0.2 if rank == 1 else 0.01)
        model(x).sum().backward()
"""


def test_the_commands_name_a_slow_rank_and_dump_it(project):
    write(SLOW_RANK)
    (project / "lab.yaml").write_text("pools: {main: {gpus_per_node: 3}}")
    with gp.Stack("lab.yaml").up() as runner:
        job = runner.launch("train.py")
        wait_for(lambda: job.status() and job.record.slow_ranks)
        assert [slow.rank for slow in job.record.slow_ranks] == [1]
        assert f"Job {job.id}: Rank 1 on main-0 is slow: the others wait" in gpupool("status", "lab.yaml").stdout
        assert "keep waiting for rank 1" in gpupool("events", "lab.yaml").stdout
        assert '"train.py", line' in gpupool("dump", "lab.yaml").stdout
        job.cancel()
        assert "Rank 1 on main-0 is slow" in job.report().read_text()
