"""Keeping hold of every process that a job starts, and ending them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Collection

LINUX = sys.platform == "linux"
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if LINUX else lambda *_: 0
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def adopt_orphans() -> None:
    """A process that detaches itself becomes our child, not init's."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def fork(work: Callable[[], object]) -> int:
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def wake_on_child() -> tuple[int, int]:
    """A pipe that becomes readable when a child ends."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader, writer


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) if LINUX else os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]


def _family_tree() -> Callable[[int], list[int]]:
    if _LISTS_CHILDREN:
        return _children
    if LINUX:
        stats = {pid: _read(f"/proc/{pid}/stat") for pid in os.listdir("/proc") if pid.isdigit()}
        pairs = [[pid, stat.rpartition(")")[2].split()[1]] for pid, stat in stats.items() if stat]
    else:
        with os.popen("exec ps -A -o pid= -o ppid=") as listed:
            pairs = [line.split() for line in listed]
    return lambda parent: [int(pid) for pid, its_parent in pairs if int(its_parent) == parent]


def descendants(spare: Collection[int] = ()) -> list[int]:
    """All of ours, except the children in `spare` and theirs."""
    children = _family_tree()
    found = [pid for pid in children(os.getpid()) if pid not in spare]
    for pid in found:
        found += children(pid)
    return found


def send(pids: Collection[int], signum: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signum)


def kill_groups(leaders: Collection[int]) -> None:
    send([-leader for leader in leaders], signal.SIGKILL)


def kill_all(patience: float = 60) -> None:
    """Returns when none is left, so that their GPUs are free. One stuck in a driver is left at last."""
    deadline = time.monotonic() + patience
    while has_children() and time.monotonic() < deadline:
        send(descendants(), signal.SIGKILL)
        time.sleep(0.001)
        reap()
