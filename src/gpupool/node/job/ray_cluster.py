"""Starts this node's share of a job's own Ray cluster.

It uses Ray's Node class, as `ray.cluster_utils` does: `ray start` cannot join nodes on loopback alone.
"""

from __future__ import annotations

import os
import shutil
import socket
import sys
import threading
import time
from typing import Any

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from gpupool.node import hardware
from gpupool.node.job import ray_driver
from gpupool.node.job.plan import Plan
from gpupool.node.wire import Refused

JOIN_SECONDS = 180
SMALLEST_STORE = 100 << 20


class _Node(Node):
    def start_api_server(self, *_: Any, **__: Any) -> None:
        """Not yet: it is slow to start, and every other process would wait for it."""

    def serve_state_on_demand(self) -> None:
        """Ray's clients wait for the server, so it is enough to start it when one has been imported."""
        while "ray.util.state" not in sys.modules:
            time.sleep(0.1)
        super().start_api_server(include_dashboard=None, raise_on_failure=False)


def _wait(condition: Any, what: str) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Refused(f"waited {JOIN_SECONDS}s for {what}. Check that the nodes reach each other", "setup")
        time.sleep(0.02)


def _listening(host: str, port: int) -> bool:
    with socket.socket(hardware.family_of(host)) as probe:
        return probe.connect_ex((host, port)) == 0


def _address_of(host: str) -> str:
    """An IPv4 one where there is one, which Ray knows best."""
    return min(hardware.addresses_of(host), key=lambda address: ":" in address)


def _object_store_bytes(plan: Plan, own: str) -> int | None:
    """None is Ray's own default: 30% of the machine's memory, as far as shared memory allows."""
    if hardware.is_loopback(own) and len(plan.hosts) > 1:
        return 1 << 29  # these nodes are one machine
    if plan.fraction == 1 or sys.platform != "linux":
        return None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(int(min(memory * 0.3, shutil.disk_usage("/dev/shm").free * 0.9) * plan.fraction), SMALLEST_STORE)


def start(plan: Plan) -> None:
    """On the first node, returns with every node joined."""
    first, own, head = plan.node_rank == 0, _address_of(plan.hosts[plan.node_rank]), _address_of(plan.hosts[0])
    address = f"[{head}]:{plan.port}" if ":" in head else f"{head}:{plan.port}"
    os.environ.update(RAY_TMPDIR=plan.scratch, RAY_ADDRESS=address)
    os.makedirs(f"{plan.scratch}/ray", exist_ok=True)
    if not plan.devices:
        # Ray counts the slots as GPUs, so that the same code rehearses. The tasks still see no CUDA.
        del os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    if not first:
        _wait(lambda: _listening(head, plan.port), "Ray's head")
        # Ray would wait for this too, but two seconds at a time.
        _wait(ray._raylet.GcsClient(address).get_all_node_info, "Ray's first node")
    parameters = RayParams(
        node_ip_address=own,
        num_gpus=plan.slots,
        num_cpus=max(round(hardware.cpu_count() * plan.fraction), plan.slots, 1),
        temp_dir=f"{plan.scratch}/ray",
        include_dashboard=False,
        dashboard_host=own,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        object_store_memory=_object_store_bytes(plan, own),
        **({"gcs_server_port": plan.port, "no_monitor": True} if first else {"gcs_address": address}),
    )
    _nodes.append(node := _Node(parameters, head=first, shutdown_at_exit=False, spawn_reaper=False))
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    if first:
        gcs = ray._raylet.GcsClient(address)
        _wait(lambda: len(gcs.get_all_node_info()) >= len(plan.hosts), "Ray's other nodes")
        threading.Thread(target=node.serve_state_on_demand, daemon=True).start()
        ray.init = ray_driver.init_for(address, own)
        if plan.starts_ray_itself:
            ray_driver.connect_on_first_use()
        else:
            ray.init()


_nodes: list[Node] = []
