"""Jobs on a torch or Ray whose private parts have changed, which start through torchrun or `ray start`."""

import contextlib
import os
import signal
import socket
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import psutil
import pytest

import gpupool as gp
from gpupool.node.compat import ray as ray_compat
from gpupool.node.compat import torch as torch_compat
from gpupool.node.job.store_proxy import STORE_ADDRESS
from gpupool.runner.options import Options
from tests.support.altered_libraries import altered
from tests.support.pools import Machines
from tests.support.processes import alive, commands_of, on_each, wait_for

LATER_TORCH = {
    "torch.distributed.elastic.agent.server.local_elastic_agent": {"_pcontext": "_workers_context"},
    "torch.distributed.distributed_c10d": {".pg_map": ".groups", "def pg_map(": "def groups("},
    "torch._tensor": {"_typed_storage": "_storage_with_dtype"},
}
LATER_RAY = {
    "ray._private.node": {"def start_api_server": "def start_http_api", "self.start_api_server": "self.start_http_api"}
}


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    """Two nodes of two slots, with their runner entered."""
    made = Machines(tmp_path_factory.mktemp("public") / "machines", "local")
    try:
        with made.runner() as made.entered:
            yield made
    finally:
        made.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(made)
        yield made


@pytest.fixture(scope="module")
def later_torch(tmp_path_factory, machines, folder):
    return altered(tmp_path_factory.mktemp("torch") / "site", LATER_TORCH)


@pytest.mark.parametrize("library", [torch_compat, ray_compat], ids=["torch", "ray"])
def test_the_installed_version_starts_warm(library):
    assert library.warm_start_problem() is None


def listening_addresses(processes):
    found = set()
    for sockets in on_each(processes, psutil.Process.net_connections):
        found |= {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    return found


def train(signals):
    import torch

    from gpupool.pytorch import Runtime

    with Runtime("cpu") as run:
        model = run.module(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([[run.global_rank + 1.0]])).backward()
        mean = run.mean(run.global_rank)
        print(f"rank {run.global_rank} uses", os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
        while not (signals / "go").exists():
            time.sleep(0.02)
        return model.module.weight.grad, mean, torch.ones(2).to(torch.uint16)


class TestTorch:
    def test_ddp_spans_two_nodes_with_its_store_behind_the_proxy(self, machines, later_torch, signals):
        # One test checks it all: new interpreters are slow, and each xdist worker would set up a fixture again.
        job = gp.distributed(gpus=2, nodes=2, env=later_torch)(train).submit(signals)
        wait_for(lambda: job.logs().count(" uses ") == 2 or job.status() == "failed", 300)
        assert job.status() == "running", job.logs()
        listening = listening_addresses(machines.job_processes())
        host, port = job.logs(0).split(" uses ")[1].split()[:2]
        with socket.create_connection((host, port)) as stranger:
            stranger.sendall(b"\0")
            with contextlib.suppress(ConnectionResetError):
                stranger.recv(1)  # until the proxy has decided
        (signals / "go").touch()

        results = [(gradient.item(), mean, rare.tolist()) for gradient, mean, rare in job.result()]
        assert results == [(1.5, 0.5, [1, 1])] * 2
        (why,) = [line for line in job.logs().splitlines() if "torchrun" in line]
        assert "has no _pcontext" in why
        assert "rank 1 uses" in job.logs(1) and "rank 0 uses" not in job.logs(1)
        assert listening == {"127.0.0.1", STORE_ADDRESS}
        assert "Refused a connection to torch's store" in job.logs()
        machines.wait_until_clear()

    def test_the_earliest_failure_has_its_rank_and_traceback(self, later_torch):
        def fail_on_rank_one():
            if os.environ["RANK"] == "1":
                raise KeyError("only here")
            time.sleep(600)

        with pytest.raises(gp.JobError, match="only here") as caught:
            gp.distributed(gpus=2, nodes=1, env=later_torch)(fail_on_rank_one).distributed()
        assert caught.value.rank == 1 and "fail_on_rank_one" in str(caught.value)

    def test_a_killed_rank_is_named(self, later_torch):
        def die_on_rank_one():
            if os.environ["RANK"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)

        with pytest.raises(gp.JobError, match="was killed by SIGKILL") as caught:
            gp.distributed(gpus=2, nodes=1, env=later_torch)(die_on_rank_one).distributed()
        assert caught.value.rank == 1

    def test_a_cancelled_script_hears_sigterm(self, machines, later_torch, folder):
        (folder / "hold.py").write_text(
            "import signal, sys, time\n"
            "signal.signal(signal.SIGTERM, lambda *_: print('told to stop'))\n"
            "print('given', sys.argv[1])\n"
            "time.sleep(600)\n"
        )
        job = machines.entered.submit_command(["hold.py", "$$5"], False, Options(gpus=1, env=later_torch), True)
        wait_for(lambda: "given $$5" in job.logs(), 300)
        job.cancel()
        assert job.wait() == "cancelled" and "told to stop" in job.logs()
        machines.wait_until_clear()

    @pytest.mark.long
    def test_a_timeout_gives_the_ranks_stack(self, later_torch):
        def stuck_here():
            time.sleep(600)

        job = gp.distributed(gpus=1, env=later_torch, timeout=40)(stuck_here).submit()
        assert job.wait() == "failed"
        assert ["stuck_here" in path.read_text() for path in (job.fetch() / "stacks").iterdir()] == [True]

    def test_another_major_version_is_not_trusted_in_a_cold_start(self, machines, folder, tmp_path):
        env = altered(tmp_path / "site", {"torch.version": {"__version__ = '": "__version__ = '9"}})
        job = gp.distributed(gpus=1, env=env, warm=False)(lambda: os.environ["WORLD_SIZE"]).submit()
        assert job.result() == ["1"]
        assert "of a major version that gpupool does not know" in job.logs()


def later_ray(home, changes):
    """The variables of a job whose Ray has these changes. Every node must see the folder `home`."""
    # Without these, `ray start` asks the clouds' metadata services and posts a report, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet = {"HOME": str(home), "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
    patient = {"RAY_DASHBOARD_STARTUP_TIMEOUT_S": 150, "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": 150}
    # A node that joins looks up its route to a public address, unless it is given another.
    loopback = {"ray._private.services": {"from_perspective(address)": "from_perspective(address or '127.0.0.1:1')"}}
    return {**altered(home / "site", {**changes, **loopback}), **quiet, **patient}


def drive(signals):
    import ray
    import ray.util.state

    context = ray.init(namespace="mine")

    @ray.remote(num_gpus=1)
    class Holder:
        def node(self):
            return os.environ["GPUPOOL_NODE"]

    holders = [Holder.remote() for _ in range(2)]
    found = {
        "nodes": sorted(ray.get([holder.node.remote() for holder in holders])),
        "states": [node.state for node in ray.util.state.list_nodes(timeout=120)],
        "namespace": ray.get_runtime_context().namespace,
        "is a new interpreter": b"main_from_arguments" in Path("/proc/self/cmdline").read_bytes(),
    }
    print("the dashboard is at", context.dashboard_url)
    while not (signals / "go").exists():
        time.sleep(0.02)
    return found


def status_with_no_token(url):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(url, timeout=60)
    with refusal.value:
        return refusal.value.code


def client_servers_answer_with_no_token(processes):
    (command,) = [words for words in commands_of(processes).values() if "ray.util.client.server" in words]
    (port,) = [word.removeprefix("--port=") for word in command if word.startswith("--port=")]
    no_proxy = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", no_proxy) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/ray.rpc.RayletDriver/ClusterInfo")(b"", timeout=60, wait_for_ready=True)
    return refusal.value.code()


@pytest.mark.long
class TestRay:
    def test_a_cluster_spans_hosts_that_share_no_disk_and_wants_its_token(self, project, signals):
        # One test checks it all: `ray start` is slow, and each xdist worker would set up a fixture again.
        with contextlib.closing(Machines(project.parent / "machines", "ssh", gpus=1)) as hosts, hosts.runner():
            job = gp.ray_launch(gpus=2, nodes=2, env=later_ray(signals, LATER_RAY))(drive).submit(signals)
            wait_for(lambda: "the dashboard is at" in job.logs() or not job.is_active, 400)
            if not job.is_active:
                job.result()
            dashboard = job.logs().split("the dashboard is at ")[1].split()[0]
            processes = hosts.job_processes()
            assert listening_addresses(processes) == {"127.0.0.1"}
            raylets = [each for each, name in on_each(processes, lambda each: (each, each.name())) if name == "raylet"]
            assert [each.environ()["RAY_AUTH_MODE"] for each in raylets] == ["token"] * 2
            assert status_with_no_token(f"http://{dashboard}/api/v0/nodes") == 401
            assert client_servers_answer_with_no_token(processes) == grpc.StatusCode.UNAUTHENTICATED
            (signals / "go").touch()

            assert job.result() == {
                "nodes": ["main-0", "main-1"],
                "states": ["ALIVE"] * 2,
                "namespace": "mine",
                "is a new interpreter": True,
            }
            (why,) = [line for line in job.logs().splitlines() if "`ray start`" in line]
            assert "has no ray._private.node.Node.start_api_server" in why
            hosts.wait_until_clear()
            assert not [each for each in processes if alive(each.pid)]

    def test_a_failure_of_ray_start_is_quoted(self, machines, folder, tmp_path):
        changes = {**LATER_RAY, "ray.scripts.scripts": {'"--min-worker-port"': '"--first-port", "min_worker_port"'}}
        with pytest.raises(gp.GpuPoolError, match="(?s)could not start Ray.*--min-worker-port"):
            gp.ray_launch(gpus=1, env=later_ray(tmp_path, changes))(lambda: None).distributed()
