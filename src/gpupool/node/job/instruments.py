"""What runs inside each Python process of a rank, so that its supervisor can see where it is and whether it gets on.

It imports little, since `startup/sitecustomize.py` loads it into every Python that a job starts.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import os
import signal
import sys
import time

from gpupool.node.job import breakpoints

RANK_VARIABLE = "GPUPOOL_INSTRUMENTS"
"""Holds the start of the paths of a rank's files: the job's scratch folder, and the local rank."""
PULSES = "pulses"
"""The pipe in that folder to which the ranks write how their collectives are getting on."""

DUMP_SIGNAL = signal.SIGURG
"""Has a process dump all its threads, once its main thread is back in Python. That is safe at any moment."""
FORCED_DUMP_SIGNAL = signal.SIGVTALRM
"""Has it dump its main thread at once. That can crash a thread that runs Python, so it is for one stuck in C code."""

LOOK_SECONDS = 0.2
LOOKS_A_PULSE = 5


def dump_path(prefix: str, pid: int) -> str:
    """The file that `DUMP_SIGNAL` makes."""
    return f"{prefix}.{pid}.dump"


def forced_dump_path(prefix: str) -> str:
    """The file to which `FORCED_DUMP_SIGNAL` appends. Every process with instruments holds it open."""
    return f"{prefix}.dump"


def install(prefix: str) -> None:
    """Make this process answer the two signals, and send pulses once it has loaded torch."""

    def dump(*_: object) -> None:
        path = dump_path(prefix, os.getpid())
        try:
            with open(f"{path}.draft", "wb") as file:
                faulthandler.dump_traceback(file)
            os.rename(file.name, path)
        except OSError:  # it would be raised in the user's code. The supervisor reports that no dump came.
            return

    os.environ[RANK_VARIABLE] = prefix
    forced = os.open(forced_dump_path(prefix), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(FORCED_DUMP_SIGNAL, forced, all_threads=False)
    signal.signal(DUMP_SIGNAL, dump)
    # C code may not expect a system call to be interrupted.
    signal.siginterrupt(DUMP_SIGNAL, False)
    if "torch.distributed" in sys.modules:
        _start_pulses(prefix)
    else:
        sys.meta_path.insert(0, _WhenTorchLoads(prefix))


def install_in_child() -> None:
    """Install the instruments in a new interpreter, if a rank that is still running has started it."""
    prefix = os.environ.get(RANK_VARIABLE)
    if prefix and os.access(forced_dump_path(prefix), os.W_OK):
        install(prefix)
        breakpoints.install_in_child(prefix)


class _WhenTorchLoads:
    """An import hook that finds nothing. With it, a process that does not use torch gets no thread."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._has_started = False

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "torch.distributed" and not self._has_started:
            self._has_started = True
            _start_pulses(self._prefix)


def _start_pulses(prefix: str) -> None:
    looking = _thread.allocate_lock()
    # A thread that is inside torch when the interpreter ends would abort the process.
    atexit.register(looking.acquire, timeout=1)
    # Not through `threading`, since some scripts join every thread that it lists.
    _thread.start_new_thread(_send_pulses, (prefix, looking))


def _send_pulses(prefix: str, looking: _thread.LockType) -> None:
    """Look at the process's collectives some times a second, and tell the supervisor about once a second."""
    time.sleep(LOOK_SECONDS)
    from gpupool.node.compat.torch import count_collectives

    folder, local = os.path.split(prefix)
    before = None
    while True:
        waits = 0
        for _ in range(LOOKS_A_PULSE):
            # At uneven times, or the looks could keep in step with the training loop.
            time.sleep(LOOK_SECONDS * (0.5 + os.urandom(1)[0] / 255))
            with looking:
                counts = count_collectives()
            waits += bool(counts and counts.is_waiting)
        if counts:
            numbers = [counts.begun, counts != before, counts.is_waiting, waits]
            _write(f"{folder}/{PULSES}", " ".join([local, *(str(int(number)) for number in numbers)]))
        before = counts


def note_progress(prefix: str) -> None:
    """Tell the supervisor of progress that it cannot see, with an empty pulse."""
    _write(f"{os.path.dirname(prefix)}/{PULSES}", "")


def _write(path: str, line: str) -> None:
    try:
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, f"{line}\n".encode())
        finally:
            os.close(pipe)
    except OSError:  # the supervisor is not reading yet, or the job has used up its descriptors
        return
