"""Three jobs that pass data on: one fills a volume, one trains on it and resumes, and one reads what that wrote."""

import json
import os
from pathlib import Path

import gpupool as gp


@gp.function(data={"corpus": "volume:corpus"})
def prepare():
    for part in range(2):
        Path(f"corpus/part-{part}.json").write_text(json.dumps(list(range(10 * part, 10 * part + 10))))


@gp.distributed(gpus=2, nodes=2, data={"corpus": "volume:corpus:ro"}, retries=1, retry_on_error=True)
def train():
    rank = gp.runtime.get_global_rank()
    numbers = json.loads(Path(f"corpus/part-{rank}.json").read_text())
    shard = Path(f"out/shard-{rank}.json")
    shard.parent.mkdir(exist_ok=True)
    state = json.loads(shard.read_text()) if shard.exists() else {"epoch": 0, "total": 0}
    print("starting after epoch", state["epoch"])
    while state["epoch"] < 3:
        state = {"epoch": state["epoch"] + 1, "total": state["total"] + sum(numbers)}
        shard.write_text(json.dumps(state))
        gp.runtime.commit()
        if state["epoch"] == 2 and os.environ["GPUPOOL_ATTEMPT"] == "1":
            raise RuntimeError("An accident, to show the retry.")


@gp.function
def evaluate():
    return sum(json.loads(path.read_text())["total"] for path in Path("trained/out").iterdir())


pool = gp.PoolSpec(cloud="local", nodes=2, gpus_per_node=1)
with gp.Stack("data-example", gp.ClusterSpec(pools={"main": pool}, volumes={"corpus": "auto"})):
    prepare()
    trained = train.submit()
    print("Total:", evaluate.options(data={"trained": trained})())
    print(trained.logs())
