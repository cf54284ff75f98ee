"""Turns a placement into Pulumi resources, with one package for each kind of pool behind `provider.Provider`.

`GpuCluster` and `BakedImage` are the components to put in a program of your own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpupool.util.lazy import lazy_names

if TYPE_CHECKING:
    from gpupool.clouds.baked_image import BakedImage
    from gpupool.clouds.component import GpuCluster
else:
    __getattr__ = lazy_names(__name__, {"baked_image": ["BakedImage"], "component": ["GpuCluster"]})

__all__ = ["BakedImage", "GpuCluster"]
