"""What the allocators share whose nodes are folders on the head's own disk."""

from __future__ import annotations

import abc
import importlib
import logging
import os
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpupool.node.head.scaling.allocator import Allocator, Report
from gpupool.node.head.scaling.records import AllocationRecord
from gpupool.node.host.host import Host
from gpupool.node.host.kept import KeptParts
from gpupool.node.host.workdirs import clear_up_after_crash
from gpupool.node.retire import LAUNCHED
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol.codec import encode, read_stored
from gpupool.protocol.nodes import JOINED, HeadFolder, MemberInfo, NodeSettings
from gpupool.protocol.scaling import Scaling
from gpupool.util.files import write_json
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

LOG_LINES = 8
# The bounds of how long a node waits for a head that has gone. Between them, it is `release_after`.
SHORTEST_PATIENCE, LONGEST_PATIENCE = 15, 120


@dataclass(frozen=True)
class Order:
    """An allocation, with the paths that its machines use."""

    token: str
    folders: list[Path]
    log: Path
    """For what it prints until its agents keep logs of their own."""
    end_mark: Path
    """A file that it may leave as it ends, so that the head looks at once."""


class FolderAllocator(Allocator):
    """Keeps the folder `launched/` in a head's own. A node's folder there is called NAME.TOKEN."""

    def __init__(self, head: Host) -> None:
        self._head = head
        self._root = head.root
        self._launched = head.root / LAUNCHED

    @abc.abstractmethod
    def submit(self, order: Order, scaling: Scaling, head: NodeSettings) -> None:
        """Ask for machines that run `gpupool.node.launched.run` on the order's folders. It does not wait for them."""

    @abc.abstractmethod
    def reports(self, orders: Collection[Order], scaling: Scaling) -> dict[str, Report]:
        """The allocations that are not gone, by token."""

    @abc.abstractmethod
    def cancel(self, order: Order, scaling: Scaling) -> None:
        """Begin to end an allocation. Doing so twice is harmless."""

    def request(self, records: Sequence[AllocationRecord]) -> None:
        """Make each allocation's folders, and submit it."""
        for record in records:
            self._make(record, self._head.scaling, self._head.settings)
            self.submit(self._order_of(record), self._head.scaling, self._head.settings)

    def look(self, records: Collection[AllocationRecord]) -> dict[str, Report]:
        """The kind's own reports."""
        return self.reports([self._order_of(each) for each in records], self._head.scaling)

    def release(self, record: AllocationRecord) -> None:
        """Cancel it."""
        self.cancel(self._order_of(record), self._head.scaling)

    def _folder_of(self, record: AllocationRecord, node: str) -> Path:
        return self._launched / f"{node}.{record.token}"

    def _order_of(self, record: AllocationRecord) -> Order:
        folders = [self._folder_of(record, node) for node in record.nodes]
        output = self._launched / record.token
        return Order(record.token, folders, output.with_suffix(".log"), output.with_suffix(".ended"))

    def _make(self, record: AllocationRecord, scaling: Scaling, head: NodeSettings) -> None:
        """Make its nodes' folders, each with the settings that no client will send it."""
        patience = min(max(scaling.release_after or LONGEST_PATIENCE, SHORTEST_PATIENCE), LONGEST_PATIENCE)
        for name, folder in zip(record.nodes, self._order_of(record).folders, strict=True):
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

    def advice_on(self, record: AllocationRecord) -> str:
        """What the end of its log says."""
        lines: list[str] = []
        with ignoring("reading an allocation's log", OSError):
            lines = self._order_of(record).log.read_text(errors="replace").strip().splitlines()
        if not lines:
            return "It printed nothing, so it may have been cancelled."
        return "\n".join(["Mend what its log ends with:", *lines[-LOG_LINES:]])

    def has_part_of(self, job: str) -> bool:
        """Whether a node's folder holds files of a job, which it may yet hand to the head."""
        return any(path.name.partition(".")[0] == job for path in self._launched.glob("*/parts/*"))

    def forget(self, record: AllocationRecord) -> None:
        """Remove the folders of an allocation that is gone. What its jobs had not saved goes to the head's own."""
        order = self._order_of(record)
        for folder in filter(Path.exists, order.folders):
            clear_up_after_crash(folder, SnapshotStore(folder))
            KeptParts(folder, keeper=self._root).hand_over()
            for stray in (folder / "kept").iterdir():
                log.warning("A job's files stay in %s.", self._root / "kept" / stray.name)
                stray.rename(self._root / "kept" / stray.name)
            shutil.rmtree(folder, ignore_errors=True)
        order.log.unlink(missing_ok=True)
        order.end_mark.unlink(missing_ok=True)


def folder_allocator_for(head: Host) -> FolderAllocator:
    """A new allocator for the kind of a head's pool."""
    return importlib.import_module(f"gpupool.clouds.{head.scaling.kind}.allocator").KindAllocator(head)
