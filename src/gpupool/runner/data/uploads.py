"""Sends a folder of the caller's to the store from which a job's nodes fetch it. Only what is new there is sent."""

from __future__ import annotations

import os
from pathlib import Path

from gpupool.errors import GpuPoolError, SpecError
from gpupool.node.storage.bulk import Progress
from gpupool.node.storage.download import read_object
from gpupool.node.storage.manifests import SavedListing, decode_saved
from gpupool.node.storage.pieces import PieceWriter
from gpupool.node.storage.snapshots import content_digest
from gpupool.node.storage.store import Store, write_object
from gpupool.node.storage.upload import local_files
from gpupool.protocol.codec import to_json
from gpupool.protocol.stored import MOST_FILES
from gpupool.protocol.tree import Tree, scan

_LATEST = "latest.json"


def read_local(path: Path, label: str) -> tuple[Path, Tree]:
    """A local folder and all that is in it, or a file's folder and that file. Raises SpecError if it cannot be sent."""
    if path.is_file():
        tree = Tree()
        tree.add_files(path)
        return path.parent, tree
    if not path.is_dir():
        raise SpecError(f"There is no file or folder {path}, which {label} names. Check the path.")
    tree = scan(path, most=MOST_FILES)
    if len(tree.files) > MOST_FILES:
        raise SpecError(f"{label} has over {MOST_FILES:,} files. Name a part of it, or pack them into archives.")
    for name, why in sorted(tree.missing.items()):
        raise SpecError(f"{os.path.join(label, name)} {why.replace('not saved', 'outside')}. Name that by itself.")
    return path, tree


def send_folder(store: Store, root: Path, tree: Tree, progress: Progress) -> str:
    """Store what `read_local` has found. Returns the key of its listing, which later uploads leave as it is."""
    stored = read_object(store, _LATEST)
    before = decode_saved(SavedListing, stored, _LATEST).files if stored else {}
    local = local_files(root, tree)
    writer = PieceWriter(store, "pieces")
    if any(name not in before or before[name].version != file.version for name, file in local.items()):
        writer.know_of(store.list("pieces").files)
    written, failed = writer.write(local, before, progress)
    for name, why in failed.items():
        raise GpuPoolError(f"{root / name} {why}. Submit the job again once it is whole, and can be read.")
    files = before | written
    content = to_json(SavedListing({name: files[name] for name in sorted(local)}, tree.folders, tree.links))
    key = f"listings/{content_digest(content)}.json"
    if content != stored:
        write_object(store, key, content)
        write_object(store, _LATEST, content)
    # A head keeps the folder for as long as this is new.
    write_object(store, "used", b"")
    return key
