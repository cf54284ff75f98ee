"""CUDA's releases and apt packages, and PyTorch's builds."""

from __future__ import annotations

import re

PAIRED_DRIVERS = {
    "11.8": 520, "12.0": 525, "12.1": 530, "12.2": 535, "12.3": 545, "12.4": 550, "12.5": 555, "12.6": 560,
    "12.8": 570, "12.9": 575, "13.0": 580, "13.1": 590, "13.2": 595, "13.3": 610, "13.4": 615,
}  # fmt: skip
NEWEST_DRIVER = 620
DRIVER_FLOORS = {11: 450, 12: 525, 13: 580}
FIRST_ON_2404 = (12, 5)
# The least that the vendors' images have, and the last branch that drives cards older than a T4.
VENDOR_DRIVER = 580
LAST_PROPRIETARY_DRIVER = 580
FIRST_OPEN_CAPABILITY = 7.5
FIRST_NVIDIA_OPEN_PACKAGE = 560
# Before this branch the packages have it in their names, and there may be no package that pins it.
FIRST_PINNING_PACKAGE = 580

# Each library's runtime and development packages. {v} is 12-8, {major} 12 and {cudnn} 9.
LIBRARIES: dict[str, tuple[list[str], list[str]]] = {
    "cudart": (["cuda-cudart-{v}"], ["cuda-cudart-dev-{v}"]),
    **{
        name: ([f"lib{name}-{{v}}"], [f"lib{name}-dev-{{v}}"])
        for name in ("cublas", "cufft", "curand", "cusolver", "cusparse", "npp", "nvjitlink", "nvjpeg")
    },
    "nvrtc": (["cuda-nvrtc-{v}"], ["cuda-nvrtc-dev-{v}"]),
    "cupti": (["cuda-cupti-{v}"], ["cuda-cupti-dev-{v}"]),
    "nvtx": (["cuda-nvtx-{v}"], []),
    "nvml": (["cuda-nvml-dev-{v}"], []),
    "cudnn": (["libcudnn9-cuda-{major}"], ["libcudnn9-dev-cuda-{major}"]),
    "nccl": (["libnccl2"], ["libnccl-dev"]),
    "nvcc": (["cuda-nvcc-{v}", "cuda-cudart-dev-{v}"], []),
}
METAPACKAGES = r"cuda(-\d[\d-]*)?|cuda-(runtime|toolkit|tools|libraries)(-.*)?|nvidia-cuda-toolkit"
DRIVER_PACKAGES = r"cuda-drivers|nvidia-(driver|open|dkms|headless|fabricmanager|kernel)"

# The CUDA releases that each torch release is built for.
TORCH_BUILDS = {
    (2, 0): ["11.7", "11.8"],
    **dict.fromkeys([(2, 1), (2, 2), (2, 3)], ["11.8", "12.1"]),
    **dict.fromkeys([(2, 4), (2, 5)], ["11.8", "12.1", "12.4"]),
    (2, 6): ["11.8", "12.4", "12.6"],
    (2, 7): ["11.8", "12.6", "12.8"],
    (2, 8): ["12.6", "12.8", "12.9"],
    **dict.fromkeys([(2, 9), (2, 10), (2, 11)], ["12.6", "12.8", "13.0"]),
    **dict.fromkeys([(2, 12), (2, 13), (2, 14)], ["12.6", "13.0", "13.2"]),
    **dict.fromkeys([(2, 15), (2, 16)], ["13.2", "13.4"]),
}
# The one that PyPI's wheel is built for.
TORCH_ON_PYPI = {
    (2, 0): "11.7",
    **dict.fromkeys([(2, 1), (2, 2), (2, 3), (2, 4)], "12.1"),
    **dict.fromkeys([(2, 5), (2, 6)], "12.4"),
    (2, 7): "12.6",
    **dict.fromkeys([(2, 8), (2, 9), (2, 10)], "12.8"),
    **dict.fromkeys([(2, 11), (2, 12), (2, 13), (2, 14)], "13.0"),
    **dict.fromkeys([(2, 15), (2, 16)], "13.2"),
}
# Later builds of torch leave out the kernels of some or all cards older than a T4.
LAST_TORCH_BUILD_FOR_OLD_CARDS = (12, 6)


def number(version: str) -> tuple[int, ...]:
    """A version as numbers that compare in order."""
    return tuple(int(part) for part in version.split("."))


def is_newer_than_known(version: str) -> bool:
    """Whether it reads as a CUDA release, and is later than all in these tables."""
    return bool(re.fullmatch(r"[1-9]\d\.\d{1,2}", version)) and number(version) > max(map(number, PAIRED_DRIVERS))


def misfit(version: str, capability: float | None, driver: int | None) -> str | None:
    """Why this CUDA release cannot run on such a card and driver."""
    release = number(version)
    if capability is not None:
        if release >= (13, 0) and capability < FIRST_OPEN_CAPABILITY:
            return "CUDA 13 dropped cards older than a T4"
        if release < (12, 8) and capability >= 10:
            return "Blackwell cards need CUDA 12.8 or later"
        if release < (11, 8) and capability >= 9:
            return "Hopper cards need CUDA 11.8 or later"
    floor = max((floor for major, floor in DRIVER_FLOORS.items() if major <= release[0]), default=0)
    if driver is not None and driver < floor:
        return f"CUDA {release[0]} needs driver {floor} or later, not {driver}"
    return None
