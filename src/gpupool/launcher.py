"""Exports `distributed` under the import path that code ported from Databricks uses."""

from gpupool.api.decorators import distributed

__all__ = ["distributed"]
