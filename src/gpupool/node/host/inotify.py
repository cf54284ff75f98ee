"""Learns from the kernel whether folders were written to, which saves reading them to find out."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

# inotify's MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE and DELETE_SELF.
_ANY_WRITE = 0x7CE
# Watches come out of an allowance that the user's other programs share.
MOST_FOLDERS = 2000
_libc = ctypes.CDLL(None)


class WriteWatcher:
    """Watches folders for writes. If it cannot, as on macOS or past the kernel's limits, it always reports one."""

    def __init__(self) -> None:
        self._descriptor = -1

    @property
    def is_set(self) -> bool:
        """Whether it is watching."""
        return self._descriptor >= 0

    def set(self, folders: Iterable[Path]) -> None:
        """Watch these folders too, but not the folders in them, from now on."""
        paths = [*map(os.fsencode, folders)]
        if len(paths) > MOST_FOLDERS or not hasattr(_libc, "inotify_init1"):
            self.close()
            return
        if not self.is_set:
            self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if any(_libc.inotify_add_watch(self._descriptor, path, _ANY_WRITE) < 0 for path in paths):
            self.close()
        self.saw_write()

    def saw_write(self) -> bool:
        """Whether anything may have been written since it was last asked."""
        if not self.is_set:
            return True
        written = False
        try:
            while os.read(self._descriptor, 1 << 16):
                written = True
        except BlockingIOError:
            pass  # there are no more events
        return written

    def close(self) -> None:
        """Stop watching."""
        if self.is_set:
            os.close(self._descriptor)
        self._descriptor = -1
