"""The folder that a job is mounted on, which several nodes on one machine may have in common.

Nodes that see the same mounts use one: the first to come owns it, and the others are its guests. Nodes in different
mount namespaces each have their own, but removing the folder would detach them all, so the last to leave does that.
All of this is kept in file locks, which a killed agent gives up.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from gpupool.node.host.sharing import mount_table
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

SOURCE_PREFIX = "gpupool-"
TURN_SECONDS = 30


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _hold(path: Path) -> io.FileIO:
    """A file that counts as held until it is closed."""
    file = io.FileIO(path, "a+")
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def _is_held(path: Path) -> bool:
    try:
        with io.FileIO(path, "r+") as file:
            return not _try_to_lock(file.fileno())
    except FileNotFoundError:
        return False


class MountPoint:
    """A mount point and the lock files beside it. Its other methods are called during a `turn`."""

    def __init__(self, path: Path) -> None:
        self.path = path.parent.resolve() / path.name
        """As the table of mounts has it."""
        self._users = self.path.with_name(f"{path.name}.users")

    def _guests_of(self, source: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{source.rstrip(':')}")

    @contextlib.contextmanager
    def turn(self, seconds: float = TURN_SECONDS) -> Iterator[None]:
        """Keep the machine's other nodes from changing the mount point."""
        deadline = time.monotonic() + seconds
        parent = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            while not _try_to_lock(parent):
                if time.monotonic() > deadline:
                    raise Refused(f"waited in vain for another node to let go of {self.path}", FailureKind.NODE)
                time.sleep(0.01)
            yield
        finally:
            os.close(parent)

    def use(self) -> io.FileIO:
        """Keep the folder from being removed, until the result is closed."""
        return _hold(self._users)

    def visit(self, source: str) -> io.FileIO:
        """Be a guest of another node's mount, until the result is closed."""
        return _hold(self._guests_of(source))

    def has_guests(self, source: str) -> bool:
        """Whether another node uses the mount called `source`."""
        return _is_held(self._guests_of(source))

    def make_bare(self) -> None:
        """Make the folder, or take an earlier attempt's mount off it."""
        source = mount_table.source_at(self.path)
        if source and source.startswith(SOURCE_PREFIX):
            log.warning("An earlier attempt is still mounted at %s, and is unmounted.", self.path)
            mount_table.unmount(self.path, source)
        if source and mount_table.source_at(self.path):
            text = f"has {source} mounted at {self.path}, where the shared folder belongs. Unmount it"
            raise Refused(text, FailureKind.SETUP)
        self.path.mkdir(0o700, exist_ok=True)

    def remove_if_unused(self) -> None:
        """Remove the folder and the lock files, unless a node uses them."""
        if _is_held(self._users):
            return
        source = mount_table.source_at(self.path)
        if source and source.startswith(SOURCE_PREFIX):
            mount_table.unmount(self.path, source)
        for name in os.listdir(self.path.parent):
            if name == self._users.name or name.startswith(f"{self.path.name}.{SOURCE_PREFIX}"):
                (self.path.parent / name).unlink()
        with ignoring("removing a mount point", FileNotFoundError):
            self.path.rmdir()
