"""Reads and changes what is mounted, without ever entering a mount, which may be dead."""

from __future__ import annotations

import logging
import subprocess
from pathlib import Path

import psutil

from gpupool.node.host.sharing.programs import find_fusermount

log = logging.getLogger(__name__)

UNMOUNT_SECONDS = 5


def source_at(path: Path) -> str | None:
    """The name of the uppermost file system that is mounted at `path`, whose parent must be free of links."""
    sources = [mount.device for mount in psutil.disk_partitions(all=True) if mount.mountpoint == str(path)]
    return sources[-1] if sources else None


def type_at(path: Path) -> str:
    """The type of the file system that holds `path`, or would hold it."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((types[folder] for folder in [real, *real.parents] if folder in types), "")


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
