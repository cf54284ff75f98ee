"""What srun starts on each node of an allocation: the node's agent."""

from __future__ import annotations

import os
import socket
from dataclasses import replace
from pathlib import Path

from gpupool.node import launched
from gpupool.util import hardware

SLURM_NAME = "slurm_name"
"""The file in a node's folder that holds what Slurm calls its machine, which need not be the host's name."""
# Slurm's own values describe the agents, one for each node. Lightning and many scripts would take them for the ranks.
RANK_VARIABLES = {
    "SLURM_PROCID": "{RANK}",
    "SLURM_LOCALID": "{LOCAL_RANK}",
    "SLURM_NODEID": "{GROUP_RANK}",
    **dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"], "{WORLD_SIZE}"),
    **dict.fromkeys(["SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"], "{LOCAL_WORLD_SIZE}"),
    **dict.fromkeys(["SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"], "{GROUP_WORLD_SIZE}"),
    **dict.fromkeys(["SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"], "{HOSTS}"),
}
# The job's own GPUs and CPUs may be fewer than these say.
_OF_THE_AGENT = (
    *("SLURM_GTIDS", "SLURM_TASK_PID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_CPUS_PER_TASK"),
    *("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"),
)


def main(*folders: str) -> None:
    """Be the agent of this task's folder, on the CPUs and GPUs that Slurm has given it."""
    root = Path(folders[int(os.environ["SLURM_NODEID"])])
    # A cluster that binds no task to its CPUs leaves it to the task to use no more.
    cpus = min(int(os.environ.get("SLURM_CPUS_ON_NODE") or hardware.cpu_count()), hardware.cpu_count())
    for name in (*RANK_VARIABLES, *_OF_THE_AGENT):
        os.environ.pop(name, None)
    settings = launched.settings_of(root)
    (root / SLURM_NAME).write_text(os.environ["SLURMD_NODENAME"])
    launched.run(root, replace(settings, host=socket.gethostname(), cpus=cpus, rank_variables=RANK_VARIABLES))
