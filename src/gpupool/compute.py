"""Machines in the words of other tools, `Compute` and `GPUType`, and the choice of cloud for a call."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpupool.catalog.kinds import CLOUDS, LOCAL, cloud_selling
from gpupool.errors import SpecError

if TYPE_CHECKING:
    from gpupool.spec import PoolSpec
    from gpupool.spec.arguments import PoolArguments


class GPUType(str, enum.Enum):
    """The common GPU types, for code that prefers a constant. Wherever one is taken, its name as text works too.

    `A100` stands for both of that card's sizes, and `A10` for the A10G.
    """

    T4 = "t4"
    V100 = "v100"
    A10 = "a10g"
    A10G = "a10g"
    L4 = "l4"
    L40S = "l40s"
    A100 = "a100"
    A100_40GB = "a100-40gb"
    A100_80GB = "a100-80gb"
    H100 = "h100"
    H200 = "h200"
    B200 = "b200"
    B300 = "b300"


def rehearsing() -> bool:
    """Whether `GPUPOOL_CLOUD` sends every stack to this machine."""
    return os.environ.get("GPUPOOL_CLOUD", "").lower() == LOCAL


def choose_cloud(cloud: str | None, machine_type: str | None = None) -> str:
    """The cloud named, else the one that the machine type tells, else `GPUPOOL_CLOUD`."""
    if not cloud and machine_type:
        seller = cloud_selling(machine_type)
        cloud = seller.name if seller else None
    cloud = cloud or os.environ.get("GPUPOOL_CLOUD")
    if not cloud:
        raise SpecError(
            f"No cloud is named. Pass cloud={' or '.join(map(repr, CLOUDS))}, "
            f"or set GPUPOOL_CLOUD to {', '.join(CLOUDS)} or {LOCAL}."
        )
    return cloud.lower()


@dataclass(frozen=True)
class Compute:
    """A pool whose replicas are spread over regions. Give it as a job's `compute`, or as a pool of a `ClusterSpec`.

    Args:
        gpu_kind: The GPU type, such as `"l40s"`.
        gpus: The GPUs on each replica. Default: one with a `gpu_kind`, else none.
        memory_mb: The least RAM on each replica, in MB.
        num_replicas: How many nodes there are.
        regions: Regions or city codes. The replicas are dealt out over them in turn.
        cpus: The fewest vCPUs on each replica.
        cloud: Where it runs. Default: `GPUPOOL_CLOUD`.
    """

    gpu_kind: str | None = None
    gpus: int | None = None
    memory_mb: int | None = None
    num_replicas: int = 1
    regions: list[str] = field(default_factory=list)
    cpus: int | None = None
    cloud: str | None = None

    def to_pool(self) -> PoolSpec:
        """The same pool in gpupool's own words."""
        from gpupool.spec import PoolSpec

        cloud = choose_cloud(self.cloud)
        shape: PoolArguments = {
            "cloud": cloud,
            "nodes": self.num_replicas,
            "gpu": self.gpu_kind,
            "gpus_per_node": self.gpus,
        }
        if cloud != LOCAL:
            memory = None if self.memory_mb is None else f"{self.memory_mb}MB"
            shape |= {"memory": memory, "cpus": self.cpus, "regions": self.regions, "placement": "spread"}
        return PoolSpec(**shape)
