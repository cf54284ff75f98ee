"""The process that starts a node of a spare Ray cluster, waits for a job, and becomes that job's rank."""

from __future__ import annotations

import logging
import marshal
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from gpupool.node.compat import ray as ray_compat
from gpupool.node.job import interpreter, processes, rank, ray_cluster, ray_handover
from gpupool.node.job.plan import PROGRAM, STARTUP, LaunchPlan, SparePlan
from gpupool.node.job.ray_network import JOIN_SECONDS, RayAddresses
from gpupool.protocol.wire import Empty, Link
from gpupool.util.log import ignoring
from gpupool.util.polling import holds_within

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
# The head listens well before this. A node waits no longer, since a job may be waiting for the node.
HEAD_SECONDS = 8
HANDOVER_SECONDS = 10


class Handover:
    """The rank's side of `ray_handover`. Ray's processes that start after it is made will follow the job."""

    def __init__(self, folder: str, changes_path: str) -> None:
        self._changes_path = changes_path
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{folder}/handover")
        self._listener.listen()
        self._listener.setblocking(False)
        self._followers: list[socket.socket] = []
        own = {
            ray_handover.VARIABLE: "\n".join([f"{folder}/handover", changes_path, ray_compat.WORKER_PROGRAM]),
            "PYTHONPATH": os.pathsep.join(filter(None, [PROGRAM, STARTUP, os.environ.get("PYTHONPATH")])),
            **ray_compat.NO_WORKERS_BEFORE_A_DRIVER,
        }
        self._replaced = {name: os.environ.get(name) for name in own}
        os.environ.update(own)
        self._variables_of_node = dict(os.environ)

    def has_followers(self) -> bool:
        """Whether any of Ray's processes has connected, which shows that its workers will follow too."""
        while select.select([self._listener], [], [], 0)[0]:
            self._followers.append(self._listener.accept()[0])
        return bool(self._followers)

    def restore_variables(self) -> None:
        """Leave this process with none of the variables that only the spare node needed."""
        for name, value in self._replaced.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

    def complete(self) -> None:
        """Give Ray's processes this one's variables and folder, and return when they have them."""
        before, now = self._variables_of_node, dict(os.environ)
        changed = {name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)}
        changes: ray_handover.Changes = os.getcwd(), changed
        with open(self._changes_path, "wb") as file:
            marshal.dump(changes, file)
        self.has_followers()
        self._listener.close()
        for follower in self._followers:
            with follower, ignoring("waiting for a process of Ray's to take the job's variables", OSError):
                follower.settimeout(HANDOVER_SECONDS)
                follower.shutdown(socket.SHUT_WR)
                follower.recv(1)


def run(spare: SparePlan, supervisor: Link, changes_path: str) -> NoReturn:
    """Start the node, and run the job that comes. If none can, exit: the supervisor then ends Ray's processes."""
    if problem := ray_compat.warm_start_problem():
        _leave(problem)
    # As in a rank, since Ray's processes inherit both.
    os.setpgid(0, 0)
    interpreter.reset_signals()
    os.chdir(spare.folder)
    os.environ.update(spare.shape.variables, RAY_AUTH_TOKEN=spare.token)
    node = ray_cluster.RayNode(spare.shape, spare.port, spare.folder)
    node.set_variables()
    handover = Handover(spare.folder, changes_path)
    is_taken = threading.Event()
    watch = threading.Thread(target=_watch, args=[node.addresses, is_taken], daemon=True)
    watch.start()
    node.start()
    # An older Ray does not wait for its services to start.
    if not holds_within(HANDOVER_SECONDS, handover.has_followers, pause=0.02):
        _leave("Ray's processes would not get the job's variables")
    plan = _wait_for_job(supervisor, node)
    is_taken.set()
    watch.join()
    supervisor.close()

    def take_node(plan: LaunchPlan) -> None:
        # Ray's warnings, as of too little shared memory, belong in the job's log.
        sys.stderr.write(spare.log.read_text(errors="replace"))
        node.set_variables()
        handover.complete()
        node.begin_job(plan)

    handover.restore_variables()
    plan.enter()
    rank.main(plan, 0, start_ray=take_node)


def _leave(why: str) -> NoReturn:
    log.info("There is no spare Ray node: %s", why)
    os._exit(0)


def _watch(addresses: RayAddresses, is_taken: threading.Event) -> None:
    """Exit if one of Ray's processes ends, or the head does not come, or goes. Ray's own calls would wait for long."""
    due = time.monotonic() + HEAD_SECONDS
    ended_before = None
    while not is_taken.wait(LOOK_SECONDS):
        # Ray also runs short commands as it starts, but collects those at once.
        ended = processes.uncollected_child()
        if ended and ended == ended_before:
            _leave("one of Ray's processes has ended")
        ended_before = ended
        if addresses.head_is_listening():
            due = 0
        elif time.monotonic() > due:
            _leave("its head does not listen")


def _wait_for_job(supervisor: Link, node: ray_cluster.RayNode) -> LaunchPlan:
    """Answer the supervisor for as long as the cluster is well, until it sends a job."""
    check = _check_of(node)
    while True:
        if not select.select([supervisor.stream], [], [], LOOK_SECONDS)[0]:
            check()
        elif isinstance(message := supervisor.receive(LaunchPlan, Empty), LaunchPlan):
            return message
        else:
            check()
            supervisor.send(Empty())


def _check_of(node: ray_cluster.RayNode) -> Callable[[], None]:
    """A function that exits unless this node's processes all run, and the other nodes are there or may yet come."""
    count_nodes = ray_compat.node_counter(node.addresses.cluster)
    due = time.monotonic() + JOIN_SECONDS

    def check() -> None:
        nonlocal due
        if processes.uncollected_child():
            _leave("one of Ray's processes has ended")
        if count_nodes() >= len(node.shape.hosts):
            due = 0
        elif time.monotonic() > due:
            _leave("its cluster lacks a node")

    return check
