"""The warm process: imports what is slow to import, then forks a supervisor for each job.

It only imports. A tensor operation here would hang its children, and CUDA does not survive a fork.
"""

from __future__ import annotations

import functools
import gc
import importlib
import os
import select
import signal
import socket
import sys

from gpupool.node.compat import cpython
from gpupool.node.compat import ray as ray_compat
from gpupool.node.compat import torch as torch_compat
from gpupool.node.job import huge_pages, processes, supervisor_loop
from gpupool.node.job.plan import LaunchPlan
from gpupool.protocol import codec, parts
from gpupool.util.log import ignoring, log_only_to_stream
from gpupool.util.plugins import integration_modules

MODULES = {
    "torch": ["torch", *torch_compat.SLOW_IMPORTS, "numpy.random", "gpupool.node.job.elastic"],
    "ray": ["ray", "gpupool.node.job.ray_standby"],
}
PROBES = {"torch": torch_compat.warm_start_problem, "ray": ray_compat.warm_start_problem}
# Without it, asking whether CUDA is there would initialize it.
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def _preload(libraries: list[str]) -> None:
    was_set = NVML_CHECK in os.environ
    os.environ[NVML_CHECK] = "1"
    importlib.import_module("gpupool.node.job.logging_setup")
    integration_modules("rank")
    codec.prepare(LaunchPlan, parts.Go, parts.Stop, parts.RanksGone, parts.RankStarted, *parts.SUPERVISOR_REPORTS)
    # The job does each of these again, and so meets any error itself.
    for library in libraries:
        for module in MODULES[library]:
            with ignoring(f"preloading {module}", Exception):
                importlib.import_module(module)
        # The answer is cached, so that no job pays for it.
        with ignoring(f"probing {library}", Exception):
            PROBES[library]()
    if not was_set:
        del os.environ[NVML_CHECK]
    cpython.skip_finalizers_at_exit(torch_compat.NEEDLESS_FINALIZERS)
    gc.freeze()


def main() -> None:
    """Preload the libraries that the arguments name, and fork a supervisor for each link that arrives on stdin."""
    # Standard error is the agent's log here, and a job's own in the processes that are forked.
    log_only_to_stream(open(os.dup(2), "w", encoding="utf-8", errors="backslashreplace"))  # noqa: SIM115
    _preload(sys.argv[2:])
    processes.adopt_orphans()
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    wake = processes.wake_on_child()
    watched = [wake[0], control.fileno()]
    supervisors: set[int] = set()
    small_pages = list(huge_pages.heap_pages())

    def supervise(link: int, log: int) -> None:
        os.dup2(log, 2)
        for descriptor in (*wake, log, control.detach()):
            os.close(descriptor)
        os.set_inheritable(link, False)
        supervisor_loop.run(socket.socket(fileno=link))

    while control.fileno() in watched or supervisors:
        # A page at a time and only between jobs: it delays none, and copies no page that one shares.
        has_time = bool(small_pages) and not supervisors
        readable = select.select(watched, [], [], 0 if has_time else None)[0]
        if not readable:
            huge_pages.collapse_next(small_pages)
        if wake[0] in readable:
            os.read(wake[0], 4096)
            ended = processes.reap()
            supervisors -= ended.keys()
            if any(ended.values()):
                # What a killed supervisor leaves behind has come to us.
                processes.send_signal(processes.descendants(spare=supervisors), signal.SIGKILL)
        if control.fileno() in readable:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if descriptors:
                supervisors.add(processes.fork(functools.partial(supervise, *descriptors)))
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                watched.remove(control.fileno())
    os._exit(0)
