"""Readings of the GPUs and the CPU."""

from __future__ import annotations

import functools
import os
from typing import Any


def _cpu_ticks() -> tuple[float, float] | None:
    """Busy, and all."""
    try:
        with open("/proc/stat") as file:
            ticks = [int(field) for field in file.readline().split()[1:9]]
    except OSError:
        return None
    return sum(ticks) - ticks[3] - ticks[4], sum(ticks)


class Sampler:
    def __init__(self, devices: list[int | str]) -> None:
        # NVML gives no utilization for a MIG instance.
        self.devices = [device for device in devices if isinstance(device, int)]
        self._ticks = _cpu_ticks()

    @functools.cached_property
    def _nvml(self) -> Any:
        import pynvml

        pynvml.nvmlInit()
        return pynvml

    def _gpu(self, index: int) -> dict[str, Any]:
        handle = self._nvml.nvmlDeviceGetHandleByIndex(index)
        memory, use = self._nvml.nvmlDeviceGetMemoryInfo(handle), self._nvml.nvmlDeviceGetUtilizationRates(handle)
        return {"index": index, "use": use.gpu, "memory": memory.used, "memory_total": memory.total}

    def sample(self) -> dict[str, Any]:
        """Per cent of the whole machine's CPU, and of each of the job's GPUs."""
        before, self._ticks = self._ticks, _cpu_ticks()
        if before and self._ticks:
            busy = (self._ticks[0] - before[0]) / max(self._ticks[1] - before[1], 1)
        else:
            busy = min(os.getloadavg()[0] / (os.cpu_count() or 1), 1)
        try:
            gpus = [self._gpu(index) for index in self.devices]
        except Exception:  # a reading must never end a job
            gpus = []
        return {"cpu": round(100 * busy, 1), "gpus": gpus}
