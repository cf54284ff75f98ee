"""A job on two nodes that is cut off in the middle of a sharded checkpoint."""

import os
import time
from pathlib import Path

import gpupool as gp
from tests.support.processes import wait_for


def kill_in_second_checkpoint(runner, kill, **options):
    """Start it, and call `kill` when rank 0 has written its second shard over its first, and rank 1 half of its own.

    Rank 0's is in the store by then. The retry returns the shards that each of its ranks finds.
    """

    @gp.distributed(gpus=2, nodes=2, torch=False, retries=1, **options)
    def train():
        out = Path("out")
        if os.environ["GPUPOOL_ATTEMPT"] != "1":
            return {path.name: path.read_text() for path in out.glob("shard-?")}
        out.mkdir(exist_ok=True)
        shard = out / f"shard-{os.environ['RANK']}"
        shard.write_text("step 1")
        gp.runtime.commit()
        if os.environ["RANK"] == "0":
            shard.write_text("step 2")
            time.sleep(600)
        with shard.open("w") as file:
            print("st", file=file, end="", flush=True)
            print("stalled", flush=True)
            time.sleep(600)

    def is_saved():
        shard = job.fetch("while-running") / "out/shard-0"
        time.sleep(0.5)
        return shard.exists() and shard.read_text() == "step 2"

    job = train.options(stack=runner).submit()
    wait_for(lambda: "stalled" in job.logs())
    wait_for(is_saved)
    kill()
    return job
