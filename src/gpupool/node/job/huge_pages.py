"""Moves the warm process's heap into huge pages, which makes each fork of it, and each end of one, about 4x quicker.

Both take time for each entry of the page tables, and one entry covers a huge page. A job has four such processes.
"""

from __future__ import annotations

import ctypes
import errno
import logging
import os
import re
from collections.abc import Iterator

from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

# From linux/mman.h, since 6.1.
MADV_COLLAPSE = 25
HUGE_PAGE = 2 << 20
_HEAP = re.compile(r"(?m)^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap\])?\n(?:.*\n)*?Anonymous: +(\d+) kB")

_libc = ctypes.CDLL(None, use_errno=True)


def heap_pages() -> Iterator[int]:
    """The address of each huge page's worth of this process's heap. Thinly used memory is left out: it would grow."""
    with ignoring("reading the memory map, which only Linux has", OSError), open("/proc/self/smaps") as file:
        for first, last, used in _HEAP.findall(file.read()):
            start, end = int(first, 16), int(last, 16)
            if int(used) << 10 >= 0.75 * (end - start):
                yield from range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE)


def collapse_next(pages: list[int]) -> None:
    """Make a huge page of the last of `pages`, and take it out. If the kernel cannot, the rest are given up."""
    if _libc.madvise(ctypes.c_void_p(pages.pop()), ctypes.c_size_t(HUGE_PAGE), MADV_COLLAPSE):
        error = ctypes.get_errno()
        if error != errno.EAGAIN:
            log.debug("Jobs start a little slower, since no huge pages can be had: %s", os.strerror(error))
            pages.clear()
