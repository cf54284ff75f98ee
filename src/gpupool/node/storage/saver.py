"""Saves one node's files of one attempt to the job's store, again and again while they change."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpupool.node.storage.bulk import Progress, delete_all
from gpupool.node.storage.manifests import MANIFESTS, PIECES, Manifest
from gpupool.node.storage.pieces import PieceWriter, keys_of
from gpupool.node.storage.store import Store, write_object
from gpupool.node.storage.upload import LocalFile
from gpupool.protocol.codec import to_json
from gpupool.protocol.job_folder import UNFINISHED
from gpupool.protocol.parts import PartState
from gpupool.protocol.stored import Listing, StoredFile
from gpupool.protocol.tree import is_log
from gpupool.util.files import digest_of

# The one before the last stays too, for whoever is reading it.
KEPT_MANIFESTS = 2


@dataclass
class LocalState:
    """A part's finished files at one moment, by their names in a manifest."""

    files: dict[str, LocalFile] = field(default_factory=dict)
    rest: Listing = field(default_factory=Listing)
    """Its folders and links, and what is not finished."""


class Saver:
    """One part's pieces and manifests. One thread at a time may use it."""

    def __init__(self, store: Store, attempt: int, node_rank: int, node: str) -> None:
        self._store = store
        # A head that takes a job over from the bucket may repeat an attempt's number.
        self._part = f"{attempt}.{node_rank}.{os.urandom(3).hex()}"
        self._pieces = PieceWriter(store, f"{PIECES}/{self._part}")
        self.manifest = Manifest(attempt=attempt, node_rank=node_rank, node=node, listing=Listing())
        """What the store has."""
        self._key: str | None = None
        self._count = 0
        self._needs: dict[str, set[str]] = {}
        """The pieces of each manifest that is in the store, oldest first."""
        self._pinned: set[str] = set()
        self._restored: dict[str, str] = {}
        self._written_bytes = 0

    def start_from(self, restored: Listing, local: LocalState) -> None:
        """Take note of what the part was given of an earlier state. `local` is the same on this disk."""
        files = {
            name: replace(file, version=local.files[name].version)
            for name, file in restored.files.items()
            if name in local.files
        }
        self.manifest = replace(self.manifest, listing=Listing(files))
        self._pieces.know_of(keys_of(files.values()))
        self._restored = dict.fromkeys(restored.folders, "") | restored.links
        self._restored |= {name: file.content for name, file in files.items()}

    def save(self, local: LocalState, progress: Progress, is_final: bool = False) -> dict[str, str]:
        """Store what has changed, and then a manifest. Returns the files that changed meanwhile, or cannot be read.

        `is_final` says that the job itself left its files so, and that what it has deleted can go.
        """
        before = self.manifest.listing.files
        written, failed = self._pieces.write(local.files, before, progress)
        missing = local.rest.missing | failed

        def stays(name: str) -> bool:
            # While a file is not whole, its last whole version stands for it.
            return name in local.files or name in missing or name + UNFINISHED in local.files

        files = {name: file for name, file in before.items() if stays(name)} | written
        deleted = {name: file for name, file in (self.manifest.deleted | before).items() if name not in files}
        listing = Listing(files, local.rest.folders, local.rest.links, missing)
        manifest = replace(self.manifest, listing=listing, deleted={} if is_final else deleted)
        self._write(replace(manifest, replaced=self._replaced_in(listing)))
        self._written_bytes += sum(file.size for name, file in written.items() if _is_news(name, file, before))
        return failed

    def _replaced_in(self, listing: Listing) -> dict[str, str]:
        def now(name: str) -> str | None:
            if file := listing.files.get(name):
                return file.content
            return "" if name in listing.folders else listing.links.get(name)

        return {name: was for name, was in self._restored.items() if now(name) != was}

    def _write(self, manifest: Manifest) -> None:
        is_first = self._key is None and not manifest.listing.is_empty
        if manifest == self.manifest and not is_first:
            return
        self._count += 1
        key = f"{MANIFESTS}/{self._part}/{self._count:09}"
        write_object(self._store, key, to_json(replace(manifest, at=time.time())))
        self.manifest, self._key = manifest, key
        self._needs[key] = keys_of(manifest.all_files())

    def offer(self) -> PartState:
        """Its last save as its share of a state. That stays in the store until `keep` leaves it out."""
        if self._key:
            self._pinned.add(self._key)
        files = self.manifest.listing.files
        own = {name: file.content for name, file in files.items() if not is_log(name)}
        return PartState(self._key, digest_of([own, self.manifest.listing.links]), self._written_bytes)

    def keep(self, manifests: list[str]) -> None:
        """Keep only these of the manifests that it has offered."""
        self._pinned = set(manifests)

    def forget_deleted(self, names: Mapping[str, StoredFile]) -> None:
        """Let go of deleted files, now that a state without them is committed."""
        deleted = {name: file for name, file in self.manifest.deleted.items() if names.get(name) != file}
        self._write(replace(self.manifest, deleted=deleted))

    def prune(self, kept: int = KEPT_MANIFESTS) -> None:
        """Delete its earlier manifests that no state needs, and then the pieces that only those had."""
        doomed = [key for key in list(self._needs)[:-kept] if key not in self._pinned]
        if doomed:
            delete_all(self._store, doomed)
            for key in doomed:
                del self._needs[key]
            self._pieces.keep_only(set().union(*self._needs.values()))


def _is_news(name: str, file: StoredFile, before: Mapping[str, StoredFile]) -> bool:
    return not is_log(name) and (name not in before or before[name].content != file.content)
