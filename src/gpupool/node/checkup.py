"""The jobs that `gpupool doctor --live` runs: `python -m gpupool.node.checkup CHECK`.

Each check raises, or returns what it found, which is printed after a marker.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import sys

MARKER = "gpupool found: "
NO_TORCH = "no torch"


def environment() -> str:
    """Check that Python starts and that torch, if there is one, imports."""
    if not importlib.util.find_spec("torch"):
        return f"Python {platform.python_version()}, {NO_TORCH}"
    import torch

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
    return f"Python {platform.python_version()}, torch {torch.__version__} for {build}"


def cuda_with_torch() -> str:
    """Check a matrix product and a convolution on this rank's GPU.

    cuBLAS and cuDNN are loaded only now, so a clash with the machine's own copies shows here.
    """
    import torch

    ones = torch.ones(64, 64, device=f"cuda:{os.environ['LOCAL_RANK']}")
    expect("A matrix product", (ones @ ones).unique().tolist(), [64])
    blurred = torch.nn.functional.conv2d(ones.expand(1, 8, 64, 64), ones.new_ones(8, 8, 3, 3))
    expect("A convolution", blurred.round().unique().tolist(), [72])
    return "a matrix product and a convolution"


def cuda_with_driver() -> str:
    """Check this rank's GPU through the driver alone, for an environment with no torch."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code}")

    device = ctypes.c_int()
    context = ctypes.c_void_p()
    memory = ctypes.c_uint64()
    value = ctypes.c_uint32()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), int(os.environ["LOCAL_RANK"]))
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(4))
    call("cuMemsetD32_v2", memory, 42, ctypes.c_size_t(1))
    call("cuMemcpyDtoH_v2", ctypes.byref(value), memory, ctypes.c_size_t(4))
    expect("Reading back the GPU's memory", [value.value], [42])
    return "memory filled and read back through the driver"


def expect(what: str, found: list[float], right: list[float]) -> None:
    """Raise unless a computation gave the right values."""
    if found != right:
        raise RuntimeError(f"{what} gave {found[:5]}, and should give {right}")


if __name__ == "__main__":
    check, *words = sys.argv[1:]
    print(MARKER + globals()[check](*words), flush=True)
