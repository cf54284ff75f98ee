"""The models of what users declare (clusters, pools and images), and the code that reads them from files."""

from gpupool.spec.cluster import ClusterSpec, PoolSpec
from gpupool.spec.conda import CondaSpec
from gpupool.spec.image import CudaSpec, ImageSpec, find_image

__all__ = ["ClusterSpec", "CondaSpec", "CudaSpec", "ImageSpec", "PoolSpec", "find_image"]
