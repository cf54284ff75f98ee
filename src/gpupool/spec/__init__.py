"""The models of what users declare (clusters, pools and images), and the code that reads them from files.

The models load on first use, since pydantic takes longer to import than a short command takes to run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpupool.util.lazy import lazy_names

if TYPE_CHECKING:
    from gpupool.spec.cluster import ClusterSpec
    from gpupool.spec.conda import CondaSpec
    from gpupool.spec.image import CudaSpec, ImageSpec, find_image
    from gpupool.spec.pool import PoolSpec
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "cluster": ["ClusterSpec"],
            "conda": ["CondaSpec"],
            "image": ["CudaSpec", "ImageSpec", "find_image"],
            "pool": ["PoolSpec"],
        },
    )

__all__ = ["ClusterSpec", "CondaSpec", "CudaSpec", "ImageSpec", "PoolSpec", "find_image"]
