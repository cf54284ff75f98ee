"""Reads the machine's cards from NVIDIA's management library.

It runs as a script and prints JSON, so that a driver which hangs or has just been mended does not affect the agent.
"""

from __future__ import annotations

import csv
import json
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TypeVar

T = TypeVar("T")
MIB = 1 << 20


@dataclass(frozen=True)
class Card:
    """One GPU. A figure that the driver does not give is None or 0."""

    index: int
    uuid: str
    name: str
    driver: int
    capability: float | None
    memory_used: int
    memory_total: int
    compute_use: int
    """Per cent of the time that CUDA programs keep it busy."""


class DriverFault(Exception):
    """NVIDIA's software is installed and does not work. The text is its own."""


def read_cards() -> list[Card]:
    """Read every GPU. A machine with none of NVIDIA's software has none."""
    import pynvml

    def optional(query: Callable[[object], T], handle: object) -> T | None:
        """The answer, or None where this card, driver or user has none."""
        try:
            return query(handle)
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_NoPermission):
            return None

    def read(index: int, driver: int) -> Card:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        # A desktop keeps a card busy too, but with no CUDA program.
        programs = optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return Card(
            index=index,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            name=pynvml.nvmlDeviceGetName(handle),
            driver=driver,
            capability=float("{}.{}".format(*capability)) if capability else None,
            memory_used=memory.used if memory else 0,
            memory_total=memory.total if memory else 0,
            compute_use=rates.gpu if rates and programs else 0,
        )

    def read_unless_lost(index: int, driver: int) -> Card:
        """A lost card keeps its place, so that the others keep theirs. `nvml_watch` drains the node that has it."""
        try:
            return read(index, driver)
        except pynvml.NVMLError_GpuIsLost:
            return Card(index, "", "a lost card", driver, None, memory_used=0, memory_total=0, compute_use=0)

    try:
        pynvml.nvmlInit()
        driver = int(pynvml.nvmlSystemGetDriverVersion().split(".")[0])
        return [read_unless_lost(index, driver) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError_LibraryNotFound:
        # On WSL and NixOS the library can lie where only NVIDIA's own command finds it.
        return _read_through_command() if shutil.which("nvidia-smi") else []
    except pynvml.NVMLError as error:
        raise DriverFault(f"NVML says: {error}") from None


def _query(fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise DriverFault(f"nvidia-smi says: {' '.join((done.stdout + done.stderr).split()) or done.returncode}")
    return list(csv.reader(done.stdout.splitlines(), skipinitialspace=True))


def _read_through_command() -> list[Card]:
    def number(text: str) -> float:
        return float(text) if text[:1].isdigit() else 0  # such as [N/A]

    rows = _query("index,uuid,name,driver_version,memory.used,memory.total")
    try:
        capabilities = [number(row[0]) for row in _query("compute_cap")]
    except DriverFault:
        capabilities = [0] * len(rows)  # drivers before 510 lack this field
    return [
        Card(
            index=int(index),
            uuid=uuid,
            name=name,
            driver=int(driver.split(".")[0]),
            capability=capability or None,
            memory_used=int(number(used) * MIB),
            memory_total=int(number(total) * MIB),
            compute_use=0,
        )
        for (index, uuid, name, driver, used, total), capability in zip(rows, capabilities, strict=True)
    ]


def main() -> None:
    """Print the cards, or the driver's fault, as JSON."""
    try:
        print(json.dumps({"cards": [asdict(card) for card in read_cards()]}))
    except DriverFault as fault:
        print(json.dumps({"fault": str(fault)}))
