"""The head's record of its allocations, and their nodes' folders. All lie on the disk that the pool shares."""

from __future__ import annotations

import logging
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpupool.node.head.scaling.allocator import Order
from gpupool.node.host.kept import KeptParts
from gpupool.node.host.workdirs import clear_up_after_crash
from gpupool.node.job.plan import PROGRAM
from gpupool.node.retire import LAUNCHED
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol.codec import encode, read_stored
from gpupool.protocol.failures import Refused
from gpupool.protocol.nodes import JOINED, HeadFolder, MemberInfo, NodeSettings
from gpupool.protocol.scaling import Scaling
from gpupool.util.files import digest_of, write_json
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

FORMAT = 1
LOG_LINES = 8
# The bounds of how long a node waits for a head that has gone. Between them, it is `release_after`.
SHORTEST_PATIENCE, LONGEST_PATIENCE = 15, 120


@dataclass(frozen=True)
class AllocationRecord:
    """An allocation that may exist."""

    token: str
    nodes: list[str]
    template: str
    """The digest of the settings that it was asked for with."""


@dataclass(frozen=True)
class AllocationFile:
    """`allocations.json`."""

    format: int = FORMAT
    allocations: list[AllocationRecord] = field(default_factory=list)


def template_of(scaling: Scaling, head: NodeSettings) -> str:
    """What tells nodes of these settings from those of another definition or release, the range aside."""
    like = [scaling.gpus, scaling.arguments, head.setup, head.devices, head.first_device, head.machine_gpus]
    return digest_of([*like, head.cache, head.cache_gib, head.trusts_network, PROGRAM])


class NodeFolders:
    """The folder `launched/` in a head's own. A node's folder there is called NAME.TOKEN."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._launched = root / LAUNCHED
        self._path = root / "allocations.json"

    def load(self) -> list[AllocationRecord]:
        """The allocations that an earlier agent recorded."""
        stored = read_stored(AllocationFile, self._path) or AllocationFile()
        if stored.format > FORMAT:
            raise Refused(f"has a {self._path} of format {stored.format}, from a newer gpupool. Upgrade gpupool")
        return stored.allocations

    def save(self, records: list[AllocationRecord]) -> None:
        """Record these allocations, and no others."""
        write_json(self._path, encode(AllocationFile(allocations=records)))

    def _folder_of(self, record: AllocationRecord, node: str) -> Path:
        return self._launched / f"{node}.{record.token}"

    def order_of(self, record: AllocationRecord) -> Order:
        """An allocation's paths."""
        folders = [self._folder_of(record, node) for node in record.nodes]
        output = self._launched / record.token
        return Order(record.token, folders, output.with_suffix(".log"), output.with_suffix(".ended"))

    def make(self, record: AllocationRecord, scaling: Scaling, head: NodeSettings) -> None:
        """Make its nodes' folders, each with the settings that no client will send it."""
        patience = min(max(scaling.release_after or LONGEST_PATIENCE, SHORTEST_PATIENCE), LONGEST_PATIENCE)
        for name, folder in zip(record.nodes, self.order_of(record).folders, strict=True):
            settings = replace(
                head,
                name=name,
                has_peers=True,
                gpus=scaling.gpus,
                first_device=head.first_device + scaling.names.index(name) * scaling.gpus if head.is_local else 0,
                # The stack's limits are the head's to keep.
                lifetime=None,
                idle_seconds=None,
                scaling=None,
                head=HeadFolder(head.name, str(self._root), patience),
            )
            folder.mkdir(0o700, parents=True)
            write_json(folder / "settings.json", encode(settings))

    def ended(self) -> set[str]:
        """The tokens of the allocations that have said that they end."""
        return {path.stem for path in self._launched.glob("*.ended")}

    def joined(self, record: AllocationRecord, node: str) -> MemberInfo | None:
        """What a node has said of itself, once its agent listens."""
        folder = self._folder_of(record, node)
        # Listing a folder makes NFS forget which names it lacked.
        return read_stored(MemberInfo, folder / JOINED) if JOINED in os.listdir(folder) else None

    def last_words(self, record: AllocationRecord) -> str:
        """The end of what an allocation has printed."""
        lines: list[str] = []
        with ignoring("reading an allocation's log", OSError):
            lines = self.order_of(record).log.read_text(errors="replace").strip().splitlines()
        return "\n".join(lines[-LOG_LINES:])

    def has_part_of(self, job: str) -> bool:
        """Whether a node's folder holds files of a job, which it may yet hand to the head."""
        return any(path.name.partition(".")[0] == job for path in self._launched.glob("*/parts/*"))

    def remove(self, record: AllocationRecord) -> None:
        """Remove the folders of an allocation that is gone. What its jobs had not saved goes to the head's own."""
        order = self.order_of(record)
        for folder in filter(Path.exists, order.folders):
            clear_up_after_crash(folder, SnapshotStore(folder))
            KeptParts(folder, keeper=self._root).hand_over()
            for stray in (folder / "kept").iterdir():
                log.warning("A job's files stay in %s.", self._root / "kept" / stray.name)
                stray.rename(self._root / "kept" / stray.name)
            shutil.rmtree(folder, ignore_errors=True)
        order.log.unlink(missing_ok=True)
        order.end_mark.unlink(missing_ok=True)
