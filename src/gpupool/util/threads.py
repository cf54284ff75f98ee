"""Background threads. A fault in one goes to the log, and stops no other work."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)


@contextlib.contextmanager
def logging_faults(doing: str) -> Iterator[None]:
    """Log an exception with its traceback, and go on after the block."""
    try:
        yield
    except Exception:
        log.exception("A fault while %s", doing)


def in_background(work: Callable[..., object], *arguments: object) -> None:
    """Run `work` in a thread that does not keep the process alive."""
    threading.Thread(target=work, args=arguments, daemon=True).start()


def repeat(doing: str, step: Callable[[], object], pause: float) -> None:
    """Run `step` again and again in a thread of its own, whatever it raises."""

    def run() -> None:
        while True:
            with logging_faults(doing):
                step()
            time.sleep(pause)

    in_background(run)
