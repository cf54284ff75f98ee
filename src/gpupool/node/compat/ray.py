"""The private parts of Ray that we use. `warm_start_problem` says whether they are there."""

from __future__ import annotations

import atexit
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields

from gpupool.node.compat.probing import ExpectedPart, first_problem

log = logging.getLogger(__name__)

KNOWN_MAJOR = 2
WORKER_PROGRAM = "default_worker.py"
"""What the command line of every Python worker names, and of no other process."""
NO_WORKERS_BEFORE_A_DRIVER = {"RAY_enable_worker_prestart": "0"}
LAST_LOGS_SECONDS = 0.5
"""How long Ray's own exit handler waits for what the workers have printed."""


@dataclass(frozen=True)
class RayNodeSettings:
    """What one Ray node is started with, under the names that Ray has for it."""

    node_ip_address: str
    num_gpus: int
    num_cpus: int
    temp_dir: str
    object_store_memory: int | None
    dashboard_host: str
    # A port of 0 is any free one, so that several clusters can share a machine.
    dashboard_agent_listen_port: int = 0
    min_worker_port: int = 0
    max_worker_port: int = 0


_SETTINGS = (
    *(field.name for field in fields(RayNodeSettings)),
    *("include_dashboard", "gcs_server_port", "gcs_address", "no_monitor"),
)
_WARM_START_NEEDS = (
    ExpectedPart("ray._private.parameter:RayParams", _SETTINGS),
    ExpectedPart("ray._private.node:Node", ("ray_params", "head", "shutdown_at_exit", "spawn_reaper")),
    ExpectedPart("ray._private.node:Node.__init__", mentions=(WORKER_PROGRAM,)),
    ExpectedPart("ray.core.generated.gcs_pb2:GcsNodeInfo.ALIVE"),
    ExpectedPart("ray._private.node:Node.start_api_server", ("self", "include_dashboard", "raise_on_failure")),
    # GcsClient hands its calls on to the inner one.
    ExpectedPart("ray._raylet:GcsClient"),
    ExpectedPart("ray._raylet:InnerGcsClient.get_all_node_info"),
    ExpectedPart("ray._raylet:CoreWorker.get_all_reference_counts"),
    ExpectedPart("ray._private.worker:global_worker"),
    ExpectedPart("ray._private.worker:disconnect", ("exiting_interpreter",)),
    ExpectedPart("ray:init", mentions=("_node_ip_address",)),
)

# A node's object owns its processes' files and sockets, so it lives as long as this process does.
_nodes: list[object] = []


@functools.cache
def warm_start_problem() -> str | None:
    """Why this Ray's nodes cannot be started from inside a forked process. None if they can."""
    import ray

    return first_problem("Ray", ray.__version__, KNOWN_MAJOR, _WARM_START_NEEDS)


def start_head(settings: RayNodeSettings, port: int) -> Callable[[], None]:
    """Start a cluster's first node, and return the function that starts its API server.

    `ray start` would start that server first. It is slow, and every other process would wait for it.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutServer(Node):
        """A node that leaves its API server for later."""

        def start_api_server(self, *_: object, **__: object) -> None:
            """Do nothing yet."""

    parameters = RayParams(**asdict(settings), include_dashboard=False, gcs_server_port=port, no_monitor=True)
    node = NodeWithoutServer(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False)
    _nodes.append(node)
    return functools.partial(Node.start_api_server, node, include_dashboard=None, raise_on_failure=False)


def start_worker(settings: RayNodeSettings, cluster: str) -> None:
    """Start a node that joins the cluster at this address, with no new interpreter as for `ray start`."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    parameters = RayParams(**asdict(settings), include_dashboard=False, gcs_address=cluster)
    _nodes.append(Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False))


def node_counter(cluster: str) -> Callable[[], int]:
    """A function that counts the cluster's live nodes. `ray.nodes()` would need a driver."""
    from ray._raylet import GcsClient

    client = GcsClient(cluster)
    return lambda: sum(node.state == node.ALIVE for node in client.get_all_node_info().values())


def driver_on(node_address: str) -> dict[str, object]:
    """The arguments that tell `ray.init` its node, which it would else search this machine's processes for."""
    return {"_node_ip_address": node_address}


def skip_teardown_at_exit() -> None:
    """Have the driver wait for its workers' last output at its exit, as Ray does, but not take itself apart.

    That waits a quarter of a second for threads, in a cluster that is killed next.
    """
    import ray
    from ray._private.worker import disconnect

    def print_last_logs() -> None:
        if ray.is_initialized():
            time.sleep(LAST_LOGS_SECONDS)
            disconnect(exiting_interpreter=True)

    atexit.unregister(ray.shutdown)
    atexit.register(print_last_logs)


def driver_may_hold_references() -> bool:
    """Whether the driver has an object or an actor, which connecting again would lose. True if Ray does not say."""
    import ray

    try:
        return bool(ray._private.worker.global_worker.core_worker.get_all_reference_counts())
    except AttributeError as error:
        log.debug("This Ray does not count the driver's references: %s", error)
        return True
