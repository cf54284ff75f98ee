"""Reads and changes what is mounted, without ever entering a mount, which may be dead."""

from __future__ import annotations

import logging
import subprocess
from pathlib import Path
from typing import NamedTuple

from gpupool.node.host.sharing.programs import find_fusermount

log = logging.getLogger(__name__)

UNMOUNT_SECONDS = 5


class _Mounted(NamedTuple):
    source: str
    type: str


def _mounts() -> dict[Path, _Mounted]:
    """The uppermost mount at each mount point."""
    # Here, so that an agent whose jobs mount nothing starts without it.
    import psutil

    return {Path(each.mountpoint): _Mounted(each.device, each.fstype) for each in psutil.disk_partitions(all=True)}


def source_at(path: Path) -> str | None:
    """The name of the uppermost file system that is mounted at `path`, whose parent must be free of links."""
    mounted = _mounts().get(path)
    return mounted.source if mounted else None


def type_at(path: Path) -> str:
    """The type of the file system that holds `path`, or would hold it."""
    mounts = _mounts()
    real = path.resolve()
    return next((mounts[folder].type for folder in [real, *real.parents] if folder in mounts), "")


def unmount(path: Path, source: str) -> None:
    """Detach the mount at `path` if it is `source`, also while it is in use. A failure goes to the log."""
    if source_at(path) != source:
        return
    command = [find_fusermount() or "fusermount", "-u", "-z", "--", str(path)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=UNMOUNT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("Could not unmount %s: %s", path, error)
        return
    if done.returncode:
        log.warning("Could not unmount %s: %s", path, done.stderr.strip())
