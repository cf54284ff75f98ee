"""Starts a node's ranks through `torch.distributed.run`, for a torch whose elastic agent we cannot fork.

It uses only torch's public interface. The processes, each the parent of the next, are:

    supervisor -> torchrun (`main`) -> a monitor for each rank (`monitor_rank`) -> the rank
"""

from __future__ import annotations

import os
import runpy
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from gpupool.node.job import processes, rank, torch_store
from gpupool.node.job.plan import LaunchPlan, python_command
from gpupool.util import hardware


def become(plan: LaunchPlan, listener: socket.socket | None, problem: str) -> NoReturn:
    """Replace this process with a new interpreter that runs torchrun. `problem` is why the job does not start warm."""
    # In a file, because torchrun rewrites a `$` in its program's arguments.
    plan_file = Path(plan.scratch, "plan.json")
    plan_file.write_text(plan.encode())
    descriptor = ""
    if listener:
        listener.set_inheritable(True)
        descriptor = str(listener.fileno())
    os.execv(sys.executable, python_command(sys.executable, "torchrun", str(plan_file), descriptor, problem))


def main() -> None:
    """Do what `python -m torch.distributed.run` does, in a process that serves the job's store already.

    Left to itself, torchrun would open a store to anyone on every address. It shares this one, which is behind the
    supervisor's proxy. If it ever did not, it would fail to start, since the proxy has the port.
    """
    plan_file, descriptor, problem = sys.argv[2:]
    plan = LaunchPlan.decode(Path(plan_file).read_text())
    if descriptor:
        store = torch_store.serve(plan, socket.socket(fileno=int(descriptor)), wait_for_nodes=False)
    else:
        store = torch_store.connect(plan)
    # Nodes may differ in their torch, so the first that has this problem speaks for those that share it.
    if store.add(f"gpupool/told/{problem}", 1) == 1:
        plan.remark(f"{problem}, so the job starts through torchrun in a new interpreter, which is slower.")
    sys.argv[1:] = _arguments(plan, plan_file)
    runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)


def _arguments(plan: LaunchPlan, plan_file: str) -> list[str]:
    first_host = plan.hosts[0]
    if hardware.family_of(first_host) == socket.AF_INET6:
        first_host = f"[{first_host}]"
    return [
        f"--nnodes={len(plan.ranks)}",
        f"--node-rank={plan.node_rank}",
        f"--nproc-per-node={plan.local_ranks}",
        "--rdzv-backend=static",
        f"--rdzv-endpoint={first_host}:{plan.port}",
        f"--rdzv-id={plan.job}",
        f"--rdzv-conf=timeout={torch_store.RENDEZVOUS_SECONDS}",
        "--max-restarts=0",
        "--monitor-interval=1",
        f"--log-dir={plan.scratch}/elastic",
        "--no-python",
        *python_command(sys.executable, "torchrun", plan_file, function="monitor_rank"),
    ]


def monitor_rank() -> None:
    """Run one rank as a child, and report its end to the supervisor.

    torchrun would tell only after it has waited for the other ranks, which can take 30 s.
    """
    plan = LaunchPlan.decode(Path(sys.argv[2]).read_text())
    processes.die_with_parent()
    # SIGTERM is meant for the rank, which needs its parent while it writes a last checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: None)
    pid = processes.fork(lambda: rank.run_in_new_interpreter(plan, None))
    _, status = os.waitpid(pid, 0)
    plan.report(int(os.environ["LOCAL_RANK"]), rank.death_report(plan, os.waitstatus_to_exitcode(status)))
    # torchrun would end with its children, and other nodes may still need its store. The supervisor ends us all.
    while True:
        signal.pause()
