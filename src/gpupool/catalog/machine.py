"""A machine type that a cloud sells."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from typing import TypedDict

from gpupool.catalog.gpus import capability
from gpupool.util.frozen import frozen


class Hardware(TypedDict):
    """What a machine has, as listings and plans give it."""

    gpu: str | None
    gpus: float
    gpu_memory_gb: float | None
    compute_capability: float | None
    cpus: int | None
    memory_gb: float | None
    interconnect: str


@frozen()
class Machine:
    """A machine type with its GPUs, its price and the zones that sell it."""

    cloud: str
    name: str
    gpu: str | None = None
    gpus: float = 0
    """Under 1 for a slice of a card."""
    gpu_memory_gb: float | None = None
    cpus: int | None = None
    memory_gb: float | None = None
    usd_per_hour: float | None = None
    """The on-demand list price in `price_region`. None is unknown."""
    price_region: str = ""
    zones: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    """By region. A region with no zones leaves it to the cloud to say which sell the type."""
    capacities: Sequence[str] = ("on-demand", "spot", "reserved")
    local_disk_gb: int = 0
    efa_interfaces: int = 0
    network_card: str = "network card"
    host_runs_nvswitch: bool = False
    accelerator: str | None = None
    """The cloud's own name for the card, where its API asks for one."""
    caveat: str | None = None
    """Why it is never chosen unless it is named."""
    unusable: str | None = None
    """Why gpupool cannot run on it."""
    ends: str | None = None
    """The day on which the cloud shuts its GPUs down, past or announced."""
    successor: str | None = None
    """The GPU that the cloud suggests in place of one that ends."""

    @property
    def has_nvswitch(self) -> bool:
        """Whether a switch links its GPUs."""
        return self.gpus >= 8 and (self.gpu or "").startswith(("a100", "h", "b", "rubin"))

    @property
    def needs_fabric_manager(self) -> bool:
        """Whether the node itself has to run the switch's manager."""
        return self.has_nvswitch and not self.host_runs_nvswitch

    def _interconnect(self, efa: bool) -> str:
        """What links its GPUs, and its network with or without EFA."""
        linked = self.gpus > 1 and (self.gpu or "").startswith(("v100", "a100", "h"))
        inside = "NVLink" if linked else "PCIe"
        if self.has_nvswitch:
            inside = "NVSwitch"
        if efa and self.efa_interfaces:
            return f"{inside}, EFA x{self.efa_interfaces}"
        return f"{inside}, TCP on one {self.network_card}"

    def hardware(self, efa: bool = True) -> Hardware:
        """Its GPUs, CPUs, memory and network. Without `efa`, the network is what a pool of one node gets."""
        return {
            "gpu": self.gpu,
            "gpus": self.gpus,
            "gpu_memory_gb": self.gpu_memory_gb,
            "compute_capability": capability(self.gpu),
            "cpus": self.cpus,
            "memory_gb": self.memory_gb,
            "interconnect": self._interconnect(efa),
        }

    @property
    def note(self) -> str | None:
        """What to know before choosing it."""
        ending = f"the {self.gpu} ends on {self.ends}" if self.ends else None
        return self.unusable or self.caveat or ending


def cheapest_first(machines: Iterable[Machine]) -> list[Machine]:
    """The machines by list price. Those with no price come last."""
    return sorted(machines, key=lambda each: (each.usd_per_hour or math.inf, each.gpus, each.cpus or 0, each.name))
