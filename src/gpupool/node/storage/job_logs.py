"""A running job's log and readings in the bucket. They lie in pieces under `growing/`, so only what is new is sent.

Once the job is over, each is one plain object, and `growing/` goes.
"""

from __future__ import annotations

from pathlib import Path

from gpupool.node.storage.bucket_folder import BucketFolder
from gpupool.node.storage.bulk import Progress, delete_all
from gpupool.node.storage.download import copy_listing, read_object
from gpupool.node.storage.manifests import SavedListing, decode_saved
from gpupool.node.storage.pieces import PieceWriter, keys_of
from gpupool.node.storage.store import Store, StoreError, write_object
from gpupool.node.storage.upload import local_files
from gpupool.protocol.codec import to_json
from gpupool.protocol.job_folder import JobFolder
from gpupool.protocol.stored import Listing, StoredFile
from gpupool.protocol.tree import Tree
from gpupool.util.log import ignoring

GROWING = "growing"
_LISTING = f"{GROWING}/listing.json"
_NAMES = ("log", "usage.jsonl")


class GrowingLogs:
    """Saves them to a job's folder in the bucket."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pieces = PieceWriter(store, f"{GROWING}/pieces")
        self._files: dict[str, StoredFile] = {}

    @property
    def has_saved(self) -> bool:
        """Whether it has put anything there."""
        return bool(self._files)

    def save(self, folder: JobFolder) -> None:
        """Add what they have gained."""
        tree = Tree()
        tree.add_files(*(folder.path / name for name in _NAMES))
        before = self._files
        if written := self._pieces.write(local_files(folder.path, tree), before, Progress())[0]:
            write_object(self._store, _LISTING, to_json(SavedListing(before | written)))
            self._files = before | written
            with ignoring("deleting a log's earlier pieces", StoreError):
                self._pieces.keep_only(keys_of([*before.values(), *written.values()]))

    def delete(self) -> None:
        """Remove them, now that the plain objects are there."""
        self._store.delete([_LISTING])
        delete_all(self._store, self._store.list(GROWING).files)


def download_from_job(stored: BucketFolder, name: str, target: Path) -> dict[str, str]:
    """Like `stored.download`, for a job's folder, whose logs may still be in pieces."""
    content = read_object(stored.store, _LISTING) if name in _NAMES else None
    file = decode_saved(SavedListing, content, _LISTING).files.get(name) if content else None
    # The job may have ended just now.
    if file and not copy_listing(stored.store, Listing({name: file}), target, Progress()):
        return {}
    return stored.download(name, target)
