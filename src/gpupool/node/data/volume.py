"""A volume that a job is using on this node: its copy in the cache, from which the job's changes go back."""

from __future__ import annotations

import posixpath
import shutil
from collections.abc import Iterable
from pathlib import Path

from gpupool.node.data.cached_copy import CachedCopy
from gpupool.node.data.sources import SourceContent
from gpupool.node.storage.bulk import Progress, delete_all
from gpupool.node.storage.finished import FileWatch
from gpupool.node.storage.upload import LocalFile, upload
from gpupool.protocol.job_folder import UNFINISHED
from gpupool.protocol.request import DataSource
from gpupool.protocol.stored import StoredFile
from gpupool.protocol.tree import Tree, parents_of, scan


class VolumeCopy:
    """Sends back only the files that the job has changed, so two jobs that write different ones both keep theirs."""

    def __init__(
        self, source: DataSource, content: SourceContent, copy: CachedCopy, root: Path, sees_writers: bool
    ) -> None:
        """`root` is where the copy's files lie while the job runs."""
        self.source = source
        self.watch = FileWatch(root, lambda: scan(root), sees_writers=sees_writers)
        self._content = content
        self._copy = copy
        self._root = root
        self._published = dict(self.watch.finished().files)
        self._versions = {name: file.version for name, file in content.listing.files.items()}

    def _key(self, name: str) -> str:
        return posixpath.join(self._content.folder, name)

    def unpublished(self, tree: Tree) -> list[str]:
        """The files that the volume lacks, as they are in `tree`."""
        return [name for name, signed in tree.files.items() if self._published.get(name) != signed]

    def publish(self, tree: Tree, progress: Progress) -> dict[str, str]:
        """Make the volume as `tree` is, wherever the job has changed it. Returns what was not stored, and why."""
        names = {self._key(name): name for name in self.unpublished(tree) if not name.endswith(UNFINISHED)}

        def stored(key: str, version: str) -> None:
            name = names[key]
            size, modified, _ = self._published[name] = tree.files[name]
            self._versions[name] = version
            self._copy.note(name, StoredFile(size, 0, modified, version).content, (size, modified))

        files = {key: LocalFile(self._root / name, tree.files[name]) for key, name in names.items()}
        present = {*tree.files, *tree.missing, *(name.removesuffix(UNFINISHED) for name in tree.files)}
        deleted = self._published.keys() - present
        # A file may have taken a folder's name, or a folder a file's. The rest go only once their successors are there.
        in_the_way = {name for name in deleted if name in tree.folders or parents_of([name]) & tree.files.keys()}
        self._delete(in_the_way)
        failed = upload(self._content.store, files, progress, stored)
        if not failed:
            self._delete(deleted - in_the_way)
        return {names[key]: why for key, why in failed.items()}

    def _delete(self, names: set[str]) -> None:
        """Delete these from the volume, except what another job has written since this one read it."""
        if not names:
            return
        store = self._content.store
        now = store.list(self._content.folder).files
        keys = {self._key(name): self._versions[name] for name in names}
        delete_all(store, [key for key, version in keys.items() if key in now and now[key].version == version])
        for name in names:
            del self._published[name]

    def move_to(self, folder: Path, names: Iterable[str]) -> None:
        """Move files that the volume is not to get, or cannot."""
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._root / name, folder / name)
