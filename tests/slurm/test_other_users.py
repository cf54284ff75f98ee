"""What eve, another user of the same cluster and of the same group, can reach of ada's pool."""

import os
import socket
import sys
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.node.job.store_proxy import STORE_ADDRESS
from gpupool.protocol.codec import to_json
from gpupool.protocol.rpc import GetNodeRecords
from tests.jobs.test_network import GREETING, PLANT
from tests.support.altered_libraries import altered
from tests.support.processes import wait_for
from tests.support.ranges import attached
from tests.support.slurm import LOGINS, NODES, SITE

SECRET = "a-secret-of-adas"
GO = SITE / "home/ada/go"
SEND = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=2) as stream:
    stream.sendall(bytes.fromhex(sys.argv[3]))
"""
# With TLS, as an agent's peer would, but with no key.
ASK = """
import socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
with context.wrap_socket(socket.create_connection((sys.argv[1], int(sys.argv[2])))) as stream:
    try:
        stream.sendall(bytes.fromhex(sys.argv[3]))
        print(stream.recv(4096) or "turned away")
    except OSError:
        print("turned away")
"""


def wait_for_go():
    print("running")
    while not GO.exists():
        time.sleep(0.05)


@pytest.fixture
def go(cluster):
    gate = cluster.here(GO)
    yield gate.touch
    gate.unlink(missing_ok=True)


@pytest.fixture
def running(cluster, lab, go, monkeypatch):
    """A job of ada's on both nodes, with a secret. It returns whether a stranger has written to its store."""

    @gp.distributed(gpus=2, nodes=2, secrets="TOKEN")
    def hold():
        import torch.distributed as dist

        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        Path("checkpoint").write_text(os.environ["TOKEN"])
        print("store at", os.environ["MASTER_PORT"])
        wait_for_go()
        return store.check(["planted"])

    monkeypatch.setenv("TOKEN", SECRET)
    job = hold.submit()
    wait_for(lambda: job.logs().count("running") == 2)
    return job


def as_eve(cluster, machine, *command, **options):
    return cluster.run(*command, user="eve", machine=machine, **options)


def test_she_can_read_or_change_no_file_of_the_pools(cluster, running):
    ours = ["-user", "ada", "(", "-path", "*gpupool*", "-o", "-path", "/tmp/*", "-o", "-path", "/dev/shm/*", ")"]
    places = [SITE / "home/ada", "/tmp", "/var/tmp", "/dev/shm"]
    find = ["find", *places, "-not", "-readable", "-prune", "-o", *ours, "-print"]
    for machine in [LOGINS[0], *NODES]:
        assert "gpupool" in cluster.run(*find, user="ada", machine=machine).stdout
        assert as_eve(cluster, machine, *find).stdout == ""


def test_she_sees_no_secret_in_a_process_of_adas_or_in_slurm(cluster, running):
    files = [f"/proc/{each.pid}/{name}" for each in cluster.processes_of("ada") for name in ("cmdline", "environ")]
    seen = as_eve(cluster, "gpu1", "sh", "-c", 'cat "$@"; scontrol show job', "sh", *files).stdout
    assert "gpupool.clouds.slurm.task" in seen and SECRET not in seen and "PRIVATE KEY" not in seen


def test_no_agent_takes_an_order_from_her(cluster, lab, running):
    header = to_json(GetNodeRecords())
    frame = len(header).to_bytes(4, "big") + bytes(4) + header
    lab.groups[0].refresh_members(pause=0)
    ports = {"login1": lab.agent().facts.port} | {member.host: member.port for member in lab.groups[0].members}
    assert sorted(ports) == [*NODES, "login1"]
    for host, port in ports.items():
        assert as_eve(cluster, "login2", sys.executable, "-c", ASK, host, port, frame.hex()).stdout == "turned away\n"
    head_socket = cluster.head_of(lab).cmdline()[-1]
    connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
    assert "PermissionError" in as_eve(cluster, "login1", sys.executable, "-c", connect, head_socket, code=1).stderr


def test_she_cannot_write_to_torchs_store_even_on_its_own_node(cluster, running, go):
    port, plant = running.logs().split("store at ")[1].split()[0], (GREETING + PLANT).hex()
    assert "Timeout" in as_eve(cluster, "gpu1", sys.executable, "-c", SEND, STORE_ADDRESS, port, plant, code=1).stderr
    for machine in NODES:
        as_eve(cluster, machine, sys.executable, "-c", SEND, "gpu1", port, plant)
    wait_for(lambda: running.logs().count("Refused a connection to torch's store") == 2)
    go()
    assert running.result() == [False, False]


def test_she_cannot_join_a_jobs_ray_cluster(cluster, lab, go):
    @gp.ray_launch(gpus=1)
    def hold():
        print("ray at", os.environ["RAY_ADDRESS"])
        wait_for_go()

    job = hold.submit()
    wait_for(lambda: "running" in job.logs())
    ask = """
import grpc, sys
from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc
nodes = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(grpc.insecure_channel(sys.argv[1]))
nodes.GetClusterId(gcs_service_pb2.GetClusterIdRequest(), timeout=30)
"""
    address = job.logs().split("ray at ")[1].split()[0]
    assert "UNAUTHENTICATED" in as_eve(cluster, "gpu1", sys.executable, "-c", ask, address, code=1).stderr
    go()
    job.result()


def test_a_job_whose_port_cannot_be_protected_runs_only_where_the_network_is_trusted(cluster):
    hosts = gp.distributed(socket.gethostname, gpus=2, torch=False)
    with attached(cluster.pool()), pytest.raises(gp.SpecError, match="torch=False.*`trusted_network: true`"):
        hosts.distributed()
    with attached(cluster.pool(trusted_network=True)):
        assert len(hosts.distributed()) == 2


def test_on_a_kernel_that_cannot_sign_packets_no_rank_starts(cluster, lab):
    # No kernel has an option 3200, so the answer is that of one which was built without signatures.
    altered(cluster.folder / "unsigned", {"gpupool.node.job.store_proxy": {"PREFIX = 32, 1": "PREFIX = 3200, 1"}})
    with pytest.raises(gp.GpuPoolError, match="cannot sign packets.*`trusted_network: true`"):
        gp.distributed(int, gpus=2, env={"PYTHONPATH": SITE / "unsigned"}).distributed()


@pytest.mark.parametrize(
    ("mode", "hers", "said"), [(0o775, False, "other users can write to"), (0o1777, True, "is another user's")]
)
def test_a_folder_that_she_could_swap_is_refused(cluster, mode, hers, said):
    folder = cluster.folder / f"scratch-{mode}"
    folder.mkdir()
    folder.chmod(mode)
    os.chown(folder, *[cluster.home.stat().st_uid] * 2)
    if hers:
        as_eve(cluster, "login1", "mkdir", "-m", "777", SITE / folder.name / ".gpupool")
    with attached(cluster.pool(folder=SITE / folder.name)), pytest.raises(gp.NodeError, match=f"{said}.*`folder`"):
        gp.function(int)()
