"""All that a folder holds, as a copy of it needs to know: files, folders and links."""

from __future__ import annotations

import math
import os
import posixpath
import re
import stat
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, TypeVar

from gpupool.errors import GpuPoolError
from gpupool.util.files import DRAFT, Signature, flush, inside, signature
from gpupool.util.log import ignoring

T = TypeVar("T")
# Our own drafts, and what FUSE and NFS call a deleted file that is still open.
_NOT_FILES = (DRAFT, ".fuse_hidden", ".nfs0")
_LOG = re.compile(r"(^|/)log$|\.(log|txt|out|err|csv|tsv|jsonl|ndjson|wandb)$|tfevents|mlruns.*/metrics/")


class Layout(TypedDict):
    """A folder's contents other than files."""

    folders: dict[str, tuple[int, int]]
    """Each one's mode, and its time of modification in nanoseconds."""
    links: dict[str, str]
    """Links to folders, each with its target. A link to a file counts as that file."""


@dataclass
class Tree:
    """A folder's contents, by relative name."""

    files: dict[str, Signature] = field(default_factory=dict)
    folders: dict[str, tuple[int, int]] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """What a copy will lack, each with the reason."""
    modes: dict[str, int] = field(default_factory=dict)
    """Of the files."""
    file_links: set[str] = field(default_factory=set)
    """Those of the files that are links."""

    @property
    def layout(self) -> Layout:
        """Its folders and links."""
        return {"folders": self.folders, "links": self.links}

    @property
    def is_empty(self) -> bool:
        """Whether the folder holds nothing at all."""
        return not (self.files or self.folders or self.links or self.missing)

    def add_files(self, *paths: Path) -> None:
        """Add those of these that exist. They lie at the top of the folder."""
        for path in paths:
            try:
                status = path.stat()
            except FileNotFoundError:
                continue
            self.files[path.name] = signature(status)
            self.modes[path.name] = stat.S_IMODE(status.st_mode)

    def below(self, folder: str) -> Tree:
        """The part that lies in one of its folders."""
        return Tree(
            below(folder, self.files),
            below(folder, self.folders),
            below(folder, self.links),
            below(folder, self.missing),
            below(folder, self.modes),
        )


def below(folder: str, by_name: dict[str, T]) -> dict[str, T]:
    """The items whose names lie in `folder`, by their names from there."""
    prefix = f"{folder}/"
    return {name.removeprefix(prefix): value for name, value in by_name.items() if name.startswith(prefix)}


def parents_of(names: Iterable[str]) -> set[str]:
    """All the folders that these names lie in."""
    found: set[str] = set()
    for name in names:
        while (name := posixpath.dirname(name)) and name not in found:
            found.add(name)
    return found


def is_log(name: str) -> bool:
    """Whether a file is of a kind that only grows, so that any start of it is worth having."""
    return bool(_LOG.search(name))


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    """The part of a signature that a rename leaves alone, and that a copy keeps."""
    return status.st_size, status.st_mtime_ns


def scan(root: Path, tops: Iterable[str] = ("",), skip: Container[str] = (), most: float = math.inf) -> Tree:
    """What lies in these folders of `root`. A link may lead anywhere within its own one of them.

    It leaves out the names in `skip`, and enters no further folder once it has over `most` files.
    """
    tree = Tree()
    for top in tops:
        folders = [top]
        while folders and len(tree.files) <= most:
            folder = folders.pop()
            try:
                with os.scandir(os.path.join(root, folder)) as entries:
                    for entry in entries:
                        name = posixpath.join(folder, entry.name)
                        if name not in skip:
                            _add(tree, name, entry, root, top)
                        if name in tree.folders:
                            folders.append(name)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except PermissionError:
                tree.missing[folder] = "cannot be read"
    return tree


def _add(tree: Tree, name: str, entry: os.DirEntry[str], root: Path, top: str) -> None:
    if entry.name.startswith(_NOT_FILES):
        return
    try:
        status = entry.stat()
    except OSError:
        if entry.is_symlink():
            tree.missing[name] = "is a link that leads nowhere"
        return
    if stat.S_ISREG(status.st_mode):
        tree.files[name] = signature(status)
        tree.modes[name] = stat.S_IMODE(status.st_mode)
        if entry.is_symlink():
            tree.file_links.add(name)
    elif not stat.S_ISDIR(status.st_mode):
        tree.missing[name] = "is neither a file nor a folder"
    elif not entry.is_symlink():
        tree.folders[name] = stat.S_IMODE(status.st_mode), status.st_mtime_ns
    elif (target := Path(entry.path).resolve()).is_relative_to((root / top).resolve()):
        tree.links[name] = os.path.relpath(target, Path(entry.path).parent.resolve())
    else:
        tree.missing[name] = f"is a link to {target}, a folder that is not saved"


def flush_tree(root: Path, tree: Tree) -> None:
    """Wait until all of it is on the disk."""
    names = {*tree.files, *tree.folders, *tree.links}
    flush([root / name for name in names | {posixpath.dirname(name) for name in names}])


def check_link(root: Path, name: str, target: str) -> None:
    """Refuse a link that could lead out of `root`, since later files would be written through it."""
    parent = posixpath.dirname(name)
    is_under_a_link = (root / parent).resolve() != root.resolve() / parent
    if is_under_a_link or target != posixpath.normpath(target):
        raise GpuPoolError(f"The link {name!r} points outside its folder.")
    inside(root, posixpath.normpath(posixpath.join(parent, target)))


def apply_layout(root: Path, layout: Layout) -> None:
    """Make the folders and links. This comes after the files, because each new one changes its folder's time."""
    for name in layout["folders"]:
        path = inside(root, name)
        if path.is_symlink():
            path.unlink()
        path.mkdir(parents=True, exist_ok=True)
    for name, target in layout["links"].items():
        check_link(root, name, target)
        path = inside(root, name)
        if path.is_symlink():
            path.unlink()
        path.symlink_to(target)
    for name, (mode, modified) in layout["folders"].items():
        # Some file systems keep no modes, and a folder of someone else's takes neither.
        with ignoring("setting a folder's mode and time", PermissionError):
            os.chmod(root / name, mode & 0o777 | 0o700)
            os.utime(root / name, ns=(modified, modified))
