"""Ray Train on two nodes, with its storage in the working folder. Each worker adds a file to the checkpoint."""

import os
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch


def work():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"shard-{ray.train.get_context().get_world_rank()}").write_text(os.environ["GPUPOOL_NODE"])
        ray.train.report({}, checkpoint=ray.train.Checkpoint.from_directory(folder))


ray.train.torch.TorchTrainer(
    work,
    scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
    run_config=ray.train.RunConfig(name="run", storage_path=os.path.abspath("results")),
).fit()
