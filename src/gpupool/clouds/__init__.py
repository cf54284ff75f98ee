"""Turns a placement into Pulumi resources, with one package for each kind of pool behind `provider.Provider`.

`GpuCluster` and `BakedImage` are the components to put in a program of your own.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpupool.clouds.baked_image import BakedImage
    from gpupool.clouds.component import GpuCluster

__all__ = ["BakedImage", "GpuCluster"]

_MODULES = {"BakedImage": "baked_image", "GpuCluster": "component"}


def __getattr__(name: str) -> type:
    if name not in _MODULES:
        raise AttributeError(f"module 'gpupool.clouds' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpupool.clouds.{_MODULES[name]}"), name)
