"""Watches the machine's cards through NVML, and says what is wrong with them each time that it is asked.

It runs as a script, for the same reason as `nvml.py`. It stays, since NVML tells of an Xid only those who listen.
For each line on its standard input, it prints a JSON list of symptoms.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

LOST = "a lost card"
ECC = "uncorrected ECC errors"
FAILED_REMAP = "a failed row remap"
PENDING_REMAP = "a pending row remap"
SLOWED = "a slowdown for heat or power"
NARROW_LINK = "fewer PCIe lanes than it can use"

# NVML's reasons for a lower clock: the hardware's slowdown, the driver's for heat, and the hardware's for heat and
# for power. A card at its power cap is only working hard.
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80
# A program that faults in a loop could otherwise keep one answer from ever ending.
MOST_EVENTS = 1000


@dataclass(frozen=True)
class Symptom:
    """Something amiss that NVML shows of a card: one of the names above, or "Xid" and a number."""

    card: int
    name: str


class Watch:
    """Listens to every card."""

    def __init__(self) -> None:
        import pynvml

        self._nvml = pynvml
        pynvml.nvmlInit()
        self._cards = range(pynvml.nvmlDeviceGetCount())
        self._events = pynvml.nvmlEventSetCreate()
        self._by_handle: dict[bytes, int] = {}
        for card in self._cards:
            self._shows(card, functools.partial(self._listen, card))

    def _listen(self, card: int, handle: bytes) -> None:
        # A card that is lost can no longer be asked for its index, so that is kept by the handle's address.
        self._by_handle[bytes(handle)] = card
        self._nvml.nvmlDeviceRegisterEvents(handle, self._nvml.nvmlEventTypeXidCriticalError, self._events)

    def symptoms(self) -> list[Symptom]:
        """The Xids since the last call, and then what the cards show now."""
        lasting = [Symptom(card, name) for card in self._cards for name in self._lasting(card)]
        return [*dict.fromkeys(self._xids()), *lasting]

    def _xids(self) -> Iterator[Symptom]:
        for _ in range(MOST_EVENTS):
            try:
                event = self._nvml.nvmlEventSetWait_v2(self._events, 0)
            except self._nvml.NVMLError:  # a time-out, when there are no more
                return
            if (card := self._by_handle.get(bytes(event.device))) is not None:
                yield Symptom(card, f"Xid {event.eventData}")

    def _lasting(self, card: int) -> list[str]:
        nvml = self._nvml
        if self._is_lost(card):
            return [LOST]
        # The count over a card's whole life is above 0 on sound cards too.
        since_reset = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        tests: dict[str, Callable[[bytes], object]] = {
            ECC: lambda handle: nvml.nvmlDeviceGetTotalEccErrors(handle, *since_reset),
            FAILED_REMAP: lambda handle: nvml.nvmlDeviceGetRemappedRows(handle)[3],
            PENDING_REMAP: lambda handle: nvml.nvmlDeviceGetRemappedRows(handle)[2],
            SLOWED: lambda handle: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) & _SLOWDOWNS,
            NARROW_LINK: lambda handle: (
                nvml.nvmlDeviceGetCurrPcieLinkWidth(handle) < nvml.nvmlDeviceGetMaxPcieLinkWidth(handle)
            ),
        }
        return [name for name, test in tests.items() if self._shows(card, test)]

    def _is_lost(self, card: int) -> bool:
        try:
            self._nvml.nvmlDeviceGetMemoryInfo(self._nvml.nvmlDeviceGetHandleByIndex(card))
        except self._nvml.NVMLError as error:
            return bool(error.value == self._nvml.NVML_ERROR_GPU_IS_LOST)
        return False

    def _shows(self, card: int, test: Callable[[bytes], object]) -> bool:
        """Whether a test is true of a card. One that this card, driver or user cannot make is not."""
        try:
            return bool(test(self._nvml.nvmlDeviceGetHandleByIndex(card)))
        except self._nvml.NVMLError:
            return False


def main() -> None:
    """Answer each line on the standard input, until that ends."""
    watch = Watch()
    for _ in sys.stdin:
        print(json.dumps([asdict(symptom) for symptom in watch.symptoms()]), flush=True)
