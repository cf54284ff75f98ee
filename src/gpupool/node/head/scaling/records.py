"""The head's record of its allocations, which is written before any of them is asked for."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from gpupool.node.job.plan import PROGRAM
from gpupool.protocol.codec import encode, read_stored
from gpupool.protocol.failures import Refused
from gpupool.protocol.nodes import NodeSettings
from gpupool.protocol.scaling import Scaling
from gpupool.util.files import digest_of, write_json

FORMAT = 1
_FILE = "allocations.json"


@dataclass(frozen=True)
class AllocationRecord:
    """An allocation that may exist."""

    token: str
    """Random. With it the next agent finds the allocation, if this one dies while it asks."""
    nodes: list[str]
    template: str
    """The digest of the settings that it was asked for with."""
    first: str | None = None
    """The token of the first allocation of its request, if that is another."""
    site: str | None = None

    @property
    def request(self) -> str:
        """What it shares with the allocations that were asked for with it."""
        return self.first or self.token


@dataclass(frozen=True)
class AllocationFile:
    """`allocations.json`."""

    format: int = FORMAT
    allocations: list[AllocationRecord] = field(default_factory=list)


def template_of(scaling: Scaling, head: NodeSettings) -> str:
    """What tells nodes of these settings from those that have to be replaced, the range aside."""
    if cloud := scaling.cloud:
        # A rented machine may have been hard to get. After an upgrade it keeps running, with a new agent.
        return digest_of([cloud.node_digest, head.storage and head.storage.url])
    like = [scaling.gpus, scaling.arguments, head.setup, head.devices, head.first_device, head.machine_gpus]
    return digest_of([*like, head.cache, head.cache_gib, head.trusts_network, PROGRAM])


def load_records(root: Path) -> list[AllocationRecord]:
    """The allocations that an earlier agent recorded."""
    stored = read_stored(AllocationFile, root / _FILE) or AllocationFile()
    if stored.format > FORMAT:
        raise Refused(f"has a {root / _FILE} of format {stored.format}, from a newer gpupool. Upgrade gpupool")
    return stored.allocations


def save_records(root: Path, records: list[AllocationRecord]) -> None:
    """Record these allocations, and no others."""
    write_json(root / _FILE, encode(AllocationFile(allocations=records)))
