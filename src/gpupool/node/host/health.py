"""Whether a node's GPUs are sound. It tells the hardware's faults from a program's, and remembers the first kind."""

from __future__ import annotations

import json
import logging
import select
import subprocess
import threading
import time
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from gpupool.node.host import nvml_watch
from gpupool.node.host.gpus import SURVEY_SECONDS, nvml_command
from gpupool.node.host.nvml_watch import Symptom
from gpupool.protocol.codec import decode
from gpupool.protocol.nodes import Device
from gpupool.util.files import read_cache, write_json
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

HARDWARE_XIDS = {
    "Xid 48": "a double-bit ECC error",
    "Xid 64": "a failure to retire bad memory",
    "Xid 74": "an NVLink error",
    "Xid 79": "it has fallen off the bus",
    "Xid 119": "its GSP processor did not answer",
    "Xid 120": "an error of its GSP processor",
    "Xid 140": "an unrecovered ECC error",
}
HARDWARE_FAULTS = {*HARDWARE_XIDS, nvml_watch.LOST, nvml_watch.ECC, nvml_watch.FAILED_REMAP, nvml_watch.PENDING_REMAP}
"""What drains a node. Any other symptom is only reported."""
PROGRAM_XIDS = {"Xid 13", "Xid 31", "Xid 43", "Xid 45"}

NOTE_SECONDS = 3600
"""How long a symptom that drains nothing is shown."""
RESTART_SECONDS = 60


def describe(symptom: Symptom) -> str:
    """A symptom in words, as in "GPU 1 shows Xid 74 (an NVLink error)"."""
    meaning = "usually a program's own fault" if symptom.name in PROGRAM_XIDS else HARDWARE_XIDS.get(symptom.name)
    return f"GPU {symptom.card} shows {symptom.name}" + (f" ({meaning})" if meaning else "")


def drained_by(faults: list[Symptom]) -> str:
    """What is said of a node that has these faults."""
    return f"is drained, since {'; '.join(map(describe, faults))}"


def _concerns(symptom: Symptom, devices: Collection[Device]) -> bool:
    # A MIG instance's name does not say which card it is part of.
    return symptom.card in devices or any(isinstance(device, str) for device in devices)


class _Watcher:
    """The process that runs `nvml_watch`. It is started when it is needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._not_before = 0.0

    def symptoms(self) -> list[Symptom]:
        """What it has seen since it was last asked. Nothing, if it does not work."""
        if time.monotonic() < self._not_before:
            return []
        if not self._process:
            command = nvml_command("nvml_watch")
            self._process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self._process
        assert process.stdin and process.stdout
        with ignoring("asking the watcher of the GPUs", OSError, ValueError):
            process.stdin.write(b"\n")
            if select.select([process.stdout], [], [], SURVEY_SECONDS)[0]:
                return [Symptom(**each) for each in json.loads(process.stdout.readline())]
        log.warning("NVML does not report the GPUs' health. It is asked again in %d s.", RESTART_SECONDS)
        self.close()
        self._not_before = time.monotonic() + RESTART_SECONDS
        return []

    def close(self) -> None:
        """End it. It is not waited for, since a process that is stuck in the driver never ends."""
        if self._process:
            self._process.kill()
        self._process, self._not_before = None, 0


class GpuHealth:
    """The symptoms of one node's GPUs. Its faults are stored as `drained.json`, so they outlast the agent."""

    def __init__(self, root: Path) -> None:
        self._path = root / "drained.json"
        stored = read_cache(self._path, {"faults": list[dict[str, object]]()})
        self.faults = [decode(Symptom, each) for each in stored["faults"]]
        self._noted: dict[Symptom, float] = {}
        """When each other symptom was last seen. Like `faults`, it is replaced and never altered."""
        self._watcher = _Watcher()
        self._lock = threading.Lock()

    def look(self, devices: Collection[Device]) -> None:
        """Ask NVML about these devices. With none, let go of the driver, so that a card can be reset."""
        with self._lock:
            if not devices:
                self._watcher.close()
                return
            seen = [symptom for symptom in self._watcher.symptoms() if _concerns(symptom, devices)]
            now = time.monotonic()
            self._noted = self._noted | {each: now for each in seen if each.name not in HARDWARE_FAULTS}
            if new := [each for each in seen if each.name in HARDWARE_FAULTS and each not in self.faults]:
                log.warning("This node takes no more jobs: %s.", "; ".join(map(describe, new)))
                self.faults = [*self.faults, *new]
                with ignoring("storing why this node is drained", OSError):
                    write_json(self._path, {"format": 1, "faults": [asdict(each) for each in self.faults]})

    def start_afresh(self, devices: Collection[Device]) -> None:
        """Forget the faults, but for those that the cards still show."""
        with self._lock:
            self._watcher.close()
            self._path.unlink(missing_ok=True)
            self.faults = []
        self.look(devices)

    def faults_of(self, devices: Collection[Device]) -> list[Symptom]:
        """The faults of these devices."""
        return [fault for fault in self.faults if _concerns(fault, devices)]

    def notes(self, devices: Collection[Device], since: float | None = None) -> list[str]:
        """The other symptoms of these devices, in words. `since` is by `time.monotonic`, and by default an hour ago."""
        since = time.monotonic() - NOTE_SECONDS if since is None else since
        return [describe(each) for each, seen in self._noted.items() if seen >= since and _concerns(each, devices)]
