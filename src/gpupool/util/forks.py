"""Lets a client survive a fork, which copies its sockets and locks but none of its other threads."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Protocol


class ForkAware(Protocol):
    """An object that has to reset itself in a forked child."""

    def after_fork(self) -> None:
        """Let go of what belongs to the parent. It is called in the child."""


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()

NO_FORK = threading.RLock()
"""Hold this to start a process. A child forked meanwhile would keep pipes open whose end `Popen` waits for."""


def watch(thing: ForkAware) -> None:
    """Call `thing.after_fork()` in every child that is forked while it lives."""
    _watched.add(thing)


class Lock:
    """A reentrant lock that is free in a forked child, if another of the parent's threads held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        watch(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def after_fork(self) -> None:
        """Replace the lock if a thread that the child lacks holds it."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _in_child() -> None:
    NO_FORK.release()
    for thing in list(_watched):
        thing.after_fork()


os.register_at_fork(before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=_in_child)
