"""One thing that a cloud sells."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpupool.catalog.gpus import capability


@dataclass(frozen=True)
class Machine:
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
    accelerator: str | None = None
    """GCP's name for the card."""
    caveat: str | None = None
    """Why it is never chosen unless it is named."""
    unusable: str | None = None
    """Why gpupool cannot run on it."""
    ends: str | None = None
    """The day on which the cloud shuts its GPUs down, past or announced."""

    @property
    def has_nvswitch(self) -> bool:
        return self.gpus >= 8 and (self.gpu or "").startswith(("a100", "h", "b", "rubin"))

    @property
    def needs_fabric_manager(self) -> bool:
        """GCP runs the switch from the host."""
        return self.has_nvswitch and self.cloud == "aws"

    @property
    def interconnect(self) -> str:
        """What links its GPUs, and the best network that gpupool sets up for it."""
        return self.interconnect_with(efa=True)

    def interconnect_with(self, efa: bool) -> str:
        linked = self.gpus > 1 and (self.gpu or "").startswith(("v100", "a100", "h"))
        inside = "NVSwitch" if self.has_nvswitch else "NVLink" if linked else "PCIe"
        if efa and self.efa_interfaces:
            return f"{inside}, EFA x{self.efa_interfaces}"
        return f"{inside}, TCP on one {'gVNIC' if self.cloud == 'gcp' else 'ENA'}"

    def describe(self) -> dict[str, Any]:
        ending = f"the {self.gpu} ends on {self.ends}" if self.ends else None
        return {
            "gpu": self.gpu,
            "gpus": self.gpus,
            "gpu_memory_gb": self.gpu_memory_gb,
            "compute_capability": capability(self.gpu),
            "cpus": self.cpus,
            "memory_gb": self.memory_gb,
            "interconnect": self.interconnect,
            "regions": sorted(self.zones),
            "note": self.unusable or self.caveat or ending,
        }


def cheapest_first(machines: Iterable[Machine]) -> list[Machine]:
    return sorted(machines, key=lambda each: (each.usd_per_hour or math.inf, each.gpus, each.cpus or 0, each.name))
