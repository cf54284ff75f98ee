"""A node's GPUs: which it may use, which are in use by others, and whether too few work."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpupool.node.files import read_cache, write_json
from gpupool.node.job.plan import PROGRAM
from gpupool.node.nvml import Card

Device = int | str
"""As CUDA_VISIBLE_DEVICES takes it: a card's index in PCI order, or a MIG instance's name."""

SURVEY_SECONDS = 60
# A desktop and the driver's own reserve stay below both.
IN_USE_FRACTION, IN_USE_BYTES = 0.1, 2 << 30
IN_USE_PERCENT = 20


@dataclass(frozen=True)
class Survey:
    """What the driver showed at one moment."""

    cards: list[Card] = field(default_factory=list)
    fault: str | None = None

    def devices(self) -> list[Device]:
        """Those that this process's CUDA_VISIBLE_DEVICES leaves."""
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
        return {
            card.index
            for card in self.cards
            if card.memory_used >= max(card.memory_total * IN_USE_FRACTION, IN_USE_BYTES)
            or card.compute_use >= IN_USE_PERCENT
        }


def survey() -> Survey:
    code = "import sys; sys.path[0] = sys.argv[1]; from gpupool.node.nvml import main; main()"
    # An agent's program holds pynvml, and a client has it among its packages.
    command = [sys.executable, *(["-E", "-S"] if sys.flags.no_site else []), "-c", code, PROGRAM]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace")
    try:
        output, errors = process.communicate(timeout=SURVEY_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()  # and no waiting, since a process that is stuck in the driver never ends
        return Survey(fault=f"the driver did not answer within {SURVEY_SECONDS}s")
    if process.returncode:
        said = errors.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        return Survey(fault=f"reading them failed with {said}")
    answer = json.loads(output.splitlines()[-1])
    return Survey([Card(**card) for card in answer.get("cards", [])], answer.get("fault"))


@dataclass(frozen=True)
class Claim:
    """What a pool's definition asks of a node's GPUs."""

    cloud: str
    gpus: int | None
    """None is all that it has."""
    names: Sequence[str] = ()
    """The pool's `devices`."""
    first: int = 0
    """Where this node's share starts. Local nodes share one machine."""
    machine_gpus: int = 0
    """What all the nodes on this machine ask for together."""


@dataclass(frozen=True)
class Share:
    """The devices behind a node's GPU slots. With none, its ranks run on the CPU."""

    devices: list[Device] = field(default_factory=list)
    unfit: str | None = None
    """Why the node must take no work."""


def share_of(claim: Claim, seen: Survey, most_seen: int) -> Share:
    """`most_seen` is the largest number of cards that the machine has ever shown."""
    if claim.gpus == 0:
        return Share()
    is_local = claim.cloud == "local"
    if seen.fault and (claim.names or not is_local):
        remedy = "Mend its driver and run `gpupool up`, or set `gpus_per_node: 0`"
        return Share(unfit=f"cannot use its GPUs: {seen.fault.rstrip('.')}. {remedy}")
    devices = seen.devices()
    if claim.names:
        named = {name: seen.find(name) for name in claim.names}
        if unknown := [name for name, device in named.items() if device is None]:
            return Share(unfit=f"has no GPU {unknown[0]}. Check the pool's `devices` against `nvidia-smi -L` there")
        devices = [device for device in dict.fromkeys(named.values()) if device is not None]
        if len(devices) < len(named):
            return Share(unfit="has a GPU that the pool's `devices` names twice. Keep one name")
    if claim.gpus is not None and (claim.names or len(devices) >= claim.machine_gpus):
        return Share(devices[claim.first : claim.first + claim.gpus])
    expected = {"local": 0, "ssh": most_seen}.get(claim.cloud, claim.gpus or 0)
    shown = len(seen.cards) if claim.cloud == "ssh" else len(devices)
    if shown < expected and (claim.gpus or 0) <= expected:
        remedy = "Mend the card or its driver and run `gpupool up`, or lower `gpus_per_node`"
        return Share(unfit=f"shows {shown} of its {expected} GPUs. {remedy}")
    return Share(devices if claim.gpus is None else [])


class Cards:
    """The latest survey of a node."""

    def __init__(self, root: Path, held: Callable[[], set[Device]]) -> None:
        """`held` gives the devices that this node's own jobs have."""
        self._path, self._held = root / "cards.json", held
        self.most_seen: int = read_cache(self._path, {"most": 0})["most"]
        self.seen = Survey()
        self.occupied: set[Device] = set()
        """In use by others."""
        self._surveyed_at = float("-inf")
        self._lock = threading.Lock()

    def refresh(self, older_than: float = 0) -> None:
        with self._lock:
            if time.monotonic() - self._surveyed_at < older_than:
                return
            ours = self._held()
            self.seen = survey()
            self.occupied = self.seen.in_use() - ours - self._held()
            self._surveyed_at = time.monotonic()
            if len(self.seen.cards) > self.most_seen:
                self.most_seen = len(self.seen.cards)
                write_json(self._path, {"format": 1, "most": self.most_seen})
