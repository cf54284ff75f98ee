"""Starts this node's share of a job's own Ray cluster, and on the first node the driver."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable

import ray

from gpupool.node.compat import ray as ray_compat
from gpupool.node.job import ray_driver, ray_start
from gpupool.node.job.plan import LaunchPlan
from gpupool.node.job.ray_network import RayAddresses, wait_until
from gpupool.util import hardware

log = logging.getLogger(__name__)

SMALLEST_STORE = 100 << 20
LOOPBACK_STORE = 512 << 20


def start(plan: LaunchPlan) -> None:
    """Start this node's Ray processes. On the first node, it returns with every node joined and `ray.init` ready."""
    addresses = RayAddresses.of(plan)
    is_head = plan.node_rank == 0
    settings = ray_compat.RayNodeSettings(
        node_ip_address=addresses.own,
        num_gpus=plan.slots,
        num_cpus=max(round(plan.node_cpus * plan.fraction), plan.slots, 1),
        temp_dir=f"{plan.scratch}/ray",
        object_store_memory=_object_store_bytes(plan, addresses.own),
        dashboard_host=addresses.own,
    )
    os.makedirs(settings.temp_dir, exist_ok=True)
    os.environ.update(RAY_TMPDIR=plan.scratch, RAY_ADDRESS=addresses.cluster)
    if not plan.devices:
        # Ray counts the slots as GPUs, so that the same code rehearses. The tasks still see no CUDA.
        del os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"

    problem = ray_compat.warm_start_problem()
    if problem:
        log.info("Job %s starts through `ray start`: %s", plan.job, problem)
        # Ray joins only nodes of one version, so the first speaks for all.
        if is_head:
            plan.remark(f"{problem}, so the job starts through `ray start` in a new interpreter, which is slower.")
        ray_start.start_node(plan, settings, addresses)
    elif is_head:
        _start_head(settings, addresses, len(plan.hosts))
    else:
        _start_worker(settings, addresses)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")

    if is_head:
        ray.init = ray_driver.init_for(addresses.cluster, {} if problem else ray_compat.driver_on(addresses.own))
        if plan.starts_ray_itself:
            ray_driver.connect_on_first_use()
        else:
            ray.init()


def _object_store_bytes(plan: LaunchPlan, own: str) -> int | None:
    """The size of this node's object store. None is Ray's default: 30% of the memory, as shared memory allows."""
    if hardware.is_loopback(own) and len(plan.hosts) > 1:
        return LOOPBACK_STORE  # these nodes are one machine
    if plan.fraction == 1 or sys.platform != "linux":
        return None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    default = min(memory * 0.3, shutil.disk_usage("/dev/shm").free * 0.9)
    return max(int(default * plan.fraction), SMALLEST_STORE)


def _start_head(settings: ray_compat.RayNodeSettings, addresses: RayAddresses, nodes: int) -> None:
    start_api_server = ray_compat.start_head(settings, addresses.port)
    count_nodes = ray_compat.node_counter(addresses.cluster)
    wait_until(lambda: count_nodes() >= nodes, "Ray's other nodes")
    threading.Thread(target=_serve_state_on_demand, args=[start_api_server], daemon=True).start()


def _start_worker(settings: ray_compat.RayNodeSettings, addresses: RayAddresses) -> None:
    wait_until(addresses.head_is_listening, "Ray's head")
    # Ray would wait for this too, but two seconds at a time.
    wait_until(ray_compat.node_counter(addresses.cluster), "Ray's first node")
    ray_compat.start_worker(settings, addresses.cluster)


def _serve_state_on_demand(start_api_server: Callable[[], None]) -> None:
    """Start the API server once the job has imported a client of it. Ray's clients wait for the server."""
    while "ray.util.state" not in sys.modules:
        time.sleep(0.1)
    start_api_server()
