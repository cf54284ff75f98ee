"""GPU clusters as code. Names load on first use, so that importing the package costs nothing."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gpupool.errors import CouldNotLook, GpuPoolError, JobError, NodeError, ProvisionError, SpecError

if TYPE_CHECKING:
    from gpupool import runtime
    from gpupool.catalog.listing import list_instance_types
    from gpupool.cluster import Cluster
    from gpupool.compute import Compute, GPUType
    from gpupool.decorators import distributed, function, ray_launch
    from gpupool.launcher import launch
    from gpupool.runner import Job, Runner
    from gpupool.software import create_software_environment
    from gpupool.spec import ClusterSpec, ImageSpec, PoolSpec
    from gpupool.stack.attachment import attach
    from gpupool.stack.stack import Stack

__version__ = "0.1.0"
__all__ = [
    "Cluster", "ClusterSpec", "Compute", "CouldNotLook", "GPUType", "GpuPoolError", "ImageSpec", "Job", "JobError",
    "NodeError", "PoolSpec", "ProvisionError", "Runner", "SpecError", "Stack", "attach", "create_software_environment",
    "distributed", "function", "launch", "list_instance_types", "ray_launch", "runtime",
]  # fmt: skip

_NAMES_BY_MODULE = {
    "catalog.listing": ["list_instance_types"],
    "cluster": ["Cluster"],
    "compute": ["Compute", "GPUType"],
    "decorators": ["distributed", "function", "ray_launch"],
    "launcher": ["launch"],
    "runner": ["Job", "Runner"],
    "software": ["create_software_environment"],
    "spec": ["ClusterSpec", "ImageSpec", "PoolSpec"],
    "stack.stack": ["Stack"],
    "stack.attachment": ["attach"],
}


def __getattr__(name: str) -> Any:
    if name in ("runtime", "pytorch"):
        return importlib.import_module(f"gpupool.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"gpupool.{module}"), name)
    raise AttributeError(f"module 'gpupool' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
