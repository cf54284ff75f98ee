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


def holds_soon(seconds: float, condition: Callable[[], object]) -> bool:
    """The same for what may take a millisecond or minutes. Its pauses grow with the wait, up to 0.1 s."""
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited > seconds:
            return False
        time.sleep(min(0.001 + waited / 20, 0.1))
    return True
