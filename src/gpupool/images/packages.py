"""The apt packages that an image's CUDA and driver come to."""

from __future__ import annotations

from dataclasses import dataclass

from gpupool.catalog import cuda
from gpupool.catalog.gpus import capability
from gpupool.catalog.machine import Machine
from gpupool.spec import CudaSpec, ImageSpec

_NVIDIA_REPOSITORY = "https://developer.download.nvidia.com/compute/cuda/repos"
_CUDNN_8 = (["libcudnn8"], ["libcudnn8-dev"])


def nvidia_repository(image: ImageSpec) -> str:
    """Return the URL of NVIDIA's apt repository for an image's Ubuntu, or of the mirror that the image names."""
    if image.cuda and image.cuda.repository:
        return image.cuda.repository
    return f"{_NVIDIA_REPOSITORY}/ubuntu{image.release.replace('.', '')}/x86_64"


def apt_packages(image: ImageSpec) -> list[str]:
    """List Ubuntu's packages that stay installed. An nvcc that stays needs a C++ compiler beside it."""
    if image.cuda and "nvcc" in image.cuda.libraries:
        return [*image.apt, "build-essential"]
    return image.apt


def _packages(spec: CudaSpec, names: list[str], development: bool) -> list[str]:
    found = []
    for name in names:
        runtime, headers = _CUDNN_8 if name == "cudnn" and spec.cudnn == 8 else cuda.LIBRARIES[name]
        found += runtime
        if development:
            found += headers
    release = spec.version.replace(".", "-")
    return [pattern.format(v=release, major=spec.version[:2]) for pattern in dict.fromkeys(found)]


def runtime_packages(spec: CudaSpec | None) -> list[str]:
    """List NVIDIA's packages that stay installed. A compiler among the libraries keeps their headers too."""
    return _packages(spec, spec.libraries, development="nvcc" in spec.libraries) if spec else []


def build_packages(spec: CudaSpec | None) -> list[str]:
    """List NVIDIA's packages that are added for building. A compiler brings the headers of every library."""
    if spec is None:
        return []
    names = spec.build + spec.libraries if "nvcc" in spec.build else spec.build
    wanted = _packages(spec, names, development=True)
    return [package for package in wanted if package not in runtime_packages(spec)]


@dataclass(frozen=True)
class DriverPackages:
    """The apt packages of one driver, and what keeps them at its version."""

    packages: list[str]
    pinning: str | None
    """NVIDIA's package that holds them at the version."""
    preference: list[str]
    """The same as an apt preference, for a branch that has no such package."""


def driver_packages(version: str, machine: Machine) -> DriverPackages:
    """Choose the packages that install a driver on a machine."""
    branch = int(version[:3])
    generation = capability(machine.gpu) or 99
    pinned = branch >= cuda.FIRST_PINNING_PACKAGE
    is_open = generation >= cuda.FIRST_OPEN_CAPABILITY and branch >= cuda.FIRST_NVIDIA_OPEN_PACKAGE
    names = ["nvidia-open" if is_open else "cuda-drivers"]
    if machine.needs_fabric_manager:
        names.append("nvidia-fabricmanager")
    packages = [name if pinned else f"{name}-{branch}" for name in names]
    # Blackwell's switches are run through a subnet manager.
    if machine.needs_fabric_manager and generation >= 10:
        packages.append("nvlsm")
    preference = [f"Package: *-{branch} *-{branch}-open", f"Pin: version {version}*", "Pin-Priority: 1000"]
    return DriverPackages(packages, f"nvidia-driver-pinning-{version}" if pinned else None, preference)
