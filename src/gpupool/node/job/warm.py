"""Imports what is slow to import, then forks a supervisor for each job.

It only imports. A tensor operation here would hang its children, and CUDA does not survive a fork.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys

from gpupool.node.job import processes, supervisor

MODULES = {
    "torch": ["torch", "torch._dynamo", "numpy.random", "gpupool.node.job.elastic"],
    "ray": ["ray", "gpupool.node.job.ray_cluster"],
}


def _preload(names: list[str]) -> None:
    before = dict(os.environ)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for module in [
        "cloudpickle",
        "gpupool.node.logging_setup",
        *(module for name in names for module in MODULES[name]),
    ]:
        # The job imports it again, and so meets the error itself.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    if "PYTORCH_NVML_BASED_CUDA_CHECK" not in before:
        del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.freeze()


def main() -> None:
    _preload(sys.argv[2:])
    processes.adopt_orphans()
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    wake = processes.wake_on_child()
    watched = [wake[0], control.fileno()]
    supervisors: set[int] = set()

    def supervise(link: int, log: int) -> None:
        os.dup2(log, 2)
        for descriptor in (*wake, log, control.detach()):
            os.close(descriptor)
        os.set_inheritable(link, False)
        supervisor.run(socket.socket(fileno=link))

    while len(watched) > 1 or supervisors:
        readable = select.select(watched, [], [])[0]
        if wake[0] in readable:
            os.read(wake[0], 4096)
            ended = processes.reap()
            supervisors -= ended.keys()
            if any(ended.values()):
                # What a killed supervisor leaves behind has come to us.
                processes.send(processes.descendants(spare=supervisors), signal.SIGKILL)
        if control.fileno() in readable:
            if descriptors := socket.recv_fds(control, 1, 2)[1]:
                supervisors.add(processes.fork(lambda: supervise(*descriptors)))
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                watched.pop()
    os._exit(0)
