"""Local pools that size themselves, with real agents."""

import contextlib
import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import gpupool as gp
from gpupool.node.bootstrap import socket_path
from gpupool.node.launched import LaunchedAgent
from gpupool.node.server import listen_locally
from gpupool.protocol.codec import encode
from gpupool.protocol.nodes import HeadFolder
from gpupool.protocol.rpc import GetEvents, Ping
from gpupool.protocol.wire import connect_socket
from gpupool.util.files import write_json
from gpupool.util.threads import in_background
from tests.support.cards import IDLE, show_cards
from tests.support.commands import gpupool
from tests.support.examples import run_example_on
from tests.support.processes import kill_under, processes_under, wait_for
from tests.support.ranges import allocations, attached, inventory_of

RANGE = {"nodes": "0..2", "gpus_per_node": 1}
node = gp.function(lambda: os.environ["GPUPOOL_NODE"])


def held(runner):
    return sorted(name for each in allocations(runner) for name in each.hosts)


def folder_of(runner, name):
    (folder,) = Path(runner.nodes[0].root).glob(f"launched/{name}.*")
    return folder


def agent_of(folder):
    return psutil.Process(int((Path(folder) / "agent.lock").read_text()))


def test_a_range_from_plan_to_down_runs_the_example_and_leaves_no_process(project):
    (project / "lab.yaml").write_text("pools:\n  main:\n    nodes: 0..2\n    gpus_per_node: 1\n")
    said = gpupool("up", "lab.yaml", "--yes").stdout
    assert "0 to 2 nodes on this machine" in said and "an idle one goes after 5m" in said

    def nodes():
        return [each["name"] for each in json.loads(gpupool("status", "lab.yaml", "--json").stdout)["nodes"]]

    assert nodes() == ["main-head"]
    run_example_on("lab.yaml", project)
    assert nodes() == ["main-head", "main-0", "main-1"]
    gpupool("down", "lab.yaml", "--yes")
    assert not processes_under(project.parent / "home") and not list(project.parent.glob("home/nodes/*"))


def test_a_pool_grows_by_what_a_job_lacks_and_shrinks_to_its_least(project):
    with attached({**RANGE, "nodes": "1..3", "release_after": "1s"}) as runner:
        assert node() == "main-0" and held(runner) == ["main-0"]
        first = folder_of(runner, "main-0")
        both = gp.distributed(lambda: os.environ["GPUPOOL_LEASE_FILE"], gpus=2, torch=False).distributed()
        assert Path(both[0]).parent == first
        wait_for(lambda: len(held(runner)) == 1)
        kinds = [event.kind.value for event in runner.agent().ask(GetEvents(None, 100)).events]
        assert kinds.count("requested") == 2


def test_a_job_larger_than_the_range_is_refused_at_once(project):
    with attached(RANGE) as runner:
        with pytest.raises(gp.SpecError, match="main has 2 GPUs on 2 nodes"):
            gp.distributed(int, gpus=3).submit()
        assert held(runner) == []


def test_launched_nodes_share_out_the_machines_gpus(project, monkeypatch):
    show_cards(project.parent / "driver", monkeypatch, [IDLE] * 4)
    with attached({"nodes": "0..2", "gpus_per_node": 2}):
        seen = gp.distributed(lambda: os.environ["CUDA_VISIBLE_DEVICES"], torch=False).distributed()
    assert seen == ["0,1", "0,1", "2,3", "2,3"]


@gp.function
def resumable():
    if Path("checkpoint").exists():
        return Path("checkpoint").read_text()
    signal.signal(signal.SIGTERM, lambda *_: (Path("checkpoint").write_text("on notice"), os._exit(0)))
    Path("checkpoint").write_text("committed")
    gp.runtime.commit()
    Path("later").write_text("never saved")
    time.sleep(0.5)
    print("waiting")
    time.sleep(600)


def started(job):
    wait_for(lambda: "waiting" in job.logs())
    return job


def test_a_lost_node_is_replaced_and_its_job_resumes_by_default(project):
    with attached({**RANGE, "nodes": "0..1"}) as runner:
        job = started(resumable.submit())
        kill_under(folder_of(runner, "main-0"))
        assert job.result() == "committed"


def test_sigterm_to_a_nodes_agent_alone_is_a_notice(project):
    with attached(RANGE) as runner:
        job = started(resumable.submit())
        agent_of(folder_of(runner, "main-0")).terminate()
        assert job.result() == "on notice"


def test_what_a_killed_node_had_not_saved_comes_home_through_its_head(project):
    with attached(RANGE) as runner:
        job = started(resumable.options(retries=0).submit())
        kill_under(folder_of(runner, "main-0"))
        assert job.wait() == "failed"
        assert (job.fetch() / "later").read_text() == "never saved"


def test_a_new_head_takes_up_the_nodes_of_one_that_was_killed(project):
    with attached(RANGE) as runner:
        node()
        launched = agent_of(folder_of(runner, "main-0"))
        agent_of(runner.nodes[0].root).kill()
        assert node() == "main-0" and agent_of(folder_of(runner, "main-0")) == launched


def test_a_smaller_range_gives_back_the_nodes_outside_it(project):
    with attached(RANGE) as runner:
        gp.distributed(int, torch=False).distributed()
        with gp.Runner(inventory_of({**RANGE, "nodes": "0..1"}, like=runner.inventory)) as smaller:
            wait_for(lambda: "main-1" not in held(smaller))
            assert node() == "main-0"


def test_a_pool_that_idles_out_gives_back_even_its_least(project):
    with attached({**RANGE, "nodes": "1..2"}, idle_timeout="5s") as runner:
        node()
        folder = folder_of(runner, "main-0")
        wait_for(lambda: not processes_under(folder))
        with pytest.raises(gp.NodeError, match="it was idle"):
            node()


def test_a_job_reads_the_output_of_one_on_a_node_that_is_gone(project):
    with attached({**RANGE, "release_after": "0.1s"}):
        first = gp.function(lambda: Path("words").write_text("handed on")).submit()
        assert gp.function(lambda: Path("in/words").read_text(), data={"in": first})() == "handed on"


def test_a_node_whose_head_goes_between_two_looks_waits_only_for_its_patience(project):
    root = project.parent / "node"
    root.mkdir()
    with attached({"nodes": "0..1"}) as runner:
        settings = replace(runner.agent()._settings(), scaling=None, head=HeadFolder("main-head", str(root), 0))
    write_json(root / "settings.json", encode(settings))
    agent = LaunchedAgent(root, socket_path(str(root)))
    in_background(agent.server.accept, listen_locally(agent.server.socket_path))
    agent.do_chores()
    assert not agent.quit.is_set()
    with contextlib.closing(connect_socket(agent.server.socket_path)) as link:
        link.ask(Ping(name=settings.name, idle_for=0, sender="main-head"))
    wait_for(lambda: not agent.server.live_heads())
    agent.do_chores()
    assert agent.quit.is_set()
