"""One source's files in a node's cache, and the index that says which content each has."""

from __future__ import annotations

import json
import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from gpupool.protocol.stored import Listing
from gpupool.protocol.tree import stamp_of
from gpupool.util.files import listing, write_whole
from gpupool.util.log import ignoring


class Entry(NamedTuple):
    """What a file held when it had this size and time."""

    content: str
    size: int
    modified: int


class CachedCopy:
    """A folder of the cache: `files/`, and `index`, which has a line for each file. Its time is that of the last use.

    Its name starts with the digest of its source, and then says whether jobs may write to it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = path / "files"
        self.is_writable = path.name.split(".")[1] == "rw"
        self.users = 0
        self.holds: str | None = None
        """The digest of the listing that its users have asked for."""
        self._index = path / "index"
        self._size: int | None = None
        self._lock = threading.Lock()

    def entries(self) -> dict[str, Entry]:
        """The index. A file may have changed since: see `is_intact`."""
        entries = {}
        with ignoring("reading a cached copy's index", FileNotFoundError), self._index.open("rb") as lines:
            for line in lines:
                # A crash can leave a part of one.
                with ignoring("reading a line of a cached copy's index", ValueError, TypeError):
                    name, *fields = json.loads(line)
                    entries[name] = Entry(*fields)
        return entries

    def is_intact(self, name: str, entry: Entry) -> bool:
        """Whether a file is still as its entry says."""
        try:
            return stamp_of(os.lstat(self.files / name)) == entry[1:]
        except (FileNotFoundError, NotADirectoryError):
            return False

    def note(self, name: str, content: str, stamp: tuple[int, int] | None = None) -> None:
        """Add a file to the index at once, so that a transfer which breaks off need not bring it again."""
        line = json.dumps([name, content, *(stamp or stamp_of(os.lstat(self.files / name)))])
        with self._lock, self._index.open("a") as index:
            index.write(f"\n{line}")
            self._size = None

    def keep_only(self, wanted: Listing) -> set[str]:
        """Remove all that is not in `wanted` with the same content. Returns the names of the files that stay."""
        entries = self.entries()
        kept = {
            name: entry
            for name, entry in entries.items()
            if name in wanted.files and wanted.files[name].content == entry.content and self.is_intact(name, entry)
        }
        self.files.mkdir(parents=True, exist_ok=True)
        _remove_all_but(self.files, "", kept)
        write_whole(self._index, _lines(kept))
        self._size = None
        return set(kept)

    @property
    def size(self) -> int:
        """Of its files."""
        if self._size is None:
            self._size = sum(signed[0] for signed in listing(self.files).values())
        return self._size

    def mark_used(self) -> None:
        """Note that a job has just had it."""
        with ignoring("noting a cached copy's use", OSError):
            os.utime(self.path)
        if self.is_writable:
            self._size = None


def _lines(entries: Mapping[str, Entry]) -> Iterator[bytes]:
    yield "\n".join(json.dumps([name, *entry]) for name, entry in entries.items()).encode()


def _remove_all_but(root: Path, folder: str, kept: Mapping[str, Entry]) -> bool:
    """Returns whether anything stays in the folder."""
    stays = False
    for entry in [*os.scandir(root / folder)]:
        name = folder + entry.name
        if not entry.is_dir(follow_symlinks=False):
            if name in kept:
                stays = True
            else:
                os.unlink(entry)
        elif _remove_all_but(root, f"{name}/", kept):
            stays = True
        else:
            shutil.rmtree(entry)
    return stays
