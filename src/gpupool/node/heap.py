"""Returns the agent's memory to the system after a job, where Python and glibc would keep it."""

from __future__ import annotations

import ctypes
import gc
import threading

import psutil

from gpupool.util.threads import repeat

M_ARENA_MAX = -8
PAUSE_SECONDS = 5
# Below this, a collection would cost more than it frees.
SMALL_BYTES = 40 << 20

_job_has_ended = threading.Event()


def after_job() -> None:
    """Note that a job's objects are garbage now. They refer to each other, and an idle Python never collects those."""
    _job_has_ended.set()


def keep_heap_small() -> None:
    """Call this before any thread starts.

    glibc gives threads several heaps, and trims the end of only the first. After a transfer each would keep its 8 MB
    buffers for good. Python's threads take turns anyway, so one heap serves them as well.
    """
    libc = ctypes.CDLL(None)
    is_glibc = hasattr(libc, "malloc_trim")
    if is_glibc:
        libc.mallopt(M_ARENA_MAX, 1)

    def shrink() -> None:
        if _job_has_ended.is_set() and psutil.Process().memory_info().rss > SMALL_BYTES:
            gc.collect()
        _job_has_ended.clear()
        if is_glibc:
            libc.malloc_trim(ctypes.c_size_t(0))

    repeat("giving memory back", shrink, PAUSE_SECONDS)
