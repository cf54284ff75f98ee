"""Which processes have which files open for writing, on Linux.

This reads /proc itself, where psutil falls short. psutil has no signal masks, and no flag for a process that is
exiting. Its `open_files` looks at every file that a process has open, so it waits on any hung mount, and gives nothing
for a process that has one file which this user may not look at, as a job in a container often does.
"""

from __future__ import annotations

import os
import re
import signal
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CAN_TELL = os.path.isdir("/proc/self/fd")
# Set from the moment at which a process begins to end, which is before its files are closed.
_EXITING = 0x4


@dataclass(frozen=True)
class Writer:
    """A process that has a file open for writing."""

    pid: int
    handles_sigterm: bool

    @property
    def is_alive(self) -> bool:
        """Whether it runs and has not begun to exit, so that a file which it closed was closed on purpose."""
        try:
            status = Path(f"/proc/{self.pid}/stat").read_bytes()
        except OSError:
            return False
        flags = int(status.rpartition(b")")[2].split()[6])
        return not flags & _EXITING


def writers_below(folder: Path) -> dict[str, Writer]:
    """This user's writers of the files below `folder`, by relative name. Its path must have no link in it."""
    if not CAN_TELL:
        return {}
    prefix = f"{folder}/"
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            for path in _open_for_writing(pid, prefix):
                found[path.removeprefix(prefix)] = Writer(int(pid), _handles_sigterm(pid))
        except OSError:
            continue  # it has ended, or is another user's
    return found


def _open_for_writing(pid: str, prefix: str) -> Iterator[str]:
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{descriptor}"
        try:
            path = os.readlink(link)
            # The link's own mode says how the file was opened.
            if path.startswith(prefix) and os.lstat(link).st_mode & stat.S_IWUSR:
                yield path
        except OSError:
            continue  # it was closed just now


def _handles_sigterm(pid: str) -> bool:
    """Whether a process catches SIGTERM or ignores it."""
    masks = re.findall(rb"Sig(?:Cgt|Ign):\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes())
    sigterm = 1 << (signal.SIGTERM - 1)
    return any(int(mask, 16) & sigterm for mask in masks)
