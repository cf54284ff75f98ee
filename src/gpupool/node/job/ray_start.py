"""Starts a Ray node through `ray start`, for a Ray whose private parts are not as we know them.

It uses only Ray's public interface. The supervisor ends these processes with the job's others: `ray stop` would end
every cluster on the machine.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import logging
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from gpupool.node.compat.ray import RayNodeSettings
from gpupool.node.job import processes
from gpupool.node.job.plan import LaunchPlan, python_command
from gpupool.node.job.ray_network import RayAddresses, wait_until
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.util import hardware

log = logging.getLogger(__name__)

_ALLOW_SEVERAL_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def start_node(plan: LaunchPlan, settings: RayNodeSettings, addresses: RayAddresses) -> None:
    """Start this node, and return when it has joined. The first node also waits for all the others."""
    options = asdict(settings)
    env = dict(os.environ)
    if plan.node_rank == 0:
        options |= {"head": True, "port": addresses.port, "dashboard_port": hardware.free_port()}
        # With grpc installed, Ray always serves remote clients, on a fixed port. They need the job's token too.
        if importlib.util.find_spec("grpc"):
            options["ray_client_server_port"] = hardware.free_port()
    else:
        wait_until(addresses.head_is_listening, "Ray's head")
        options["address"] = addresses.cluster
        if addresses.own == addresses.head == "127.0.0.1":
            # `ray start` joins a cluster only with this variable, and then swaps 127.0.0.1 for an address that
            # others can reach. It leaves 0.0.0.0 alone, which leads to loopback too, and takes its own address
            # from the way there.
            env[_ALLOW_SEVERAL_NODES] = "1"
            options |= {"address": f"0.0.0.0:{addresses.port}", "node_ip_address": None}

    output = Path(plan.scratch, "ray-start.log")
    command = _spawn("main", [plan.scratch, "start", *_flags(options)], env, output)
    wait_until(lambda: command.poll() is not None, "`ray start`")
    _check_exit(command, "`ray start`", output)

    # No other node may count. A driver takes the head for its own node whenever it sees the head's processes, even
    # from a container or a login with another /tmp, where it cannot reach their sockets.
    if plan.node_rank == 0 and len(plan.hosts) > 1:
        _wait_for_other_nodes(len(plan.hosts), Path(plan.scratch, "ray-count.log"))


def _flags(options: dict[str, object]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value is not None:
            flags.append(f"{flag}={value}")
    return flags


def _spawn(function: str, arguments: list[str], env: dict[str, str], output: Path) -> subprocess.Popen[bytes]:
    """Call a function of this module in a new interpreter, in a group of its own, since Ray signals its group."""
    command = python_command(sys.executable, "ray_start", *arguments, function=function)
    with output.open("ab") as file:
        return subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)


def _wait_for_other_nodes(nodes: int, output: Path) -> None:
    """Wait until the cluster has this many nodes.

    Only a driver can count them. It is another process, so that the job's own `ray.init` is still its first.
    """
    counter = _spawn("exit_when_joined", [str(nodes)], dict(os.environ), output)
    try:
        wait_until(lambda: counter.poll() is not None, "Ray's other nodes")
    finally:
        counter.kill()
    _check_exit(counter, "The driver that counts its nodes", output)


def _check_exit(process: subprocess.Popen[bytes], name: str, output: Path) -> None:
    """Fail the job, with the end of this process's output, if the process failed."""
    if process.returncode:
        said = output.read_text(errors="replace")[-3000:].strip()
        raise Refused(f"could not start Ray. {name} ended with code {process.returncode}:\n{said}", FailureKind.SETUP)


def exit_when_joined() -> None:
    """Connect to the cluster that RAY_ADDRESS names, and exit once it has the number of nodes that is given."""
    import ray

    processes.die_with_parent()
    ray.init()
    while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
        time.sleep(0.1)


def main() -> None:
    """Run the `ray` command of this very Python, which need not be the one on the PATH."""
    scratch, *arguments = sys.argv[2:]
    if not processes.LINUX:
        subprocess.Popen(python_command(sys.executable, "ray_start", scratch, function="end_with_job"))
    command = importlib.metadata.entry_points(group="console_scripts")["ray"].load()
    sys.argv = ["ray", *arguments]
    sys.exit(command())


def end_with_job() -> None:
    """Kill this process group, the node's, once the given folder is gone. Only Linux's supervisor adopts orphans."""
    while os.path.isdir(sys.argv[2]):
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)
