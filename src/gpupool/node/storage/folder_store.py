"""A folder of this machine as a store."""

from __future__ import annotations

import io
import os
import posixpath
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from gpupool.node.storage.store import NewObject
from gpupool.protocol.stored import MOST_FILES, Listing, Span, StoredFile
from gpupool.protocol.transfer import keep_status, put_in_place
from gpupool.protocol.tree import Tree, is_log, scan
from gpupool.protocol.wire import CHUNK
from gpupool.util.files import Signature, digest_of, draft_in, flush, inside, signature


class FolderStore:
    """The files below `root`, which need not exist yet. Its failures are OSError."""

    batch = 64
    at_once = 4

    def __init__(self, root: Path) -> None:
        self.root = root

    def _version(self, key: str, signed: Signature) -> str:
        # With the path, since the files of one archive often have one size and time.
        return digest_of([str(self.root), key, signed])

    def version_of(self, key: str) -> str:
        """The version that a file has now."""
        return self._version(key, signature(inside(self.root, key).stat()))

    def list(self, name: str, most: int = MOST_FILES) -> Listing:
        path = inside(self.root, name)
        if name and path.is_file():
            status = path.stat()
            return self.describe(Tree({name: signature(status)}, modes={name: stat.S_IMODE(status.st_mode)}))
        listing = self.describe(scan(self.root, [name], most=most))
        if name and path.is_dir():
            listing.folders[name] = stat.S_IMODE(path.stat().st_mode), path.stat().st_mtime_ns
        return listing

    def describe(self, tree: Tree) -> Listing:
        """What a scan of the root has found, as a listing."""
        files = {
            key: StoredFile(signed[0], tree.modes[key], signed[1], self._version(key, signed), key)
            for key, signed in tree.files.items()
        }
        return Listing(files, dict(tree.folders), dict(tree.links), dict(tree.missing))

    def describe_live(self, tree: Tree, folder: str) -> Listing:
        """A scan of a folder in which a job is writing, by names from there. Its logs can be read as they grow."""
        listing = Listing({}, tree.folders, tree.links, tree.missing)
        for name, signed in tree.files.items():
            key = f"{folder}/{name}"
            version = "" if is_log(name) else self._version(key, signed)
            listing.files[name] = StoredFile(signed[0], tree.modes[name], signed[1], version, key)
        return listing

    def get(self, spans: Sequence[Span]) -> Sequence[bytes | None]:
        return [self._read(span) for span in spans]

    def _read(self, span: Span) -> bytes | None:
        try:
            with io.FileIO(inside(self.root, span.key)) as file:
                data = os.pread(file.fileno(), span.size, span.offset)
                version = self._version(span.key, signature(os.fstat(file.fileno())))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            return None
        return data if len(data) == span.size and span.version in (None, version) else None

    def put(self, objects: Sequence[NewObject]) -> dict[str, str]:
        self.root.mkdir(parents=True, exist_ok=True)
        return self.confirm([each.key for each in objects if self._write(each)])

    def _write(self, new: NewObject) -> bool:
        with draft_in(self.root, new.mode | 0o600) as (draft, descriptor):
            new.file.seek(0)
            with open(descriptor, "wb", closefd=False) as target:
                shutil.copyfileobj(new.file, target, CHUNK)
            if not new.is_whole():
                os.unlink(draft)
                return False
            keep_status(descriptor, new.mode, new.modified)
            os.fsync(descriptor)
            put_in_place(draft, inside(self.root, new.key))
        return True

    def confirm(self, keys: Sequence[str]) -> dict[str, str]:
        """Put the names of files that were just written on the disk. Returns their versions."""
        flush({self.root / folder for key in keys for folder in Path(key).parents})
        return {key: self.version_of(key) for key in keys}

    def delete(self, keys: Sequence[str]) -> None:
        """A key may also be that of a link or an empty folder, and "" that of the root."""
        for key in keys:
            path = inside(self.root, key)
            if path.is_symlink() or not path.is_dir():
                path.unlink(missing_ok=True)
                key = posixpath.dirname(key)
                if not key:
                    continue
            self._remove_if_empty(key)

    def _remove_if_empty(self, folder: str) -> None:
        """Remove a folder and those above it while they are empty, as a bucket's folders go with their objects."""
        while True:
            try:
                os.rmdir(self.root / folder)
            except OSError:
                return  # it holds something else
            if not (folder := posixpath.dirname(folder)):
                return
