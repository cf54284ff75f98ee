"""A node's GPUs: which it may use, which are in use by others, and whether too few work."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpupool.node.host.nvml import Card
from gpupool.node.job.plan import PROGRAM
from gpupool.protocol.nodes import Device, NodeSettings
from gpupool.util.files import read_cache, write_json

log = logging.getLogger(__name__)

SURVEY_SECONDS = 60
# A desktop and the driver's own reserve stay below both.
IN_USE_FRACTION, IN_USE_BYTES = 0.1, 2 << 30
IN_USE_PERCENT = 20


@dataclass(frozen=True)
class GpuSurvey:
    """What the driver showed at one moment."""

    cards: list[Card] = field(default_factory=list)
    fault: str | None = None

    def devices(self) -> list[Device]:
        """The devices that this process's CUDA_VISIBLE_DEVICES leaves."""
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return [card.index for card in self.cards]
        found: list[Device] = []
        for name in visible.split(","):
            device = self.find(name)
            if device is None or device in found:
                break  # as CUDA does
            found.append(device)
        return found

    def find(self, name: str) -> Device | None:
        """The device that an index, the start of a UUID or a MIG name stands for."""
        name = name.strip()
        if name.startswith("MIG-") and self.cards:
            return name
        if name.isdecimal():
            matches = [card for card in self.cards if card.index == int(name)]
        else:
            matches = [card for card in self.cards if name.startswith("GPU-") and card.uuid.startswith(name)]
        return matches[0].index if len(matches) == 1 else None

    def in_use(self) -> set[Device]:
        """The devices that some program keeps busy, or has much memory on."""
        return {
            card.index
            for card in self.cards
            if card.memory_used >= max(card.memory_total * IN_USE_FRACTION, IN_USE_BYTES)
            or card.compute_use >= IN_USE_PERCENT
        }


def nvml_command(module: str) -> list[str]:
    """The command that runs the `main` of one of this package's modules, with pynvml at hand."""
    code = f"import sys; sys.path[0] = sys.argv[1]; from gpupool.node.host.{module} import main; main()"
    # An agent's program holds pynvml, and a client has it among its packages.
    flags = ["-E", "-S"] if sys.flags.no_site else []
    return [sys.executable, *flags, "-c", code, PROGRAM]


def survey() -> GpuSurvey:
    """Ask the driver about this machine's GPUs, in a process of its own."""
    command = nvml_command("nvml")
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace")
    try:
        output, errors = process.communicate(timeout=SURVEY_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()  # and no waiting, since a process that is stuck in the driver never ends
        return GpuSurvey(fault=f"the driver did not answer within {SURVEY_SECONDS}s")
    if process.returncode:
        said = errors.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        return GpuSurvey(fault=f"reading them failed with {said}")
    answer = json.loads(output.splitlines()[-1])
    return GpuSurvey([Card(**card) for card in answer.get("cards", [])], answer.get("fault"))


@dataclass(frozen=True)
class GpuShare:
    """The devices behind a node's GPU slots. With none, its ranks run on the CPU."""

    devices: list[Device] = field(default_factory=list)
    unfit: str | None = None
    """Why the node must take no work."""


def share_of(node: NodeSettings, seen: GpuSurvey, most_seen: int) -> GpuShare:
    """Which of a machine's GPUs a node gets. `most_seen` is the largest number that the machine has ever shown."""
    if node.gpus == 0:
        return GpuShare()
    is_local = node.is_local and not node.is_cloud_node
    if seen.fault and (node.devices or not is_local):
        remedy = "Mend its driver and run `gpupool up`, or set `gpus_per_node: 0`"
        return GpuShare(unfit=f"cannot use its GPUs: {seen.fault.rstrip('.')}. {remedy}")
    usable = _named(node.devices, seen) if node.devices else GpuShare(seen.devices())
    if usable.unfit:
        return usable
    devices = usable.devices
    if node.gpus is not None and (node.devices or len(devices) >= (node.machine_gpus or 0)):
        return GpuShare(devices[node.first_device : node.first_device + node.gpus])

    if node.is_cloud_node or node.is_on_cluster:
        shown, expected = len(devices), node.gpus or 0
    else:
        # A host that never had so many GPUs only rehearses with them. One that had has lost some.
        shown, expected = len(seen.cards), 0 if is_local else most_seen
    if shown < expected and (node.gpus or 0) <= expected:
        remedy = "Mend the card or its driver and run `gpupool up`, or lower `gpus_per_node`"
        return GpuShare(unfit=f"shows {shown} of its {expected} GPUs. {remedy}")
    return GpuShare(devices if node.gpus is None else [])


def _named(names: list[str], seen: GpuSurvey) -> GpuShare:
    devices: list[Device] = []
    for name in dict.fromkeys(names):
        device = seen.find(name)
        if device is None:
            return GpuShare(unfit=f"has no GPU {name}. Check the pool's `devices` against `nvidia-smi -L` there")
        if device in devices:
            return GpuShare(unfit="has a GPU that the pool's `devices` names twice. Keep one name")
        devices.append(device)
    return GpuShare(devices)


class GpuMonitor:
    """Holds the latest survey of a node."""

    def __init__(self, root: Path, held: Callable[[], set[Device]]) -> None:
        """`held` gives the devices that this node's own jobs have."""
        self._path = root / "cards.json"
        self._held = held
        self.most_seen: int = read_cache(self._path, {"most": 0})["most"]
        self.seen = GpuSurvey()
        self.occupied: set[Device] = set()
        """In use by other programs."""
        self._surveyed_at = float("-inf")
        self._lock = threading.Lock()

    def refresh(self, older_than: float = 0) -> None:
        """Survey the GPUs again, if the last survey is older than so many seconds."""
        with self._lock:
            if time.monotonic() - self._surveyed_at < older_than:
                return
            # A job may start or end meanwhile, and its GPUs are ours either way.
            ours = self._held()
            before, self.seen = self.seen, survey()
            if self.seen.fault and self.seen.fault != before.fault:
                log.warning("The GPUs cannot be read: %s", self.seen.fault)
            self.occupied = self.seen.in_use() - ours - self._held()
            self._surveyed_at = time.monotonic()
            if len(self.seen.cards) > self.most_seen:
                self.most_seen = len(self.seen.cards)
                write_json(self._path, {"format": 1, "most": self.most_seen})
