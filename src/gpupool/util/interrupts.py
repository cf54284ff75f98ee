"""Keeps a Ctrl-C from getting lost."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

# Sent at once, it would be raised in the hook, and dropped again.
RESEND_SECONDS = 0.1


@contextlib.contextmanager
def resending_dropped_interrupts() -> Iterator[None]:
    """Send a Ctrl-C again if Python has dropped it, as it does with one that is raised in a finalizer.

    The garbage collector runs finalizers at any moment, so this goes around each wait that Ctrl-C cancels.
    """
    # Only the main thread is ever interrupted.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    main_thread, earlier_hook = threading.get_ident(), sys.unraisablehook

    def resend(dropped: sys.UnraisableHookArgs) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(RESEND_SECONDS, signal.pthread_kill, [main_thread, signal.SIGINT]).start()
        else:
            earlier_hook(dropped)

    sys.unraisablehook = resend
    try:
        yield
    finally:
        sys.unraisablehook = earlier_hook
