"""Waiting for something that gives no sign of its own."""

from __future__ import annotations

import time
from collections.abc import Callable


def holds_within(seconds: float, condition: Callable[[], object], pause: float) -> bool:
    """Whether `condition` comes true in time. It is tried at once, and again after each `pause`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True
