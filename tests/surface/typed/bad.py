"""Mistakes that mypy must find. An ignore that it does not need is an error, so each marks one that it found."""

import gpupool as gp


@gp.distributed(gpus=2)
def train(rate: float) -> str:
    return "loss"


print(gp.Stak)  # type: ignore[attr-defined]
gp.distributed(gpu=2)  # type: ignore[call-overload]
gp.distributed(gpus="2")  # type: ignore[call-overload]
gp.function(secret="HF_TOKEN")  # type: ignore[call-overload]
gp.ray_launch(timeout=["10m"])  # type: ignore[call-overload]
gp.launch(retry=1)  # type: ignore[call-arg]
train.options(node=2)  # type: ignore[call-arg]
train.distributed("fast")  # type: ignore[arg-type]
train.submit(lr=0.1)  # type: ignore[call-arg]
gp.PoolSpec(clod="aws")  # type: ignore[call-arg]
gp.PoolSpec(nodes=[2])  # type: ignore[arg-type]
gp.ClusterSpec(pools={}, tll="6h")  # type: ignore[call-arg]
gp.ClusterSpec(pools=[gp.PoolSpec()])  # type: ignore[arg-type]
gp.ImageSpec(python=3.10)  # type: ignore[arg-type]
gp.create_software_environment("mine", pipp=["numpy"])  # type: ignore[call-arg]
gp.Cluster(workers=2)  # type: ignore[call-arg]
