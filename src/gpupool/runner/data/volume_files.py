"""What `gpupool volume` does to one volume: list, put, get and remove."""

from __future__ import annotations

import posixpath
from pathlib import Path

from gpupool.errors import GpuPoolError, SpecError
from gpupool.node.storage.bulk import Progress, delete_all
from gpupool.node.storage.download import copy_listing
from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.remote_store import RemoteStore
from gpupool.node.storage.store import Store
from gpupool.node.storage.upload import LocalFile, upload
from gpupool.protocol.stored import MOST_FILES, Listing
from gpupool.runner.data.uploads import read_local
from gpupool.util.files import digest_of, read_cache, write_json
from gpupool.util.home import home
from gpupool.util.terminal import printable, say


class VolumeFiles:
    """The file or the folder `name` in a volume, whose store lies at `url`. `label` is how the user wrote it."""

    def __init__(self, store: Store, url: str, name: str, label: str) -> None:
        self._store = store
        self._url = url
        self._name = name
        self._label = label

    def list(self) -> Listing:
        """What is there, by names from the volume's top. Raises SpecError for a path that names nothing."""
        listing = self._store.list(self._name)
        if len(listing.files) > MOST_FILES:
            raise SpecError(f"{self._label} has over {MOST_FILES:,} files. Name a folder in it.")
        if self._name and listing.is_empty:
            raise SpecError(f"There is nothing at {self._label}. `gpupool volume ls` shows what the volume has.")
        return listing

    def put(self, local: Path, into_folder: bool) -> int:
        """Copy a folder's contents there, or a file. Returns how many were sent, of those that it lacked."""
        root, tree = read_local(local, str(local))
        for name in tree.links:
            raise SpecError(f"{root / name} is a link to a folder, which a volume cannot hold. Move it away.")
        there = self._store.list(self._name).files
        is_folder = into_folder or not self._name or (bool(there) and self._name not in there)
        if root == local and self._name in there:
            raise SpecError(f"{self._label} is a file, so a folder cannot go there. Name another path.")
        files = {
            posixpath.join(self._name, name) if root == local or is_folder else self._name: LocalFile(
                root / name, signed
            )
            for name, signed in tree.files.items()
        }
        # What this machine has sent: for each key, the versions of the local file and of the object.
        journal = home("sent") / f"{digest_of([self._url, self._name])}.json"
        sent: dict[str, list[str]] = read_cache(journal, {})
        new = {
            key: file
            for key, file in files.items()
            if key not in there or sent.get(key) != [file.version, there[key].version]
        }

        def stored(key: str, version: str) -> None:
            sent[key] = [new[key].version, version]

        try:
            failed = upload(self._store, new, Progress(f"Sending to {self._label}", say), stored)
        finally:
            write_json(journal, dict(sent))
        _require_all(failed, "sent")
        return len(new)

    def get(self, local: Path) -> Path:
        """Copy what is in a folder into `local`. A file becomes `local`, or goes into it if that is a folder."""
        listing = self.list()
        folder, target = local, local
        if file := listing.files.get(self._name):
            target = local / posixpath.basename(self._name) if local.is_dir() else local
            folder, listing = target.parent, Listing({target.name: file})
        else:
            listing = listing.below(self._name)
        _require_all(copy_listing(self._store, listing, folder, Progress(f"Fetching {self._label}", say)), "fetched")
        return target

    def remove(self, listing: Listing) -> None:
        """Delete what `list` has found."""
        delete_all(self._store, [*listing.files, *listing.links])
        if isinstance(self._store, FolderStore | RemoteStore):
            # In this order, so that each folder is empty by its turn.
            self._store.delete([*listing.missing, *sorted(listing.folders, reverse=True), self._name])


def _require_all(missing: dict[str, str], done: str) -> None:
    if missing:
        named = "; ".join(f"{printable(name)} {why}" for name, why in sorted(missing.items())[:10])
        raise GpuPoolError(f"Not everything was {done}: {named}. Run it again, and it goes on with what is left.")
