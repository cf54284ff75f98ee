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
from gpupool.node.job.plan import LaunchPlan, RayShape
from gpupool.node.job.ray_network import RayAddresses, wait_until
from gpupool.util import hardware

log = logging.getLogger(__name__)

SMALLEST_STORE = 100 << 20
LOOPBACK_STORE = 512 << 20


class RayNode:
    """One node of a cluster whose head listens at `port`. It keeps its files in `folder`, and starts with no job."""

    def __init__(self, shape: RayShape, port: int, folder: str) -> None:
        self.shape = shape
        self.addresses = RayAddresses.of(shape, port)
        self.settings = ray_compat.RayNodeSettings(
            node_ip_address=self.addresses.own,
            num_gpus=shape.slots,
            num_cpus=max(round(shape.node_cpus * shape.fraction), shape.slots, 1),
            temp_dir=f"{folder}/ray",
            object_store_memory=_object_store_bytes(shape, self.addresses.own),
            dashboard_host=self.addresses.own,
        )
        os.makedirs(self.settings.temp_dir, exist_ok=True)
        self._folder = folder
        self._start_api_server: Callable[[], None] | None = None

    def set_variables(self) -> None:
        """Set the variables that the node's processes and its driver need."""
        os.environ.update(RAY_TMPDIR=self._folder, RAY_ADDRESS=self.addresses.cluster)
        if not self.shape.devices:
            # Ray counts the slots as GPUs, so that the same code rehearses. The tasks still see no CUDA.
            del os.environ["CUDA_VISIBLE_DEVICES"]
            os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"

    def start(self) -> None:
        """Start its processes as children of this one, and return when it has joined."""
        if self.shape.node_rank == 0:
            self._start_api_server = ray_compat.start_head(self.settings, self.addresses.port)
            return
        wait_until(self.addresses.head_is_listening, "Ray's head")
        # Ray would wait for this too, but two seconds at a time.
        wait_until(ray_compat.node_counter(self.addresses.cluster), "Ray's first node")
        ray_compat.start_worker(self.settings, self.addresses.cluster)

    def begin_job(self, plan: LaunchPlan) -> None:
        """Make this process the job's rank. On the first node, it returns with all joined and `ray.init` ready."""
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
        if self.shape.node_rank:
            return
        fixed: dict[str, object] = {}
        # With `ray start`, that has waited for the nodes and started the server.
        if self._start_api_server:
            count_nodes = ray_compat.node_counter(self.addresses.cluster)
            wait_until(lambda: count_nodes() >= len(self.shape.hosts), "Ray's other nodes")
            threading.Thread(target=_serve_state_on_demand, args=[self._start_api_server], daemon=True).start()
            fixed = ray_compat.driver_on(self.addresses.own)
            ray_compat.skip_teardown_at_exit()
        ray.init = ray_driver.init_for(self.addresses.cluster, fixed)
        if plan.starts_ray_itself:
            ray_driver.connect_on_first_use()
        else:
            ray.init()


def start(plan: LaunchPlan) -> None:
    """Start this node's Ray processes for a job that has taken no spare cluster."""
    node = RayNode(plan.ray_shape, plan.port, plan.scratch)
    node.set_variables()
    if problem := ray_compat.warm_start_problem():
        log.info("Job %s starts through `ray start`: %s", plan.job, problem)
        # Ray joins only nodes of one version, so the first speaks for all.
        if plan.node_rank == 0:
            plan.remark(f"{problem}, so the job starts through `ray start` in a new interpreter, which is slower.")
        ray_start.start_node(plan, node.settings, node.addresses)
    else:
        node.start()
    node.begin_job(plan)


def _object_store_bytes(shape: RayShape, own: str) -> int | None:
    """The size of this node's object store. None is Ray's default: 30% of the memory, as shared memory allows."""
    if hardware.is_loopback(own) and len(shape.hosts) > 1:
        return LOOPBACK_STORE  # these nodes are one machine
    if shape.fraction == 1 or sys.platform != "linux":
        return None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    default = min(memory * 0.3, shutil.disk_usage("/dev/shm").free * 0.9)
    return max(int(default * shape.fraction), SMALLEST_STORE)


def _serve_state_on_demand(start_api_server: Callable[[], None]) -> None:
    """Start the API server once the job has imported a client of it. Ray's clients wait for the server."""
    while "ray.util.state" not in sys.modules:
        time.sleep(0.1)
    start_api_server()
