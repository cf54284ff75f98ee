"""Two trials of Ray Tune at once, a GPU each, which checkpoint to gpupool's storage path."""

import os
import tempfile
import time
from pathlib import Path

from ray import tune

import gpupool as gp


def trial(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "shard").write_text(os.environ["GPUPOOL_NODE"])
        tune.report({}, checkpoint=tune.Checkpoint.from_directory(folder))
    # A trial that ended early would leave its node to the other.
    while len(list(Path(gp.runtime.storage_path()).rglob("shard"))) < 2:
        time.sleep(0.05)


tune.Tuner(
    tune.with_resources(trial, {"gpu": 1}),
    tune_config=tune.TuneConfig(num_samples=2),
    run_config=tune.RunConfig(name="run", storage_path=gp.runtime.storage_path(), verbose=0),
).fit()
