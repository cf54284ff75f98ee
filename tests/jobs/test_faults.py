"""Connections that drop, nodes that die and disks that fill, each really caused."""

import os
import re
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.node.head import job_store
from gpupool.protocol.rpc import GetNodeRecords
from gpupool.util.files import read_json, write_json
from tests.support import soak
from tests.support.pools import Machines
from tests.support.processes import alive, wait_for


@gp.distributed(torch=False)
def resumable(gate):
    """Checkpoints its first attempt, and waits there. A later attempt finds the checkpoint."""
    checkpoint = Path(os.environ["GPUPOOL_OUTPUT_DIR"], "checkpoint")
    if checkpoint.exists() and os.environ["GPUPOOL_ATTEMPT"] != "1":
        return os.environ["GPUPOOL_NODE"], checkpoint.read_text()

    def on_notice(*_):
        checkpoint.write_text("saved at SIGTERM")
        os._exit(0)

    signal.signal(signal.SIGTERM, on_notice)
    print("waiting", os.getpid())
    while not os.path.exists(gate):
        time.sleep(0.02)


def started(job, ranks):
    """The ranks' process ids."""
    log = wait_for(lambda: (log := job.logs()).count("waiting") == ranks and log.endswith("\n") and log)
    return [int(pid) for pid in re.findall(r"waiting (\d+)", log)]


def test_a_follower_reconnects_with_no_gap_or_repeat_and_the_job_runs_once(machines, project, signals):
    @gp.function
    def count():
        with open(signals / "runs", "a") as runs:
            runs.write("run\n")
        number = 0
        while not (signals / "enough").exists():
            print(number := number + 1, "x" * 500)
            time.sleep(0.001)
        return number

    def cut_three_times(line):
        for _ in range(3):
            size = (project.parent / "log").stat().st_size
            wait_for(lambda size=size: (project.parent / "log").stat().st_size > size + 200_000)
            cuts.append(line.cut_connections())
        (signals / "enough").touch()

    cuts = []
    machines.runner(1).close()
    with machines.line(0) as line, machines.runner(1), (project.parent / "log").open("wb") as log:
        job = count.submit()
        threading.Thread(target=cut_three_times, args=[line]).start()
        job.follow(into=log)
        total = job.result()
    assert len(cuts) == 3 and any(cuts)
    lines = (project.parent / "log").read_text().splitlines()
    assert lines == [f"{number} {'x' * 500}" for number in range(1, total + 1)]
    assert (signals / "runs").read_text() == "run\n"


def test_one_dropped_handshake_does_not_pass_the_head_over(project):
    machines = Machines(project.parent / "machines", "ssh")
    machines.hosts[0].stop()
    listener = socket.create_server(("127.0.0.1", machines.hosts[0].port))

    def drop_one():
        with listener.accept()[0]:
            listener.close()
            machines.hosts[0].start()

    threading.Thread(target=drop_one, daemon=True).start()
    assert gp.Runner(machines.inventory()).groups[0].head().node.name == "main-0"


def test_a_lost_node_is_named_and_ends_the_job_on_the_others(machines, signals):
    with machines.runner():
        job = resumable.options(gpus=3).submit(signals / "never")
        pids = started(job, 3)
        machines.lose(2)
        with pytest.raises(gp.NodeError, match="node main-2 was lost"):
            job.result()
        assert not any(map(alive, pids))
        with pytest.raises(gp.NodeError, match="2 GPUs on 2 working nodes.*main-2 cannot be reached"):
            resumable.options(gpus=3).submit(signals)


def test_a_node_that_falls_silent_is_noticed(machines, signals):
    with machines.runner(2):
        job = resumable.submit(signals / "never")
        pids = started(job, 2)
        machines.agent(1).suspend()
        with pytest.raises(gp.NodeError, match="node main-1 was lost: .*timed out"):
            job.result()
        machines.agent(1).resume()
        wait_for(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize("victim", ["agent", "supervisor"])
def test_killing_the_node_program_leaves_no_rank(machines, signals, victim):
    with machines.runner(2):
        job = resumable.submit(signals / "never")
        pids = started(job, 2)
        (machines.agent(1) if victim == "agent" else machines.agent(1).children()[0].children()[0]).kill()
        with pytest.raises(gp.NodeError, match="node main-1"):
            job.result()
        wait_for(lambda: not any(map(alive, pids)))
        assert resumable.options(gpus=2).distributed(signals) == [None, None]


def test_a_retry_runs_on_the_survivors_and_finds_its_checkpoint(machines, signals):
    with machines.runner():
        job = resumable.options(gpus=2, retries=1).submit(signals / "never")
        started(job, 2)
        machines.lose(1)
        assert job.result() == [("main-0", "saved at SIGTERM"), ("main-2", "saved at SIGTERM")]


def test_a_spot_notice_reaches_the_job_as_sigterm_and_the_retry_waits_for_a_new_node(machines, signals):
    with machines.runner(2):
        job = resumable.options(gpus=2, retries=1).submit(signals / "never")
        started(job, 2)
        (machines.root(1) / "notice").touch()
        wait_for(lambda: job.status() == "queued")
        assert "main-1 got a spot notice" in job.logs()
        grown = gp.Runner(machines.inventory(3))
        assert grown.job(job.id).result() == [("main-0", "saved at SIGTERM"), ("main-2", "saved at SIGTERM")]


def test_a_rebooted_head_retries_what_it_may_and_keeps_its_queue(machines, signals, monkeypatch):
    monkeypatch.setenv("TOKEN", "x")
    with machines.runner(1):
        running = resumable.submit(signals / "never")
        queued, secret = gp.function(lambda: 7).submit(), gp.function(secrets=["TOKEN"])(lambda: 8).submit()
        started(running, 1)
        machines.reboot(0)
        assert (running.wait(), queued.result(), secret.wait()) == ("lost", 7, "lost")
        assert "main-0 was restarted" in str(pytest.raises(gp.NodeError, running.result).value)
        retried = resumable.options(retries=1).submit(signals / "go")
        started(retried, 1)
        machines.reboot(0)
        (signals / "go").touch()
        assert (retried.wait(), retried.record.attempt) == ("succeeded", 2)


def test_a_job_whose_head_is_gone_is_lost_and_the_next_client_goes_on(machines, signals, capfd):
    with machines.runner():
        job = resumable.submit(signals / "never")
        pids = started(job, 3)
        wait_for(lambda: read_json(machines.root(1) / "copies" / job.id))
        machines.lose(0)
        assert job.wait() == "lost"
    wait_for(lambda: not any(map(alive, pids)))
    with gp.Runner(machines.inventory()) as runner:
        assert [(each.id, each.status()) for each in runner.jobs()] == [(job.id, "lost")]
        assert resumable.distributed(signals) == [None, None]
    assert "Going on without it: Node main-0" in capfd.readouterr().err


def test_a_full_disk_is_named_and_the_node_goes_on(machines, project):
    folder = machines.root(0) / "jobs"
    folder.mkdir(parents=True)
    machines.run_on(0, "mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder)
    try:
        with machines.runner(1):
            with pytest.raises(gp.NodeError, match="main-0 has a full disk"):
                gp.function(len)(bytes(5 << 20))
            with pytest.raises(gp.JobError, match="could not save its result.*No space left"):
                gp.function(bytes)(5 << 20)
            assert gp.function(len)("still works") == 11
            job = gp.function(lambda: [print("x" * 100_000) for _ in range(10**6)]).submit()
            with pytest.raises(gp.JobError, match="main-0 has a full disk"):
                job.result()
    finally:
        machines.run_on(0, "umount", "--lazy", folder)


def test_a_fault_of_the_nodes_own_is_a_failure_and_not_a_success(project):
    machines = Machines(project.parent / "machines", "local", nodes=1)
    (project / "script.py").write_text("import os; os.remove(__file__)  # so that the next job needs a new copy")
    with machines.runner() as runner:
        first = runner.launch("script.py", gpus=1, torch=False)
        first.result()
        (machines.root(0) / "blobs" / first.record.snapshot).write_text("damaged")
        with pytest.raises(gp.JobError, match="(?s)main-0 met a fault in gpupool.*JSONDecodeError"):
            runner.launch("script.py", torch=False).result()


def test_pruning_takes_old_jobs_that_were_fetched_and_no_others(machines):
    with machines.runner(1) as runner:
        old, unfetched, recent = (gp.function(abs).submit(-number) for number in (1, 2, 3))
        assert (old.result(), unfetched.wait(), recent.result()) == (1, "succeeded", 3)
        for job in (old, unfetched):
            path = machines.root(0) / "jobs" / job.id / "record.json"
            write_json(path, {**read_json(path), "ended": time.time() - job_store.KEEP_SECONDS - 1})
        stale = machines.root(0) / "blobs" / ("0" * 32)
        stale.touch()
        os.utime(stale, (0, 0))
        machines.reboot(0)
        wait_for(lambda: [job.id for job in runner.jobs()] == [unfetched.id, recent.id] and not stale.exists())
        assert unfetched.result() == 2


def test_an_idle_agent_makes_way_for_a_new_release_and_a_busy_one_does_not(machines, signals, monkeypatch):
    with machines.runner(1):
        job = resumable.submit(signals / "go")
        started(job, 1)
    old = machines.agent(0).pid
    monkeypatch.setattr("gpupool.runner.nodes.program.digest", lambda: "next-release")
    with machines.runner(1) as runner:
        (signals / "go").touch()
        assert (runner.job(job.id).wait(), machines.agent(0).pid) == ("succeeded", old)
    with machines.runner(1) as runner:
        assert runner.job(job.id).result() == [None]
        assert "next-release" in " ".join(machines.agent(0).cmdline())


def test_a_host_whose_key_is_unknown_is_not_entered(project):
    machines = Machines(project.parent / "machines", "ssh", nodes=1)
    known = Path(os.environ["GPUPOOL_SSH_CONFIG"]).with_name("known_hosts")
    known.write_text(known.read_text().replace(machines.hosts[0].host_key, ""))
    with pytest.raises(gp.NodeError, match="Host key verification failed. Connect once with ssh"):
        machines.runner()


def test_a_node_answers_only_those_who_hold_the_link_key(project):
    from gpupool.node.peers import connect_peer, tls_context
    from gpupool.protocol.wire import LinkLost
    from gpupool.util.keys import new_link_key

    machines = Machines(project.parent / "machines", "local")
    port = machines.runner().agent(1).facts.port
    (project / "other.pem").write_text(new_link_key())
    own, other = (tls_context(key, server=False) for key in (machines.root(0) / "link.pem", project / "other.pem"))
    other.load_verify_locations(machines.root(0) / "link.pem")
    assert connect_peer("127.0.0.1", port, own).ask(GetNodeRecords()).own == []
    with pytest.raises(LinkLost):
        connect_peer("127.0.0.1", port, other).ask(GetNodeRecords())


def test_a_queued_job_starts_with_no_client_attached(machines, signals):
    with machines.runner(1):
        resumable.submit(signals / "go")
        assert gp.function(Path.touch).submit(signals / "ran").status() == "queued"
    (signals / "go").touch()
    wait_for((signals / "ran").exists)


def test_a_short_soak(machines, signals):
    outcome = soak.run(machines, signals / "soak", jobs=40, seed=1)
    assert outcome["jobs"] == 40 and outcome["kills"] >= 2


def test_a_job_that_a_stand_in_head_holds_runs_once_the_first_head_is_replaced(project, signals):
    machines = Machines(project.parent / "machines", "local", gpus=1)
    with machines.runner() as runner:
        # As after the loss of the first node: the second is head, and its job waits for two.
        runner.groups[0].agents.reverse()
        runner.groups[0].forget_head()
        job = resumable.options(gpus=2, retries=1).submit(signals / "go")
        started(job, 2)
        machines.lose(0)
        wait_for(lambda: job.status() == "queued")
    (signals / "go").touch()
    shutil.rmtree(machines.root(0))
    with machines.runner() as runner:
        assert runner.groups[0].head().node.name == "main-0"
        wait_for(lambda: runner.job(job.id).status() == "succeeded")
