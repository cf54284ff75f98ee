"""The head's side of saving: puts the files that other nodes send into the job's folder.

Of two different files of one name, that of the lower node rank keeps the name. The other becomes NAME.from-NODE.
"""

from __future__ import annotations

import filecmp
import os
import threading
from dataclasses import dataclass
from pathlib import Path

from gpupool.node.head.active_job import ActiveJob
from gpupool.protocol.job_folder import other_name
from gpupool.protocol.parts import FilesStored
from gpupool.protocol.transfer import put_in_place, receive_files
from gpupool.protocol.tree import Layout, apply_layout, check_link, scan, stamp_of
from gpupool.protocol.wire import Link
from gpupool.util.files import inside
from gpupool.util.log import ignoring


@dataclass
class _Copy:
    """Where one node's file or link lies on the head."""

    name: str
    stamp: tuple[int, int] | None
    is_own: bool = True
    """False if another node had put the same content there."""


def _same_content(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    filecmp.clear_cache()
    return filecmp.cmp(one, other, shallow=False)


class Collector:
    """Collects one attempt's files. The head's own ranks write straight into the same folder."""

    def __init__(self, job: ActiveJob, nodes: list[str]) -> None:
        """`nodes` are in the order of their ranks."""
        self._job = job
        self._nodes = nodes
        self._folder = job.folder
        earlier = scan(self._folder.path, ["output"])
        self._inherited = {name: self._stamp(name) for name in (*earlier.files, *earlier.links)}
        self._stored: dict[str, dict[str, _Copy]] = {node: {} for node in nodes}
        self._lock = threading.Lock()

    def _stamp(self, name: str) -> tuple[int, int] | None:
        try:
            return stamp_of(inside(self._folder.path, name).lstat())
        except FileNotFoundError:
            return None

    def receive(self, node: str, link: Link, layout: Layout) -> None:
        """Take a node's files, and tell it which are safe on this disk."""
        stored: list[str] = []
        try:
            self._receive(node, link, layout, stored)
        except OSError:
            link.send(FilesStored(stored, failed=True))
            raise
        link.send(FilesStored(stored, failed=False))

    def _receive(self, node: str, link: Link, layout: Layout, stored: list[str]) -> None:
        def place(draft: Path, name: str) -> None:
            with self._lock:
                self._place(node, draft, name)
            stored.append(name)

        receive_files(link, self._folder.path, durable=True, place=place)
        for name, target in layout["links"].items():
            check_link(self._folder.path, name, target)
            draft = self._folder.path / f"link-from-{node}"
            draft.unlink(missing_ok=True)
            draft.symlink_to(target)
            place(draft, name)
        # The head's own ranks may be moving these folders.
        with ignoring("making a worker's folders", FileNotFoundError):
            apply_layout(self._folder.path, {"folders": layout["folders"], "links": {}})

    def _place(self, node: str, draft: Path, name: str) -> None:
        path = inside(self._folder.path, name)
        present = self._stamp(name)
        owner = self._owner(name)
        is_free = present is None or present == self._inherited.get(name) or owner == node
        if not is_free and _same_content(draft, path):
            draft.unlink()
            self._stored[node][name] = _Copy(name, present, is_own=False)
        elif is_free:
            self._put(node, name, draft, name)
        elif owner and self._nodes.index(owner) > self._nodes.index(node):
            self._put(owner, name, path, other_name(name, owner))
            self._put(node, name, draft, name)
        else:
            self._put(node, name, draft, other_name(name, node))

    def _owner(self, name: str) -> str | None:
        """The node whose file has this name now. None if there is none, or the head's own ranks wrote it."""
        placed = _Copy(name, self._stamp(name))
        return next((node for node, files in self._stored.items() if files.get(name) == placed), None)

    def _put(self, node: str, name: str, source: Path, as_name: str) -> None:
        put_in_place(source, inside(self._folder.path, as_name))
        self._stored[node][name] = _Copy(as_name, self._stamp(as_name))
        if as_name != name:
            shown = name.removeprefix("output/")
            other = as_name.removeprefix("output/")
            self._job.remark_once(f"Several nodes wrote {shown}. That of {node} is kept as {other}.")

    def overwritten(self, node: str) -> list[str]:
        """The node's files that another has written over since they arrived, and that it must send again."""
        with self._lock:
            return [name for name, at in self._stored[node].items() if self._stamp(at.name) not in (None, at.stamp)]

    def remove(self, node: str, names: list[str]) -> None:
        """Remove what a node has deleted, unless another node has written it too."""
        with self._lock:
            # Folders come after what is in them.
            for name in sorted(names, reverse=True):
                at = self._stored[node].pop(name, None)
                shared = any(name in files and files[name].name == name for files in self._stored.values())
                with ignoring("removing what a worker has deleted", OSError):
                    if at is None:
                        os.rmdir(inside(self._folder.path, name))
                    elif at.is_own and at.stamp == self._stamp(at.name) and not (shared and at.name == name):
                        (self._folder.path / at.name).unlink()
