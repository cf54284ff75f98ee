"""Who can reach a job, and how its ranks reach each other and their libraries."""

import os
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest

import gpupool as gp
from gpupool.node.host.environments.manager import Environment
from gpupool.node.host.starter import _in_container
from gpupool.node.job import connections
from gpupool.node.job.store_proxy import STORE_ADDRESS
from gpupool.protocol.inventory import Inventory
from gpupool.spec.pool import split_address
from tests.support.commands import run
from tests.support.lan import lan
from tests.support.pools import Machines
from tests.support.processes import alive, wait_for

# The first two messages of torch's protocol: the greeting, and setting the key `planted`.
GREETING = b"\0" + (0x3C85F7CE).to_bytes(4, "little")
PLANT = b"\1" + b"".join(len(each).to_bytes(8, "little") + each for each in (b"/planted", b"value"))


def all_reduce():
    import torch

    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(total := torch.ones(1))
    return int(total)


def test_only_the_jobs_own_processes_can_write_to_its_store(pool, signals):
    @gp.distributed(gpus=2, nodes=2)
    def hold():
        import torch.distributed as dist

        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(*address)
        print("store at", *address)
        while not (signals / "go").exists():
            time.sleep(0.02)
        dist.init_process_group("gloo")
        planted_by_a_stranger = store.check(["planted"])
        dist.barrier()
        with socket.create_connection(address) as own:
            own.sendall(GREETING + PLANT)
            return planted_by_a_stranger, store.get("planted")

    job = hold.submit()
    host, port = wait_for(lambda: (log := job.logs()).count("\n") == 2 and log).split()[-2:]
    with socket.create_connection((host, port)) as stranger:
        stranger.sendall(GREETING + PLANT)
        with pytest.raises(TimeoutError):
            socket.create_connection((STORE_ADDRESS, port), timeout=1)
        wait_for(lambda: "Refused a connection to torch's store from 127.0.0.1" in job.logs())
    (signals / "go").touch()
    assert job.result() == [(False, b"value")] * 2


@pytest.mark.parametrize(
    ("family", "listener", "target"),
    [
        (socket.AF_INET, "127.0.0.1", "127.0.0.1"),
        (socket.AF_INET6, "127.0.0.1", "::ffff:127.0.0.1"),
        (socket.AF_INET6, "::1", "::1"),
    ],
)
@pytest.mark.parametrize("kernel_answers", [True, False])
def test_a_connection_is_ours_only_in_a_descendants_hands(monkeypatch, kernel_answers, family, listener, target):
    if kernel_answers:
        monkeypatch.delattr(connections, "_owner")
    else:
        monkeypatch.setattr(connections, "NETLINK_SOCK_DIAG", 31)  # a protocol that no kernel has
    server = socket.create_server((listener, 0), family=socket.AF_INET6 if ":" in listener else socket.AF_INET)
    with server, socket.socket(family) as client:
        client.connect((target, server.getsockname()[1]))
        accepted, source = server.accept()
        ends = source[:2], server.getsockname()[:2]
        assert not connections.is_ours(*ends)
        with accepted, subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[client.fileno()]):
            client.close()
            assert connections.is_ours(*ends)


def test_a_descendants_listening_socket_is_no_connection():
    server = socket.create_server(("127.0.0.1", 0))
    with server, subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[server.fileno()]):
        assert not connections.is_ours(server.getsockname(), ("127.0.0.1", 9))


@pytest.mark.parametrize("address", ["198.51.100.1", "2001:db8::1"])
def test_ranks_meet_on_the_peers_interface_and_listen_on_no_other(project, address):
    stored = asdict(Machines(project.parent / "machines", "local", gpus=1).inventory())
    for node in stored["pools"][0]["nodes"]:
        node["private_host"] = address

    @gp.distributed
    def look():
        total = all_reduce()
        processes = [psutil.Process(), *psutil.Process().parents()[:2]]  # the rank, its agent and the supervisor
        sockets = [each for process in processes for each in process.net_connections()]
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        return total, os.environ["NCCL_SOCKET_IFNAME"], listening - {"198.51.100.1", "2001:db8::1", STORE_ADDRESS}

    with lan(), gp.Runner(Inventory.load(stored)) as runner:
        runner.wait_ready()
        assert look.distributed() == [(2, "=eth1", set())] * 2


@pytest.mark.parametrize(
    ("address", "parts"),
    [
        ("2001:db8::1", (None, "2001:db8::1", None)),
        ("me@::1", ("me", "::1", None)),
        ("me@[fe80::1%eth0]:2222", ("me", "fe80::1%eth0", 2222)),
    ],
)
def test_an_ipv6_host_can_be_written_as_for_ssh(address, parts):
    assert split_address(address) == parts


def test_a_local_pool_takes_the_callers_nccl_and_gloo_settings_for_each_job(project, monkeypatch):
    settings = gp.function(lambda: (os.getenv("NCCL_DEBUG"), os.getenv("GLOO_LOG_LEVEL")))
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    with Machines(project.parent / "machines", "local", nodes=1).runner():
        assert settings() == ("INFO", None)
        monkeypatch.delenv("NCCL_DEBUG")
        monkeypatch.setenv("GLOO_LOG_LEVEL", "WARN")
        assert settings() == (None, "WARN")


def test_a_docker_container_gets_more_open_files_than_its_default():
    command = _in_container(Environment(container="image", engine="docker"), {}, [], gpus=False)
    (limit,) = [word for word in command if word.startswith("--ulimit=nofile=")]
    assert int(limit.rpartition("=")[2].partition(":")[0]) > 1024


def test_an_environments_own_cuda_libraries_come_before_the_logins(project):
    environment = project.parent / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    own = next(environment.glob("lib/*/site-packages")) / "nvidia" / "cudnn" / "lib"
    own.mkdir(parents=True)
    machines = Machines(project.parent / "machines", "ssh", 1, python=f"{environment}/bin/python", show=[environment])
    logins = machines.hosts[0].home / "lib"
    for library, version in [(own / "libcudnn.so.9", 1), (logins / "libcudnn.so.9", 2), (logins / "libcudart.so", 3)]:
        run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, input=f"int version() {{ return {version}; }}")

    def versions():
        import ctypes

        return [ctypes.CDLL(name).version() for name in ("libcudnn.so.9", "libcudart.so")]

    with machines.runner():
        assert gp.function(versions)() == [1, 3]


class TestWithoutLinuxsHelp:
    """As on macOS, where no process can adopt orphans."""

    @pytest.fixture
    def function(self, project):
        (project.parent / "site").mkdir()
        (project.parent / "site" / "sitecustomize.py").write_text(
            "from gpupool.node.job import processes\nprocesses.LINUX, processes._prctl = False, lambda *_: 0\n"
            "processes._KERNEL_LISTS_CHILDREN = False\n"
        )
        with Machines(project.parent / "machines", "local", nodes=1).runner():
            yield gp.function(env={"PYTHONPATH": project.parent / "site"})

    def test_a_ranks_children_end_with_the_job(self, function):
        child = function(lambda: subprocess.Popen(["sleep", "600"]).pid)()
        wait_for(lambda: not alive(child), 30)

    def test_a_functions_rank_is_a_new_interpreter(self, function):
        assert b"main_from_arguments" in function(lambda: Path("/proc/self/cmdline").read_bytes())()
