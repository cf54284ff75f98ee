"""A node's use of a mount, from making or finding it to removing it, and what a killed agent left of that."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from gpupool.node.host.sharing import mount_table
from gpupool.node.host.sharing.mount_point import SOURCE_PREFIX, MountPoint
from gpupool.node.host.sharing.sshfs import Sshfs
from gpupool.node.host.sharing.waiting import LEAVE_SECONDS, LOOK_SECONDS
from gpupool.protocol.failures import Refused
from gpupool.protocol.wire import Link
from gpupool.util.files import digest_of
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

TIDY_SECONDS = 2


def remove_leftovers(records: Path) -> None:
    """Unmount and remove the mount points that `records` names."""
    if not records.is_dir():
        return
    for record in records.iterdir():
        with ignoring("removing what a killed agent had mounted", OSError, Refused):
            _remove(record)


def _remove(record: Path) -> None:
    """Remove a record's mount, its mount point if no other node uses that, and the record."""
    point = MountPoint(record.readlink())
    mount_table.unmount(point.path, f"{record.name}:")
    if point.path.parent.is_dir():
        with point.turn(TIDY_SECONDS):
            point.remove_if_unused()
    record.unlink()


class Mount:
    """The shared folder at a mount point, through an sshfs of this node's or of another on the same machine."""

    def __init__(self, token: str, path: Path, records: Path, say: Callable[[str], None]) -> None:
        self.loss: Refused | None = None
        """Why the mount stopped working while it was in use."""
        self._point = MountPoint(path)
        self._attempt = f"{SOURCE_PREFIX}{digest_of(token)}-"
        self._record = records / f"{self._attempt}{secrets.token_hex(4)}"
        """A link to the mount point, named after the mount, for the agent that follows a killed one."""
        self._source = f"{self._record.name}:"
        self._say = say
        self._sshfs: Sshfs | None = None
        self._held = contextlib.ExitStack()
        self._is_over = False
        self._lock = threading.Lock()

    def open(self, link: Link) -> None:
        """Mount the folder over `link`, or close that if another node has mounted it here."""
        point = self._point
        with contextlib.ExitStack() as unused:
            unused.callback(link.close)
            self._record.parent.mkdir(exist_ok=True)
            os.symlink(point.path, self._record)
            with point.turn():
                self._held.enter_context(point.use())
                source = mount_table.source_at(point.path)
                if source and source.startswith(self._attempt):
                    self._held.enter_context(point.visit(source))
                    return
                point.make_bare()
                self._sshfs = Sshfs(link, point.path, self._source)
                unused.pop_all()
                self._sshfs.wait_until_mounted()
        self.fail_on(self._sshfs.loss)

    def fail_on(self, loss: Future[Refused]) -> None:
        """Make every use of the mount fail as soon as `loss` has a result."""
        loss.add_done_callback(self._fail)

    def _fail(self, loss: Future[Refused]) -> None:
        with self._lock:
            if self._is_over:
                return
            self._is_over = True
            self.loss = loss.result()
        if self._sshfs:
            self._sshfs.kill()
        log.warning("This node %s.", self.loss)
        self._say(f"{self._point.path} gives errors from now on: this node {self.loss}.")

    def close(self) -> None:
        """Wait for the mount's guests, and leave nothing behind. It may follow an `open` that failed."""
        if self._sshfs:
            with ignoring("waiting for a mount's guests", OSError):
                self._wait_for_guests()
        with self._lock:
            self._is_over = True
        if self._sshfs:
            self._sshfs.close()
        self._held.close()
        try:
            _remove(self._record)
        except (OSError, Refused) as error:
            log.warning("Could not remove the mount point %s: %s", self._point.path, error)

    def _wait_for_guests(self) -> None:
        deadline = time.monotonic() + LEAVE_SECONDS
        while not self.loss and time.monotonic() < deadline:
            with ignoring("looking for a mount's guests", Refused), self._point.turn(TIDY_SECONDS):
                if not self._point.has_guests(self._source):
                    # In the same turn, so that no guest arrives in between.
                    with self._lock:
                        self._is_over = True
                    mount_table.unmount(self._point.path, self._source)
                    return
            time.sleep(LOOK_SECONDS)
