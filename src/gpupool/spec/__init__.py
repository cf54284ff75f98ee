"""The models of what users declare (clusters, pools and images), and the code that reads them from files."""

from gpupool.spec.cluster import ClusterSpec
from gpupool.spec.conda import CondaSpec
from gpupool.spec.image import CudaSpec, ImageSpec, find_image
from gpupool.spec.pool import PoolSpec

__all__ = ["ClusterSpec", "CondaSpec", "CudaSpec", "ImageSpec", "PoolSpec", "find_image"]
