"""GPU clusters as code: declare pools, see the price, run PyTorch or Ray on them, and leave nothing billing.

Start with `Stack` for a cluster, and `distributed` for a function that runs on its GPUs.
Names load on first use, so that importing the package costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from gpupool.errors import CouldNotLook, GpuPoolError, JobError, NodeError, ProvisionError, SpecError
from gpupool.util.lazy import lazy_names

if TYPE_CHECKING:
    from gpupool import pytorch as pytorch
    from gpupool import runtime
    from gpupool.api.cluster import Cluster
    from gpupool.api.decorators import distributed, function, ray_launch
    from gpupool.api.launching import launch
    from gpupool.api.software import create_software_environment
    from gpupool.catalog.listing import list_instance_types
    from gpupool.compute import Compute, GPUType
    from gpupool.runner.jobs.completion import as_completed
    from gpupool.runner.jobs.job import Job
    from gpupool.runner.options import JobOptions
    from gpupool.runner.runner import Runner
    from gpupool.spec import ClusterSpec, ImageSpec, PoolSpec
    from gpupool.stack.attachment import attach
    from gpupool.stack.stack import Stack

__version__ = "0.1.0"
__all__ = [
    "Cluster", "ClusterSpec", "Compute", "CouldNotLook", "GPUType", "GpuPoolError", "ImageSpec", "Job", "JobError",
    "JobOptions", "NodeError", "PoolSpec", "ProvisionError", "Runner", "SpecError", "Stack", "as_completed",
    "attach", "create_software_environment", "distributed", "function", "launch", "list_instance_types", "ray_launch",
    "runtime",
]  # fmt: skip

_NAMES_BY_MODULE = {
    "catalog.listing": ["list_instance_types"],
    "api.cluster": ["Cluster"],
    "compute": ["Compute", "GPUType"],
    "api.decorators": ["distributed", "function", "ray_launch"],
    "api.launching": ["launch"],
    "runner.jobs.completion": ["as_completed"],
    "runner.jobs.job": ["Job"],
    "runner.options": ["JobOptions"],
    "runner.runner": ["Runner"],
    "api.software": ["create_software_environment"],
    "spec": ["ClusterSpec", "ImageSpec", "PoolSpec"],
    "stack.stack": ["Stack"],
    "stack.attachment": ["attach"],
}


_load_name = lazy_names(__name__, _NAMES_BY_MODULE)


def _load(name: str) -> object:
    if name in ("runtime", "pytorch"):
        return importlib.import_module(f"gpupool.{name}")
    return _load_name(name)


# Type checkers must not see this, or they would accept any name.
if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
