"""Uses of the public API that work, and that mypy must accept. `test_typing.py` checks this file, and runs it."""

from datetime import timedelta
from pathlib import Path

from typing_extensions import assert_type

import gpupool as gp
from gpupool.launcher import distributed
from gpupool.ray import ray_launch
from gpupool.spec import CondaSpec, CudaSpec

Path("requirements.txt").write_text("numpy\n")
packages = {"pip": ["numpy"], "python": "3.11"}
cloud: str = "AWS"

gp.ImageSpec(pip="requirements.txt", apt="git", env={"THREADS": 4}, command="bash")
gp.ImageSpec(pip=Path("requirements.txt"), ubuntu="22.04", driver=580)
gp.ImageSpec(pip=("numpy", Path("requirements.txt")), cuda={"version": "12.8", "libraries": "cublas"})
gp.ImageSpec(conda=["numpy", {"pip": ["rich"]}], cuda=CudaSpec(version=12.8, build="nvcc"))
gp.ImageSpec(conda={"channels": "conda-forge", "dependencies": ["numpy"]})
gp.ImageSpec(conda=CondaSpec(dependencies=["numpy"]), gpu_enabled=None)
saved = gp.create_software_environment("mine", pip=["numpy"], apt=["git"], gpu_enabled=True)

pool = gp.PoolSpec(cloud="aws", gpu="h100:8", regions="iad", disk="200GB", capacity="spot", image=saved)
gp.PoolSpec(cloud=cloud, gpu=gp.GPUType.L4, regions=("iad", "ams"), memory=48, capacity=["spot", "on-demand"])
gp.PoolSpec(cloud="gcp", reservation="create", reserve_for=timedelta(hours=2), tags={"team": 7}, image="mine")
gp.PoolSpec(cloud="ssh", hosts="me@gpu1", devices=[0, 1], image=packages)
gp.PoolSpec(devices="0,1", image=Path("requirements.txt"))
gp.PoolSpec(devices=0, gpu=None)
assert_type(pool.disk, float)
assert_type(pool.regions, list[str])

spec = gp.ClusterSpec(pools={"a": pool}, ttl="6h", idle_timeout=timedelta(minutes=5), budget="$300")
gp.ClusterSpec(pools={"a": {"cloud": "aws", "nodes": 2}, "b": gp.Compute(cloud="local"), "c": None}, ttl=3600)
gp.ClusterSpec(**spec.to_data())
stack = gp.Stack("lab", spec)


@gp.distributed
def bare(rate: float) -> int:
    return gp.runtime.get_global_rank()


@distributed(2, gpu_type=gp.GPUType.H100, secrets="HF_TOKEN", timeout="10m", image={"pip": ["numpy"]})
def train(rate: float) -> str:
    return "loss"


@ray_launch(gpus=2, timeout=timedelta(minutes=10), env={"SEED": 1}, include=[Path("data"), "*.csv"], stack=stack)
def tune() -> str:
    return "best"


@gp.function(vm_type="g4dn.xlarge", keepalive=60, software=saved, secrets=["A", "B"], include="data", stack="lab")
def embed(text: str) -> bytes:
    return text.encode()


shared: gp.JobOptions = {"retries": 3, "retry_on_error": True, "image": packages, "stack": Path("lab.yaml")}
retried = train.options(**shared)
assert_type(bare(0.1), int)
assert_type(embed.local("text"), bytes)


def needs_a_pool() -> None:
    assert_type(retried.distributed(0.1), list[str])
    assert_type(retried.submit(rate=0.1).result(), list[str])
    assert_type(tune.distributed(), str)
    assert_type(embed.map(["text"]), list[bytes])
    gp.launch(2, retries=1)
    gp.launch(gpus=2, stack=gp.attach("lab"))
    gp.Cluster(2, worker_vm_types="g4dn.xlarge", software=packages, idle_timeout=timedelta(hours=1))
    gp.pytorch.seed_everything(0)
