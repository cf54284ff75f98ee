"""Returns the agent's freed memory to the system, where glibc would keep it."""

from __future__ import annotations

import ctypes
import threading
import time

M_ARENA_MAX = -8
TRIM_SECONDS = 10


def keep_heap_small() -> None:
    """Call this before any thread starts. With another C library it does nothing.

    glibc gives threads several heaps, and trims the end of only the first. After a transfer each would keep its 8 MB
    buffers for good. Python's threads take turns anyway, so one heap serves them as well.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return

    def trim() -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            libc.malloc_trim(ctypes.c_size_t(0))

    libc.mallopt(M_ARENA_MAX, 1)
    threading.Thread(target=trim, daemon=True).start()
