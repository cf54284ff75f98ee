"""Snapshots of the user's code, as files kept by their content.

A snapshot is a file in the store too: a JSON mapping from names to digests, with `x` after an executable's.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from gpupool.protocol.transfer import BlobsWanted, offer_snapshot, receive_files, send_files
from gpupool.protocol.wire import Link
from gpupool.util.files import flush, listing


def content_digest(content: bytes) -> str:
    """The name that a file with this content has in the store."""
    return hashlib.sha256(content).hexdigest()[:32]


class SnapshotStore:
    """A node's folder `blobs/`."""

    def __init__(self, root: Path) -> None:
        self.blobs = root / "blobs"
        self.blobs.mkdir(exist_ok=True)
        self._whole: set[str] = set()
        # A power cut leaves a file that was just written empty.
        for name, (size, *_) in listing(self.blobs).items():
            if not size and name != content_digest(b""):
                (self.blobs / name).unlink()

    def manifest(self, snapshot: str) -> dict[str, str]:
        """The digest of each of a snapshot's files, by name."""
        return json.loads((self.blobs / snapshot).read_bytes())

    def digests(self, snapshot: str) -> set[str]:
        """All that the store must hold for a snapshot."""
        return {snapshot, *(entry.rstrip("x") for entry in self.manifest(snapshot).values())}

    def missing(self, snapshot: str) -> list[str]:
        """What to ask for next of a snapshot: its manifest, then its files, then nothing."""
        try:
            os.utime(self.blobs / snapshot)
        except FileNotFoundError:
            return [snapshot]
        if snapshot in self._whole:
            return []
        missing = list(self.digests(snapshot) - set(os.listdir(self.blobs)))
        if not missing:
            self._whole.add(snapshot)
        return missing

    def take(self, link: Link, snapshot: str | None, durable: bool = False) -> None:
        """Receive what this store lacks of a snapshot. If it is `durable`, wait until that is on the disk."""
        taken: list[str] = []
        while snapshot and (missing := self.missing(snapshot)):
            link.send(BlobsWanted(missing))
            receive_files(link, self.blobs)
            taken += missing
        if durable and taken:
            flush([*(self.blobs / digest for digest in taken), self.blobs])
        link.send(BlobsWanted([]))

    def offer(self, link: Link) -> None:
        """Send another node what its `take` asks for."""
        offer_snapshot(link, lambda digests: send_files(link, self.blobs, digests))

    def prune(self, needed: Iterable[str], before: float) -> None:
        """Remove what is older than `before`, unless a needed or a recent snapshot holds it."""
        ages = {name: signed[1] / 1e9 for name, signed in listing(self.blobs).items()}
        recent = [snapshot for snapshot in [*self._whole] if ages.get(snapshot, 0) >= before]
        keep = {digest for snapshot in {*needed, *recent} & ages.keys() for digest in self.digests(snapshot)}
        for name, age in ages.items():
            if age < before and name not in keep:
                self._whole.discard(name)
                (self.blobs / name).unlink(missing_ok=True)
