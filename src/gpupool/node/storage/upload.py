"""Copies files from this machine to a store, each as a plain object under its own name."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpupool.node.storage.bulk import Batches, Progress
from gpupool.node.storage.store import NewObject, Store
from gpupool.protocol.tree import Tree, stamp_of
from gpupool.util.files import Signature

CHANGED = "changed while it was copied"
UNREADABLE = "cannot be read"


@dataclass(frozen=True)
class LocalFile:
    """A file on this machine, as it was when it was listed."""

    path: Path
    signed: Signature

    @property
    def version(self) -> str:
        """Changes with every write."""
        return "{}-{}-{}".format(*self.signed)


def local_files(root: Path, tree: Tree, prefix: str = "") -> dict[str, LocalFile]:
    """The files that a scan of `root` has found, each name after `prefix`."""
    return {prefix + name: LocalFile(root / name, signed) for name, signed in tree.files.items()}


def upload(
    store: Store, files: Mapping[str, LocalFile], progress: Progress, on_stored: Callable[[str, str], None]
) -> dict[str, str]:
    """Store the files that are still as they were listed. Returns the others, each with the reason.

    `on_stored` is given each key and its new version, from any thread.
    """
    missing: dict[str, str] = {}

    def put(keys: list[str]) -> None:
        with contextlib.ExitStack() as opened:
            objects = []
            for key in keys:
                try:
                    file = opened.enter_context(io.FileIO(files[key].path))
                except (FileNotFoundError, PermissionError) as error:
                    missing[key] = UNREADABLE if isinstance(error, PermissionError) else CHANGED
                    continue
                mode, signed = os.fstat(file.fileno()).st_mode & 0o777, files[key].signed
                objects.append(NewObject(key, file, mode, signed[1], functools.partial(_has_stamp, file, signed)))
            versions = store.put(objects)
        for new in objects:
            if new.key in versions:
                on_stored(new.key, versions[new.key])
            else:
                missing[new.key] = CHANGED

    progress.total += sum(file.signed[0] for file in files.values())
    with Batches[str](store, put, progress) as batches:
        for key, file in files.items():
            batches.add(key, file.signed[0])
    return missing


def _has_stamp(file: io.FileIO, signed: Signature) -> bool:
    return stamp_of(os.fstat(file.fileno())) == signed[:2]
