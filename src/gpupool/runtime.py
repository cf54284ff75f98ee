"""What a job's own code can ask of gpupool: its rank, and where and when it saves. Outside a job it is rank 0 of 1."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gpupool.errors import GpuPoolError

# The names by which a rank and its node's agent speak, in the folder GPUPOOL_CONTROL_DIR.
COMMIT_FOLDER = "commit"
CALL, ANSWER = ".call", ".answer"
STORAGE_USED = "storage-used"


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


def storage_path() -> str:
    """Return a place that all the job's nodes can write, in the form that Ray Train and Tune take as `storage_path`.

    It is a bucket's URI on a cloud, and a shared folder elsewhere. What is written there comes home as `storage/` in
    the job's output. Outside a job it is `gpupool_runs/storage`.
    """
    if "GPUPOOL_CONTROL_DIR" not in os.environ:
        return os.path.abspath("gpupool_runs/storage")
    if not (path := os.environ.get("GPUPOOL_STORAGE_PATH")):
        raise GpuPoolError("This job's nodes share no folder and have no bucket. Submit it with shared=True.")
    if "://" not in path:
        os.makedirs(path, exist_ok=True)
    # A Ray worker has its own node's variables, unless the driver has passed on its own in a `runtime_env`.
    if os.path.isdir(control := os.environ["GPUPOOL_CONTROL_DIR"]):
        Path(control, STORAGE_USED).touch()
    return path


def commit() -> None:
    """Save the job's files as they are now, as the state that a retry starts from. Call it on every rank.

    Call it once a checkpoint's files are closed. It returns when all nodes' files are in the store, and the job's
    volumes have their changes. In a Ray job, one call is enough. Outside a job it does nothing.
    """
    if "GPUPOOL_CONTROL_DIR" not in os.environ:
        return
    folder = Path(os.environ["GPUPOOL_CONTROL_DIR"], COMMIT_FOLDER)
    folder.mkdir(exist_ok=True)
    name = os.urandom(8).hex()
    (folder / (name + CALL)).touch()
    answer = folder / (name + ANSWER)
    while not answer.exists():
        time.sleep(0.02)
    problem = answer.read_text("utf-8", "replace")
    answer.unlink()
    if problem:
        raise GpuPoolError(f"The job's files could not be committed: {problem}.")
