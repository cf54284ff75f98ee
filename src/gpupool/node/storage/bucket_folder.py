"""A folder's copy in a bucket: an object for each file, and a manifest for what objects cannot hold."""

from __future__ import annotations

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from gpupool.node.storage.bucket_process import is_usable_key
from gpupool.node.storage.replica import Replica
from gpupool.protocol.transfer import Changed, is_unchanged
from gpupool.protocol.tree import Layout, Tree, apply_layout, below
from gpupool.util.files import Signature, inside
from gpupool.util.log import ignoring

if TYPE_CHECKING:
    from gpupool.node.storage.bucket import Bucket

MANIFEST = "manifest.json"


class Manifest(Layout):
    """What a folder's copy has besides the files' contents. A copy that release 0.1.0 made has none."""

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
        self._bucket = bucket
        self._prefix = prefix
        self._manifest: Manifest | None = None

    def _stored_manifest(self) -> Manifest:
        if self._manifest is None:
            empty: Manifest = {"format": 1, "files": {}, "folders": {}, "links": {}, "missing": {}}
            self._manifest = self._bucket.read_json(self._prefix + MANIFEST) or empty
        return self._manifest

    def upload(self, copy: Replica, tree: Tree, succeeded: bool) -> None:
        """Bring the copy up to date with `tree`. A file that changes meanwhile keeps its earlier copy."""
        sent: dict[str, Signature] = {}
        statuses: dict[str, tuple[int, int]] = {}
        missing = dict(tree.missing)
        for name, listed in copy.outdated(tree.files).items():
            try:
                mode = self._put(copy.folder, name, listed)
            except (Changed, FileNotFoundError):
                missing[name] = "changed while it was copied"
            except PermissionError:
                missing[name] = "cannot be read"
            else:
                sent[name] = listed
                if name.startswith("output/"):
                    statuses[name] = (mode, listed[1])
        if statuses or missing or tree.below("output").folders or self._manifest:
            self._update_manifest(tree.layout, statuses, missing)
        # Only now, so that a file is sent again if its mode and time could not be stored.
        copy.held |= sent
        # A user's own bucket may forbid it, and the job is saved all the same.
        with ignoring("deleting what a job has deleted from the bucket", Exception):
            self._delete(copy.take_deleted(tree, succeeded))

    def _put(self, folder: Path, name: str, listed: Signature) -> int:
        """Upload a file, and return its mode."""
        with (folder / name).open("rb") as file:

            def check() -> None:
                if not is_unchanged(name, file, listed):
                    raise Changed

            self._bucket.put(self._prefix + _key_of(name), file, check)
            return os.fstat(file.fileno()).st_mode & 0o777

    def _update_manifest(self, layout: Layout, files: dict[str, tuple[int, int]], missing: dict[str, str]) -> None:
        before = self._stored_manifest()
        self._write_manifest({**before, **layout, "files": before["files"] | files, "missing": missing})

    def _write_manifest(self, manifest: Manifest) -> None:
        if manifest != self._manifest:
            self._bucket.put_bytes(self._prefix + MANIFEST, json.dumps(manifest).encode())
            self._manifest = manifest

    def _delete(self, names: list[str]) -> None:
        if self._manifest:
            gone = set(names)
            files = {name: status for name, status in self._manifest["files"].items() if name not in gone}
            self._write_manifest({**self._manifest, "files": files})
        for name in names:
            self._bucket.delete(self._prefix + _key_of(name))

    def download_file(self, name: str, path: Path) -> None:
        """Copy one file to `path`, with its mode and time."""
        status = self._stored_manifest()["files"].get(name) if name.startswith("output/") else None
        # With no entry in the manifest, a file goes by its key. Release 0.1.0 escaped none.
        key = _key_of(name) if status else name
        self._bucket.download(self._prefix + key, path, status)

    def names(self, top: str = "") -> list[str]:
        """The names of the stored files: the one that is called `top`, or else those in the folder of that name."""
        rests = self._bucket.names(self._prefix + top)
        # A listing of `log` has `logs.txt` too.
        keys = [top + rest for rest in rests if not top or not rest or rest.startswith("/")]
        in_manifest = self._stored_manifest()["files"] if top in ("", "output") else {}
        real = {_key_of(name): name for name in in_manifest}
        return [real.get(key, key) for key in keys if key != MANIFEST]

    def download(self, top: str, target: Path) -> dict[str, str]:
        """Copy the file or folder `top`, or with "" everything, into `target`. Returns what is missing, and why."""
        names = self.names(top)
        for name in names:
            self.download_file(name, inside(target, name.removeprefix(f"{top}/")))
        if top not in ("", "output"):
            return {}
        manifest = self._stored_manifest()
        lost = manifest["files"].keys() - set(names)
        missing = manifest["missing"] | dict.fromkeys(lost, "is no longer in the bucket")
        if not top:
            apply_layout(target, manifest)
            return missing
        apply_layout(target, {"folders": below(top, manifest["folders"]), "links": below(top, manifest["links"])})
        return below(top, missing)


def let_expire(bucket: Bucket, job: str) -> None:
    """Mark the objects of a job that was fetched or dismissed, which are the only ones that ever expire."""
    if not bucket.is_the_stacks_own:
        return
    keys = []
    for prefix in (f"jobs/{job}/", f"parts/{job}/"):
        keys += [prefix + rest for rest in bucket.names(prefix)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(bucket.let_expire, keys))
    bucket.let_expire(f"records/{job}")
