"""A node's cache of the data that its jobs have used, so that no content is fetched twice."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import shutil
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpupool.node.data.cached_copy import CachedCopy
from gpupool.node.storage.bulk import PATIENT_PAUSES, Progress
from gpupool.node.storage.download import Download
from gpupool.node.storage.store import Store, StoreError
from gpupool.protocol.stored import Listing, StoredFile
from gpupool.protocol.transfer import keep_status
from gpupool.protocol.tree import apply_layout
from gpupool.util.files import digest_of, inside, modified
from gpupool.util.log import ignoring
from gpupool.util.units import show_bytes

SHARE_OF_DISK = 0.5
SHARE_OF_OWN_DISK = 0.8


class NoRoom(Exception):
    """Data does not fit on the cache's disk."""


class SourceChanged(StoreError):
    """A source's files were no longer as they were listed."""


class Cache:
    """The folders `copies/` and `libraries/`. Past its limit, what was used longest ago goes.

    Jobs that only read a source share one copy of it. A job that may write has a copy to itself.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._given_limit: float | None = None
        self._share = SHARE_OF_DISK
        self.libraries = folder / "libraries"
        self._copies = [CachedCopy(path) for path in sorted(folder.glob("copies/*.*.*"))]
        self._lock = threading.Lock()
        self._filling: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)

    def configure(self, limit_gib: float | None, has_disk_to_itself: bool) -> None:
        """Set its limit. With None, that is a share of the room that it has."""
        self._given_limit = limit_gib and limit_gib * 2**30
        self._share = SHARE_OF_OWN_DISK if has_disk_to_itself else SHARE_OF_DISK

    @property
    def limit(self) -> float:
        """The most bytes that it keeps."""
        return self._given_limit or self._share * self.capacity()

    def capacity(self) -> int:
        """The most that it could hold now, whatever its limit: data that a job is using may exceed that."""
        return shutil.disk_usage(self.folder).free + sum(copy.size for copy in list(self._copies))

    @contextlib.contextmanager
    def borrow(
        self, source: str, store: Store, wanted: Listing, writable: bool, progress: Progress
    ) -> Iterator[CachedCopy]:
        """Lend a copy that holds a listing of `store`. `source` tells what it is a copy of."""
        kind = f"{source}.{'rw' if writable else 'ro'}."
        digest = digest_of([{name: file.content for name, file in wanted.files.items()}, wanted.links])
        # A second job waits, and then finds here what the first has fetched.
        while not self._filling[source].acquire(timeout=0.2):
            progress.check()
        try:
            copy = self._take(kind, None if writable else digest)
            try:
                if copy.users == 1:
                    self._fill(copy, store, wanted, progress)
                    copy.holds = digest
            except BaseException:
                self._give_back(copy)
                raise
        finally:
            self._filling[source].release()
        try:
            yield copy
        finally:
            self._give_back(copy)

    def _take(self, kind: str, shareable: str | None) -> CachedCopy:
        with self._lock:
            fitting = [copy for copy in self._copies if copy.path.name.startswith(kind)]
            shared = [copy for copy in fitting if copy.users and shareable and copy.holds == shareable]
            idle = sorted((copy for copy in fitting if not copy.users), key=lambda copy: -modified(copy.path))
            if not (shared or idle):
                idle = [CachedCopy(self.folder / "copies" / f"{kind}{os.urandom(4).hex()}")]
                self._copies += idle
            copy = (shared or idle)[0]
            copy.users += 1
            return copy

    def _give_back(self, copy: CachedCopy) -> None:
        copy.mark_used()
        with self._lock:
            copy.users -= 1
        self._evict(to_size=self.limit)

    def _fill(self, copy: CachedCopy, store: Store, wanted: Listing, progress: Progress) -> None:
        kept = copy.keep_only(wanted)
        mode_mask = 0o777 if copy.is_writable else 0o555
        lacking = {
            name: replace(file, mode=file.mode & mode_mask) for name, file in wanted.files.items() if name not in kept
        }
        with ignoring("copying from other cached copies", OSError):
            self._take_from_others(copy, lacking, progress)
        if lacking:
            self._make_room(sum(file.size for file in lacking.values()))

        def arrived(name: str) -> None:
            copy.note(name, lacking[name].content)

        missing = Download(store, copy.files, progress, pauses=PATIENT_PAUSES, on_arrival=arrived).run(lacking)
        for name, why in missing.items():
            raise SourceChanged(f"{name} {why}")
        apply_layout(copy.files, wanted.layout)

    def _take_from_others(self, copy: CachedCopy, lacking: dict[str, StoredFile], progress: Progress) -> None:
        """Take the content that any other copy has, and remove its names from `lacking`."""
        names_by_content = collections.defaultdict(list)
        for name, file in lacking.items():
            names_by_content[file.content].append(name)
        for other in list(self._copies):
            if other is copy or not lacking:
                continue
            for held, entry in other.entries().items():
                for name in list(names_by_content.get(entry.content, ())):
                    progress.check()
                    if name in lacking and other.is_intact(held, entry):
                        target = inside(copy.files, name)
                        _duplicate(other.files / held, target, lacking[name], copy.is_writable or other.is_writable)
                        # Its job may have begun to write to it meanwhile.
                        if other.is_intact(held, entry):
                            copy.note(name, entry.content)
                            del lacking[name]

    def _make_room(self, size: int) -> None:
        self._evict(to_size=max(self.limit - size, 0))
        if (short := size - shutil.disk_usage(self.folder).free) > 0:
            self._evict(to_size=0, most=short)
        if size > (free := shutil.disk_usage(self.folder).free):
            raise NoRoom(f"needs {show_bytes(size)} more, and {self.folder} has {show_bytes(free)} free")

    def _evict(self, to_size: float, most: float = math.inf) -> None:
        """Remove unused copies, until the cache is no larger than `to_size` or `most` bytes have gone."""
        copies = sorted(self._copies, key=lambda copy: modified(copy.path))
        excess = min(sum(copy.size for copy in copies) - to_size, most)
        for copy in copies:
            with self._lock:
                if excess <= 0 or copy.users or copy not in self._copies:
                    continue
                self._copies.remove(copy)
            excess -= copy.size
            shutil.rmtree(copy.path, ignore_errors=True)

    def trim(self) -> None:
        """Bring the copies and the libraries' downloads together within the limit. No job may be running."""
        downloads = {path: _size_and_last_use(path) for path in self.libraries.glob("*/*/*") if path.is_dir()}
        total = sum(size for size, _ in downloads.values())
        last_uses = [(modified(copy.path), copy.size, None) for copy in list(self._copies)]
        total += sum(size for _, size, _ in last_uses)
        candidates = [*last_uses, *((used, size, path) for path, (size, used) in downloads.items())]
        limit = self.limit
        for _, size, download in sorted(candidates, key=lambda each: each[0]):
            if total <= limit:
                return
            total -= size
            if download:
                shutil.rmtree(download, ignore_errors=True)
            else:
                self._evict(to_size=0, most=size)


def _size_and_last_use(folder: Path) -> tuple[int, float]:
    statuses = [path.lstat() for path in folder.rglob("*") if not path.is_dir()]
    return sum(each.st_size for each in statuses), max((each.st_atime for each in statuses), default=0)


def _duplicate(source: Path, target: Path, file: StoredFile, may_be_written: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if not may_be_written:
        os.link(source, target)
        return
    shutil.copyfile(source, target)
    with target.open("rb") as copied:
        keep_status(copied.fileno(), file.mode, file.modified)
