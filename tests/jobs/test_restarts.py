"""An agent that goes at the worst moment, and what the next one makes of its folder."""

import contextlib
import itertools
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.node.bootstrap import answers
from gpupool.protocol.rpc import Cancel, GetNodeRecords
from gpupool.protocol.wire import LinkPool, connect_socket
from tests.support.pools import Machines
from tests.support.processes import kill_under, wait_for

DIES_AT_A_CHANGE = """
import os, sys
changes = iter(range({change}, -1, -1))
def watch(event, arguments):
    if event in ("os.rename", "os.remove", "os.mkdir") and "/jobs/" in str(arguments[0]) and not next(changes, 0):
        os.kill(os.getpid(), 9)
sys.addaudithook(watch)
"""


@pytest.fixture
def node(project):
    return Machines(project.parent / "machines", "local", nodes=1, gpus=1)


@gp.distributed(torch=False)
def stubborn():
    if os.environ["GPUPOOL_ATTEMPT"] == "1":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("waiting", flush=True)
        time.sleep(600)
    return "again"


def under_way(job):
    wait_for(lambda: job.logs().count("waiting") == job.record.ranks)
    return job


def test_a_job_survives_a_head_that_is_killed_before_any_one_change_to_its_folder(node):
    node.runner().close()
    command = node.agent(0).cmdline()
    code, attempts = command.index("-c") + 1, set()
    for change in itertools.count():
        kill_under(node.root(0))
        wait_for(lambda: not answers(command[-1]))
        doomed = [*command[:code], DIES_AT_A_CHANGE.format(change=change) + command[code], *command[code + 1 :]]
        agent = subprocess.Popen(doomed, cwd=node.root(0))
        wait_for(lambda: answers(command[-1]))
        with gp.Runner(node.inventory()) as runner:
            job = gp.function(retries=1)(abs).submit(-change)
            assert job.result() == change
            assert len(runner.jobs()) == change + 1
        attempts.add(job.record.attempt)
        if node.agent(0).pid == agent.pid:
            break
        assert agent.wait() == -signal.SIGKILL
    assert attempts == {1, 2}


def test_a_cancelled_job_is_not_retried_by_the_next_agent(node):
    with node.runner() as runner:
        job = under_way(stubborn.options(retries=1).submit())
        runner.agent().ask(Cancel(job.id))
        node.agent(0).kill()
        assert (job.wait(), job.record.attempt) == ("cancelled", 1)


@pytest.mark.parametrize("gpus, victim", [(1, 0), (2, 1)])
def test_an_agent_that_is_asked_to_stop_fails_its_job_and_a_retry_finishes_it(project, gpus, victim):
    machines = Machines(project.parent / "machines", "local", nodes=2, gpus=1)
    with machines.runner():
        job = under_way(stubborn.options(gpus=gpus, retries=1).submit())
        machines.agent(victim).terminate()
        assert job.result() == ["again"] * gpus
        assert f"Attempt 1 is over: main-{victim}" in job.logs()


@pytest.mark.parametrize("name", ["request.json", "call"])
def test_a_job_that_a_power_cut_emptied_is_lost_and_the_others_go_on(node, name):
    with node.runner():
        damaged = under_way(stubborn.options(retries=1).submit())
        queued = gp.function(abs).submit(-1)
        (node.root(0) / "jobs" / damaged.id / name).write_bytes(b"")
        node.reboot(0)
        assert (damaged.wait(), queued.result()) == ("lost", 1)
        assert "Submit it again" in str(pytest.raises(gp.NodeError, damaged.result).value)


def test_code_that_a_power_cut_emptied_is_sent_again(node, project):
    (project / "empty.txt").touch()
    (project / "data.txt").write_text("whole")
    read = gp.function(lambda: [Path(name).read_text() for name in ("data.txt", "empty.txt")])
    with node.runner():
        assert read() == ["whole", ""]
        [blob] = [blob for blob in (node.root(0) / "blobs").iterdir() if blob.read_bytes() == b"whole"]
        blob.write_bytes(b"")
        node.reboot(0)
        assert read() == ["whole", ""]


@pytest.mark.parametrize("fails", [False, True])
def test_files_that_cannot_be_moved_to_the_output_folder_stay_on_the_node(node, fails):
    @gp.function
    def collide(fails):
        Path("weights").mkdir()
        Path("weights", "best").write_text("a day's work")
        Path(os.environ["GPUPOOL_OUTPUT_DIR"], "weights").touch()
        assert not fails

    with node.runner():
        job = collide.submit(fails)
        error = pytest.raises(gp.JobError, job.result).value
        said = job.logs() if fails else str(error)
        node.reboot(0)
        assert gp.function(abs)(-1) == 1
    [kept] = node.root(0).rglob("best")
    assert kept.read_text() == "a day's work" and f"They are in {kept.parents[2]} there" in said


def test_an_idle_link_to_an_agent_that_was_replaced_is_not_taken_for_a_lost_node(node):
    node.runner().close()
    links = LinkPool(lambda: connect_socket(node.agent(0).cmdline()[-1]))
    before = links.ask(GetNodeRecords())
    node.reboot(0)
    node.runner().close()
    assert links.ask(GetNodeRecords()) == before


def test_an_agent_that_is_stopped_during_a_build_does_not_blame_the_environment(project, monkeypatch):
    (tools := project.parent / "tools").mkdir()
    (tools / "uv").write_text("#!/bin/sh\necho waiting\nexec sleep 600\n")
    (tools / "uv").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    node = Machines(project.parent / "machines", "local", nodes=1)
    with node.runner():
        running = under_way(stubborn.options(gpus=1).submit())
        building = under_way(gp.function(image={"pip": ["tabulate"]})(print).submit())
        node.agent(0).terminate()
        for job in (building, running):
            with pytest.raises(gp.NodeError, match="main-0 (had its agent stopped|was restarted)"):
                job.result()


def test_a_full_disk_does_not_cost_the_files_that_the_job_wrote(node):
    @gp.function
    def fill():
        Path("weights").mkdir()
        Path("weights", "best").write_text("a day's work")
        with contextlib.suppress(OSError):
            for number in itertools.count():
                Path("weights", str(number)).touch()

    node.root(0).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=2000", "tmpfs", node.root(0)], check=True)
    try:
        with node.runner():
            assert fill.submit().wait() == "failed"
        assert [path.read_text() for path in node.root(0).rglob("best")] == ["a day's work"]
    finally:
        subprocess.run(["umount", "--lazy", node.root(0)], check=True)
