"""What the health of a node's GPUs means for one part of a job."""

from __future__ import annotations

import time
from collections.abc import Iterator

from gpupool.node.host.health import drained_by
from gpupool.node.host.host import Host
from gpupool.protocol import parts
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.job_folder import remark
from gpupool.protocol.nodes import Device


class PartHealth:
    """Judges the GPUs of a part that begins now."""

    def __init__(self, host: Host, devices: list[Device]) -> None:
        self._host = host
        self._devices = devices
        self._began = time.monotonic()

    def failure(self) -> parts.Failed | None:
        """The report of a fault that one of them is known to have. NVML is not asked."""
        faults = self._host.health.faults_of(self._devices)
        if not faults:
            return None
        return parts.Failed(Failure(FailureKind.NODE, drained_by(faults)), is_gpu_fault=True, symptom=faults[0].name)

    def after_failure(self) -> Iterator[parts.Log | parts.Failed]:
        """Ask NVML whether a GPU is why a rank has failed, and give the reports for the head."""
        host = self._host
        host.check_health()
        for note in host.health.notes(self._devices, since=self._began):
            yield parts.Log(remark(f"On node {host.name}, {note}."))
        host.gpus.refresh()
        if failed := self.failure():
            yield failed
        elif unfit := host.share.unfit:
            yield parts.Failed(Failure(FailureKind.NODE, unfit), is_gpu_fault=True)
