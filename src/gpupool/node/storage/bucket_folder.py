"""A folder's plain copy in a bucket: an object for each file, and a manifest for what objects cannot hold.

A job's request, call and results are kept so, and the files of a part that could not be saved. In format 1, so is
all of a job's output.
"""

from __future__ import annotations

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from gpupool.node.storage.bucket_process import is_usable_key
from gpupool.node.storage.bucket_store import BucketStore
from gpupool.node.storage.bulk import Progress
from gpupool.node.storage.download import copy_listing
from gpupool.node.storage.upload import LocalFile, upload
from gpupool.protocol.stored import Listing, StoredFile
from gpupool.protocol.tree import Layout, Tree
from gpupool.util.files import Signature

if TYPE_CHECKING:
    from gpupool.node.storage.bucket import Bucket

MANIFEST = "manifest.json"


class FolderManifest(Layout):
    """What the folder `output` has besides its files' contents. A copy that release 0.1.0 made has none."""

    format: int
    files: dict[str, tuple[int, int]]
    """Each one's mode, and its time of modification in nanoseconds."""
    missing: dict[str, str]


def _key_of(name: str) -> str:
    """The key for a file's name, with each part escaped that obstore would refuse. The manifest has the real name."""
    return "/".join(map(_legal_part, name.split("/")))


def _legal_part(part: str) -> str:
    if is_usable_key(part):
        return part
    raw = os.fsencode(part)
    return f"{quote(raw)}~{hashlib.sha256(raw).hexdigest()[:8]}"


class BucketFolder:
    """A folder's copy in a bucket: the objects under one prefix, which ends in a slash."""

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self.store = BucketStore(bucket, prefix)
        self.uploaded: dict[str, Signature] = {}
        """What this object has uploaded, and need not again."""
        self._bucket = bucket
        self._prefix = prefix
        self._manifest: FolderManifest | None = None

    def _stored_manifest(self) -> FolderManifest:
        if self._manifest is None:
            empty: FolderManifest = {"format": 1, "files": {}, "folders": {}, "links": {}, "missing": {}}
            self._manifest = self._bucket.read_json(self._prefix + MANIFEST) or empty
        return self._manifest

    def upload(self, folder: Path, tree: Tree) -> None:
        """Add what a scan of `folder` has found. A file that changes meanwhile keeps its earlier copy."""
        names = {_key_of(name): name for name, signed in tree.files.items() if self.uploaded.get(name) != signed}
        files = {key: LocalFile(folder / name, tree.files[name]) for key, name in names.items()}
        failed = upload(self.store, files, Progress(), lambda key, version: None)
        sent = {name: tree.files[name] for key, name in names.items() if key not in failed}
        if not tree.below("output").is_empty:
            statuses = {name: (tree.modes[name], sent[name][1]) for name in sent if name.startswith("output/")}
            missing = tree.missing | {names[key]: why for key, why in failed.items()}
            before = self._stored_manifest()
            self._write_manifest({**before, **tree.layout, "files": before["files"] | statuses, "missing": missing})
        # Only now, so that a file is sent again if its mode and time could not be stored.
        self.uploaded |= sent

    def _write_manifest(self, manifest: FolderManifest) -> None:
        if manifest != self._manifest:
            self._bucket.put_bytes(self._prefix + MANIFEST, json.dumps(manifest).encode())
            self._manifest = manifest

    def list(self, top: str) -> Listing:
        """The file that is called `top`, or else the folder of that name, by names that start with it."""
        stored = self.store.list(top)
        if top != "output":
            return stored
        manifest = self._stored_manifest()
        # With no entry in the manifest, a file goes by its key. Release 0.1.0 escaped none.
        real = {_key_of(name): name for name in manifest["files"]}
        files: dict[str, StoredFile] = {}
        for key, file in stored.files.items():
            name = real.get(key, key)
            mode, modified = manifest["files"].get(name, (file.mode, file.modified))
            files[name] = replace(file, mode=mode, modified=modified)
        lost = dict.fromkeys(manifest["files"].keys() - files.keys(), "is no longer in the bucket")
        listing = Listing(files, manifest["folders"], manifest["links"], manifest["missing"] | stored.missing | lost)
        return listing.below(top).under(top)

    def download(self, top: str, target: Path) -> dict[str, str]:
        """Copy the file `top`, or what is in that folder, into `target`. Returns what is missing, and why."""
        listing = self.list(top)
        return copy_listing(self.store, listing if top in listing.files else listing.below(top), target, Progress())


def let_expire(bucket: Bucket, job: str) -> None:
    """Mark the objects of a job that was fetched or dismissed, which are the only ones that ever expire."""
    if not bucket.is_the_stacks_own:
        return
    keys = []
    for prefix in (f"jobs/{job}/", f"parts/{job}/"):
        keys += [prefix + rest for rest in bucket.names(prefix)]
    with ThreadPoolExecutor(BucketStore.at_once) as threads:
        list(threads.map(bucket.let_expire, keys))
    bucket.let_expire(f"records/{job}")
