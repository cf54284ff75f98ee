"""Chooses how a node's ranks start: forked where torch or Ray allows it, and else through their public launchers.

These functions run in children of the supervisor, which never imports torch or Ray itself.
"""

from __future__ import annotations

import logging
import os
import socket
import sys

from gpupool.node.compat import ray as ray_compat
from gpupool.node.compat import torch as torch_compat
from gpupool.node.job import processes, rank, torchrun
from gpupool.node.job.plan import LaunchPlan
from gpupool.protocol.job_folder import STDERR
from gpupool.protocol.request import Launcher

log = logging.getLogger(__name__)


def run_elastic_agent(plan: LaunchPlan, listener: socket.socket | None) -> None:
    """Become the elastic agent that starts all of this node's ranks. `listener` is for the first node's store."""
    # Not into start.log, where any text counts as a failure to start: torch warns of harmless things.
    with open(plan.elastic_log, "ab") as file:
        os.dup2(file.fileno(), STDERR)
    if problem := torch_compat.warm_start_problem():
        log.info("Job %s starts through torchrun: %s", plan.job, problem)
        torchrun.become(plan, listener, problem)
    from gpupool.node.job import elastic

    elastic.run(plan, listener)


def run_rank(plan: LaunchPlan, local: int) -> None:
    """Become one rank of a job that has no elastic agent."""
    unfit_ray_is_loaded = plan.launcher is Launcher.RAY and "ray" in sys.modules and ray_compat.warm_start_problem()
    # macOS's own libraries, Metal among them, do not work after a fork with no exec.
    if unfit_ray_is_loaded or not processes.LINUX:
        rank.run_in_new_interpreter(plan, local)
    rank.main(plan, local)
