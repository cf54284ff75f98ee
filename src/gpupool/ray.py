"""Exports `ray_launch` under the import path that code ported from Databricks uses."""

from gpupool.api.decorators import ray_launch

__all__ = ["ray_launch"]
