"""Measures how busy the CPU and a job's GPUs are, and how full the memory is."""

from __future__ import annotations

import functools
import logging
import os
from types import ModuleType

from gpupool.node.job.processes import load_psutil
from gpupool.protocol.nodes import Device
from gpupool.protocol.parts import Usage
from gpupool.protocol.records import GpuSample, HostMemory
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)


@functools.cache
def _nvml() -> ModuleType:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _cpu_percent() -> float:
    """The CPU's use since the last call."""
    try:
        return load_psutil().cpu_percent()
    except Exception as error:  # such as in a container whose C library psutil was not built for
        log.debug("Taking the load average for the CPU's use: %r", error)
        return round(100 * min(os.getloadavg()[0] / (os.cpu_count() or 1), 1), 1)


def _host_memory() -> HostMemory | None:
    with ignoring("reading the machine's memory", Exception):
        memory = load_psutil().virtual_memory()
        return HostMemory(memory.total - memory.available, memory.total)
    return None


def _read_gpu(index: int) -> GpuSample:
    nvml = _nvml()
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    use = nvml.nvmlDeviceGetUtilizationRates(handle)
    return GpuSample(index, use.gpu, memory.used, memory.total)


class UsageSampler:
    """Takes one job's readings. A reading that fails never ends the job."""

    def __init__(self, devices: list[Device]) -> None:
        # NVML gives no utilization for a MIG instance.
        self._gpus = [device for device in devices if isinstance(device, int)]
        _cpu_percent()  # the first sample counts from here

    def sample(self) -> Usage:
        """The CPU's use since the last sample, and the GPUs' use now."""
        try:
            gpus = [_read_gpu(index) for index in self._gpus]
        except Exception as error:
            log.debug("Cannot read the GPUs' use: %r", error)
            gpus = []
        return Usage(_cpu_percent(), gpus, _host_memory())
