"""Chooses the disk for a node's cache, and puts the caches of Hugging Face and torch there too."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import psutil

from gpupool.node.bootstrap import ensure_link, is_private
from gpupool.node.retire import CACHE_LINK
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.nodes import NodeSettings
from gpupool.util.files import digest_of

LOCAL_DISK = "/scratch"
"""Where set-up mounts a cloud node's NVMe."""
NETWORK_DISKS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "fuse.")
LOCAL_FOLDERS = (LOCAL_DISK, "/local", "/var/tmp")

# Each library's folder in ~/.cache, and the variable that moves it. The narrower ones that a user may set still count.
_LIBRARIES = {"huggingface": "HF_HOME", "torch": "TORCH_HOME"}


def _is_on_the_network(path: Path) -> bool:
    real = path.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda each: len(each.mountpoint)).fstype.startswith(NETWORK_DISKS)


def _fastest_disk(root: Path, settings: NodeSettings) -> Path | None:
    """A folder on a better disk than that of the node's own folder, if there is one."""
    if settings.cache:
        return Path(settings.cache).expanduser()
    if settings.is_cloud_node:
        return Path(LOCAL_DISK)
    # A scheduler may kill a node before it has cleared up, and nobody could then reach that machine's own disk.
    if settings.is_on_cluster or not _is_on_the_network(root):
        return None
    usable = [Path(each) for each in LOCAL_FOLDERS if os.access(each, os.W_OK) and not _is_on_the_network(Path(each))]
    return max(usable, key=lambda path: shutil.disk_usage(path).free, default=None)


def cache_folder(root: Path, settings: NodeSettings) -> Path:
    """Make the folder of a node's cache."""
    disk = _fastest_disk(root, settings)
    folder = disk / f"gpupool-cache-{digest_of(str(root))}" if disk else root / "cache"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if disk and not is_private(str(folder)):
            raise PermissionError(0, "It is another user's, or open to others")
    except OSError as error:
        problem = f"cannot keep its cache in {folder}: {error.strerror}. Name another folder as the pool's `cache`"
        raise Refused(problem, FailureKind.SETUP) from None
    if disk:
        ensure_link(str(root / CACHE_LINK), str(folder))
    return folder


def library_variables(folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that move libraries' caches into `folder`. One that the user has placed or filled stays."""
    moved = {}
    for library, variable in _LIBRARIES.items():
        is_placed = variable in variables or "XDG_CACHE_HOME" in variables
        if not is_placed and not os.path.isdir(os.path.expanduser(f"~/.cache/{library}")):
            moved[variable] = str(folder / library)
    return moved
