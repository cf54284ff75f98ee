"""Dask, Jupyter, reports, and where a call goes."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
import uuid

import pytest
import websocket

import gpupool as gp
from gpupool.protocol.rpc import GetLimits
from gpupool.runner.jobs.summary import summary
from gpupool.stack.accounts import Accounts
from gpupool.stack.status import stack_status
from tests.support.cards import show_cards
from tests.support.commands import run
from tests.support.pools import Machines
from tests.support.processes import processes_under, wait_for


def execute(link, code):
    """What `code` prints in a new kernel of the notebook at `link`."""
    base, token = link.split("/lab?token=")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{base}/api/kernels")
    kernel = json.load(urllib.request.urlopen(f"{base}/api/kernels?token={token}", b"{}"))["id"]
    channel = websocket.create_connection(
        f"ws{base[4:]}/api/kernels/{kernel}/channels?token={token}", http_proxy_host="-", http_no_proxy=["127.0.0.1"]
    )
    header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "test", "version": "5.3"}
    channel.send(
        json.dumps(
            {
                "header": header,
                "parent_header": {},
                "metadata": {},
                "content": {"code": code, "silent": False},
                "channel": "shell",
            }
        )
    )
    while (message := json.loads(channel.recv()))["msg_type"] != "stream" or message["content"]["name"] != "stdout":
        assert message["msg_type"] != "error", message["content"]
    return message["content"]["text"].strip()


def test_a_dask_cluster_with_a_notebook_that_finds_its_workers(project, monkeypatch):
    import distributed
    from distributed.comm.core import FatalCommClosedError

    show_cards(project.parent / "cards", monkeypatch)
    cluster = gp.Cluster(n_workers=2, worker_gpu=1, worker_options={"nthreads": 1}, jupyter=True, cloud="local")
    client = cluster.get_client()
    assert sorted(client.run(os.getenv, "GPUPOOL_NODE").values()) == ["workers-0", "workers-1"]
    assert b'href="gpu"' in urllib.request.urlopen(client.dashboard_link).read()
    assert b"bokeh" in urllib.request.urlopen(client.dashboard_link.replace("/status", "/gpu")).read().lower()

    def readings():
        return {each["metrics"].get("gpu_utilization") for each in client.scheduler_info()["workers"].values()}

    wait_for(lambda: readings() == {20, 40}, what="each worker to report its own card")
    assert (
        execute(cluster.jupyter_link, "import distributed; print(distributed.Client().nthreads().values())")
        == "dict_values([1, 1])"
    )

    for scheme in ("tcp", "tls"):
        stranger = distributed.Security.temporary() if scheme == "tls" else None
        with pytest.raises((OSError, FatalCommClosedError)):
            distributed.Client(cluster.scheduler_address.replace("tls", scheme), security=stranger, timeout=2)

    def idle_for():
        return cluster.runner.agent().ask(GetLimits()).idle_for

    wait_for(lambda: idle_for() > 4, what="the open cluster to count as idle")
    assert client.submit(abs, -3).result() == 3
    wait_for(lambda: idle_for() < 4, what="a task to count as use")
    client.shutdown()
    assert not processes_under(project.parent / "home")


def test_the_notebook_command_and_a_function_defined_in_a_cell(project):
    machines = Machines(project.parent / "machines", "ssh", nodes=1)
    gp.Stack("lab", machines.spec()).up()
    command = subprocess.Popen(["gpupool", "notebook", "lab"], stdout=subprocess.PIPE, text=True)
    cell = "import gpupool as gp\nopen('notes.txt', 'w').write('mine')\n"
    cell += "def fails():\n    return 1 / 0\n"
    cell += "try: gp.distributed(remote=False, torch=False)(fails).distributed()\n"
    cell += "except gp.JobError as error: print('return 1 / 0' in str(error))"
    assert execute(command.stdout.readline().strip(), cell) == "True"
    command.send_signal(signal.SIGINT)
    assert command.wait() == 0
    assert [path.read_text() for path in project.glob("gpupool_runs/*/notes.txt")] == ["mine"]


def test_a_temporary_machine_is_reused_and_goes_after_keepalive_when_its_client_is_killed(project):
    code = """
import os, gpupool as gp
where = gp.function(cloud="local", keepalive="8s")(lambda: os.path.dirname(os.environ["GPUPOOL_LEASE_FILE"]))
print(where() == where(), flush=True)
os.kill(os.getpid(), 9)
"""
    assert run(sys.executable, "-c", code, code=-9).stdout == "True\n"
    wait_for(lambda: not processes_under(project.parent / "home"))
    assert [path.read_text() for path in project.parent.glob("home/nodes/*/*/ending")] == ["it was idle"]


def test_a_call_with_no_stack(project, monkeypatch, capfd):
    monkeypatch.setenv("MINE", "inherited")
    here = gp.distributed(gpus=2, remote=False, torch=False)(lambda: (os.getcwd(), os.getenv("MINE")))
    assert here.distributed() == [(str(project), "inherited")] * 2 and here() == (str(project), "inherited")
    with pytest.raises(gp.SpecError, match="remote=True needs a stack. Start one with `gpupool up"):
        here.options(remote=True).distributed()
    with pytest.raises(gp.SpecError, match="set GPUPOOL_CLOUD"):
        gp.function(compute=gp.Compute(gpus=1))(print)()
    monkeypatch.setenv("GPUPOOL_STACK", "absent")
    with pytest.raises(gp.SpecError, match="The stack absent is not up"):
        here.options(remote=None).distributed()


def test_a_jobs_own_cards_are_read(project, monkeypatch):
    show_cards(project.parent / "cards", monkeypatch)
    hold = gp.function(lambda: wait_for((project / "go").exists))
    with Machines(project.parent / "machines", "local", nodes=1, gpus=4).runner() as runner:
        hold.submit()
        job = hold.options(gpus=2).submit()
        cards = wait_for(job.usage)[0].gpus
        (node,) = stack_status(runner, Accounts.of(runner.inventory)).nodes
        (project / "go").touch()
        job.wait()
    assert [(card.index, card.use, card.memory >> 30) for card in cards] == [(1, 40, 2), (2, 60, 3)]
    assert summary(job.record).endswith("mean GPU use 50%.") and node.gpu_use in (40, 50)
    assert "main-0 GPU 2" in job.report().read_text()


def test_with_no_stack_a_rehearsal_has_the_shape_that_a_cloud_would_give(project, monkeypatch):
    monkeypatch.setenv("GPUPOOL_CLOUD", "local")
    code = """
from gpupool import runtime
from gpupool.compute import GPUType
from gpupool.launcher import distributed
from gpupool.ray import ray_launch

@distributed(gpus=8, gpu_type=GPUType.A10, remote=True)
def place():
    return runtime.get_global_rank(), runtime.get_node_rank()

@ray_launch(gpus=16, remote=True, gpu_type="h100")
def gpus():
    import ray
    return [node["Resources"]["GPU"] for node in ray.nodes()]

print(place.distributed() == [(rank, 0) for rank in range(8)], gpus.distributed())
"""
    done = run(sys.executable, "-c", code)
    assert done.stdout.splitlines()[-1] == "True [8.0, 8.0]"
    assert not processes_under(project.parent / "home"), done.stderr
