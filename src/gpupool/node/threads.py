"""The agent's threads. A fault in one goes to the agent's log, and stops no other work."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

log = logging.getLogger("gpupool.agent")


@contextlib.contextmanager
def logging_faults(what: str) -> Iterator[None]:
    """Log an exception, and go on after the block."""
    try:
        yield
    except Exception:
        log.exception("A fault while %s", what)


def in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def repeat(what: str, step: Callable[[], object], pause: float) -> None:
    """Run `step` again and again in a thread of its own, whatever it raises."""

    def run() -> None:
        while True:
            with logging_faults(what):
                step()
            time.sleep(pause)

    in_background(run)
