"""Snapshots of the user's code, as files kept by their content.

A snapshot is a file in the store too: a JSON mapping from names to digests, with `x` after an executable's.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from gpupool.node.files import flush, listing
from gpupool.node.transfer import receive_files, send_files
from gpupool.node.wire import Link


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def offer_snapshot(link: Link, send: Callable[[list[str]], None]) -> None:
    """The sending side of `Store.take`."""
    while missing := link.receive()["missing"]:
        send(missing)


class Store:
    def __init__(self, root: Path) -> None:
        self.blobs = root / "blobs"
        self.blobs.mkdir(exist_ok=True)
        self._whole: set[str] = set()
        # A power cut leaves a file that was just written empty.
        for name, (size, *_) in listing(self.blobs).items():
            if not size and name != content_digest(b""):
                (self.blobs / name).unlink()

    def manifest(self, snapshot: str) -> dict[str, str]:
        return json.loads((self.blobs / snapshot).read_bytes())

    def digests(self, snapshot: str) -> set[str]:
        return {snapshot, *(entry.rstrip("x") for entry in self.manifest(snapshot).values())}

    def missing(self, snapshot: str) -> list[str]:
        try:
            os.utime(self.blobs / snapshot)
        except FileNotFoundError:
            return [snapshot]
        missing = [] if snapshot in self._whole else list(self.digests(snapshot) - set(os.listdir(self.blobs)))
        if not missing:
            self._whole.add(snapshot)
        return missing

    def take(self, link: Link, snapshot: str | None, durable: bool = False) -> None:
        """Receive what this store lacks of a snapshot. If it is `durable`, wait until that is on the disk."""
        taken: list[str] = []
        while snapshot and (missing := self.missing(snapshot)):
            link.send(missing=missing)
            receive_files(link, self.blobs)
            taken += missing
        if durable and taken:
            flush([*(self.blobs / digest for digest in taken), self.blobs])
        link.send(missing=[])

    def offer(self, link: Link) -> None:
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
