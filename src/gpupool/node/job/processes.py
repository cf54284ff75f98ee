"""Keeps hold of every process that a job starts, and ends them."""

from __future__ import annotations

import collections
import ctypes
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from types import ModuleType

from gpupool.node import libraries
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

LINUX = sys.platform == "linux"
# From linux/prctl.h.
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
KILL_SECONDS = 60

_prctl = ctypes.CDLL(None).prctl if LINUX else lambda *_: 0
_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_importing = threading.Lock()


def load_psutil() -> ModuleType:
    """Import psutil, which a short job never needs. A rank must not call this, since it may have a bare Python."""
    # One thread at a time, since `importable` changes `sys.path`.
    with _importing, libraries.importable():
        import psutil
    return psutil


def adopt_orphans() -> None:
    """Make a descendant that detaches itself our child, not init's."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def fork(work: Callable[[], object]) -> int:
    """Run `work` in a child process, and return the child's id."""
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
    """Make a pipe that becomes readable when a child ends."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader, writer


def reap() -> dict[int, int]:
    """Collect the children that have ended, and return the exit code of each by its id."""
    ended: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return ended
        if not pid:
            return ended
        ended[pid] = os.waitstatus_to_exitcode(status)


def uncollected_child() -> int | None:
    """The id of a child that has ended, if there is one. It is left for whoever started it to collect."""
    try:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    return ended.si_pid if ended else None


def has_children() -> bool:
    """Whether any child is left, even one that has ended and is not collected."""
    try:
        if LINUX:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        else:
            os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _children_from_kernel(pid: int) -> list[int]:
    """A process's children, as Linux lists them.

    Every job asks for them several times. psutil reads every process on the machine to answer: among only 100, that
    took 5.5 ms where this took 0.3 ms.
    """
    children: list[int] = []
    with ignoring("listing the threads of a process", OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with ignoring("listing a thread's children", OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                children += map(int, file.read().split())
    return children


def _children_from_psutil() -> Callable[[int], list[int]]:
    """A function that gives a process's children, as they are now."""
    children = collections.defaultdict(list)
    for process in load_psutil().process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)
    return lambda pid: children[pid]


def descendants(spare: Collection[int] = (), of: int | None = None) -> list[int]:
    """The ids of a process's descendants, by default this one's, except the children in `spare` and theirs."""
    children_of = _children_from_kernel if _KERNEL_LISTS_CHILDREN else _children_from_psutil()
    found = [pid for pid in children_of(of or os.getpid()) if pid not in spare]
    for pid in found:  # the list grows on the way
        found += children_of(pid)
    return found


def send_signal(pids: Collection[int], signum: int) -> None:
    """Signal those of these processes that are still there."""
    for pid in pids:
        with ignoring(f"signalling process {pid}", ProcessLookupError, PermissionError):
            os.kill(pid, signum)


def kill_groups(leaders: Collection[int]) -> None:
    """Kill the process groups that these processes lead."""
    send_signal([-leader for leader in leaders], signal.SIGKILL)


def kill_all() -> None:
    """Kill every descendant, and return when none is left, so that their GPUs are free."""
    deadline = time.monotonic() + KILL_SECONDS
    while has_children():
        if time.monotonic() > deadline:
            log.warning("Leaving processes that SIGKILL does not end, as when they are stuck in a driver")
            return
        send_signal(descendants(), signal.SIGKILL)
        time.sleep(0.001)
        reap()
