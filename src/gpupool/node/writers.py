"""Which processes have which files open for writing. Linux tells, through /proc."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import stat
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
        try:
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return False
        return not int(fields[6]) & _EXITING


def _handles_sigterm(pid: str) -> bool:
    masks = re.findall(rb"Sig(?:Cgt|Ign):\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes())
    return any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)


def writers_below(folder: Path) -> dict[str, Writer]:
    """This user's writers of the files below `folder`, by relative name."""
    prefix, found = f"{folder.resolve()}/", {}
    for pid in filter(str.isdigit, os.listdir("/proc") if CAN_TELL else []):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    link = f"/proc/{pid}/fd/{descriptor}"
                    path = os.readlink(link)
                    # The link's own mode says how the file was opened.
                    if path.startswith(prefix) and os.lstat(link).st_mode & stat.S_IWUSR:
                        found[path.removeprefix(prefix)] = Writer(int(pid), _handles_sigterm(pid))
    return found
