"""Turns a placement into Pulumi resources, with one package for each kind of pool behind `provider.Provider`.

`GpuCluster` is the component to put in a program of your own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpupool.clouds.component import GpuCluster

__all__ = ["GpuCluster"]


def __getattr__(name: str) -> type[GpuCluster]:
    if name != "GpuCluster":
        raise AttributeError(f"module 'gpupool.clouds' has no attribute {name!r}")
    from gpupool.clouds.component import GpuCluster

    return GpuCluster
