"""This process's rank and its job's size. Outside a job it is rank 0 of 1."""

from __future__ import annotations

import os


def get_global_rank() -> int:
    """Return this process's index among all the job's ranks."""
    return int(os.environ.get("RANK", 0))


def get_local_rank() -> int:
    """Return this process's index among the ranks on its node, which is also the index of its GPU."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_node_rank() -> int:
    """Return the index of this process's node among the job's nodes."""
    return int(os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK", 0)))


def get_world_size() -> int:
    """Return the number of ranks in the job."""
    return int(os.environ.get("WORLD_SIZE", 1))


def get_local_world_size() -> int:
    """Return the number of the job's ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def in_job() -> bool:
    """Return whether this process is part of a job, under gpupool or under torchrun."""
    return "GPUPOOL_JOB_ID" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
