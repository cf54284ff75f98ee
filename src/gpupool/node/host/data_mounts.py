"""Puts a job's data in its working folder. Each source is a link there, to a copy in the node's cache."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from gpupool.node.data.cache import Cache, SourceChanged
from gpupool.node.data.cached_copy import CachedCopy
from gpupool.node.data.sources import SourceContent, explaining, read_source, refusal
from gpupool.node.data.volume import VolumeCopy
from gpupool.node.host.host import Host
from gpupool.node.host.part_folders import PartFolders
from gpupool.node.storage.bulk import Progress
from gpupool.protocol.parts import RunPart
from gpupool.protocol.request import DataSource, SourceKind
from gpupool.protocol.tree import scan
from gpupool.util.files import digest_of
from gpupool.util.log import ignoring
from gpupool.util.units import count, show_bytes

# Another job may change a volume between its listing and its copy. Each further try fetches only what has changed.
LISTINGS = 5


class DataMounts:
    """One part's data. What it borrows goes back when `cleanup` closes.

    Where nodes share their folders, each still reads from its own cache, and the volumes are the first node's.
    """

    def __init__(
        self,
        host: Host,
        order: RunPart,
        folders: PartFolders,
        cleanup: contextlib.ExitStack,
        remark: Callable[[str], None],
        is_stopped: Callable[[], bool],
    ) -> None:
        self.volumes: list[VolumeCopy] = []
        self.outside: list[Path] = []
        """The folders that the links lead to, which a container must see too."""
        self._host = host
        self._order = order
        self._folders = folders
        self._cleanup = cleanup
        self._remark = remark
        self._is_stopped = is_stopped
        self._read_only: list[tuple[DataSource, SourceContent, CachedCopy]] = []

    def mount_all(self) -> None:
        """Fetch what the cache lacks, and make the links."""
        for index, source in enumerate(self._order.request.data):
            if source.kind is SourceKind.PATH:
                self._link(source, self._shared_path(source))
            elif source.kind is not SourceKind.VOLUME:
                self._link(source, self._read_only_copy(index, source))
            elif self._folders.has_own:
                self._link(source, self._volume(index, source))

    def _shared_path(self, source: DataSource) -> Path:
        volume = self._host.stores.path_of(source.place)
        if not volume.is_dir():
            raise refusal(source, f"it has no folder {volume}. Make or mount it on every host")
        if not os.path.lexists(volume / source.name):
            (volume / source.name).mkdir(parents=True, exist_ok=True)
        self.outside.append(volume)
        return volume / source.name

    def _borrow(self, cache: Cache, source: DataSource, writable: bool) -> tuple[SourceContent, CachedCopy]:
        node = self._host.name
        progress = Progress(f"Node {node} is fetching {source.path}", self._remark, self._is_stopped)
        identity = digest_of([source.place.url, source.name])
        with explaining(source):
            for tries_left in reversed(range(LISTINGS)):
                content = read_source(self._host.stores, source, self._order.secrets)
                borrowed = cache.borrow(identity, content.store, content.listing, writable, progress)
                try:
                    copy = self._cleanup.enter_context(borrowed)
                    break
                except SourceChanged:
                    if not tries_left:
                        raise
        for name, why in sorted(content.listing.missing.items())[:10]:
            self._remark(f"{source.path} lacks {name}, which {why}.")
        if progress.done:
            files = count(len(content.listing.files), "file")
            self._remark(f"Node {node} has fetched {show_bytes(progress.done)} for {source.path}, which has {files}.")
        self.outside.append(copy.path)
        return content, copy

    def _read_only_copy(self, index: int, source: DataSource) -> Path:
        content, copy = self._borrow(self._host.cache, source, writable=False)
        self._read_only.append((source, content, copy))
        target = copy.files / (content.only_file or "")
        if not self._order.shares_folders:
            return target
        # One link in the shared folder has to lead each node to its own copy.
        alias = self._folders.meeting_point / f"data-{index}"
        with ignoring("linking data that a node on the same machine has linked", FileExistsError):
            alias.symlink_to(target)
            self._cleanup.callback(alias.unlink, missing_ok=True)
        return alias

    def _volume(self, index: int, source: DataSource) -> Path:
        is_shared = self._order.shares_folders
        content, copy = self._borrow(self._host.near_cache if is_shared else self._host.cache, source, writable=True)
        root = copy.files
        if is_shared:
            root = Path(shutil.move(copy.files, self._folders.run / f"volume-{index}"))
            self._cleanup.callback(shutil.move, root, copy.files)
        self.volumes.append(VolumeCopy(source, content, copy, root, sees_writers=not is_shared))
        target = root / (content.only_file or "")
        # The other nodes may see the shared folder at another path.
        return Path(os.path.relpath(target, self._folders.path_of(source.path).parent)) if is_shared else target

    def _link(self, source: DataSource, target: Path) -> None:
        if self._folders.has_own:
            try:
                self._folders.link_data(source.path, target)
            except (FileExistsError, NotADirectoryError):
                raise refusal(source, "the job has a file of that name. Choose another path") from None

    def keep_strays(self, output: Path) -> None:
        """Copy to `output` the files that the job has added to data that it could only read."""
        for source, content, copy in self._read_only:
            strays = sorted(scan(copy.files).files.keys() - content.listing.files.keys())
            strays = [name for name in strays if "__pycache__/" not in name]
            for name in strays:
                target = output / source.path / name
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(copy.files / name, target)
            if strays:
                self._remark(f"Only volumes can be written to, so the new files in {source.path} go to the output.")
