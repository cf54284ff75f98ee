"""Makes a forked rank begin and end as a new interpreter would."""

from __future__ import annotations

import builtins
import ctypes
import faulthandler
import gc
import io
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import types

from gpupool.node import libraries, values
from gpupool.node.by_value import DEFINITIONS
from gpupool.node.compat import cpython
from gpupool.node.job import breakpoints, instruments
from gpupool.node.job.plan import LaunchPlan
from gpupool.protocol.job_folder import STDERR, STDOUT
from gpupool.protocol.request import Launcher
from gpupool.util.files import is_installed
from gpupool.util.log import ignoring

_libc = ctypes.CDLL(None)
# What a finalizer may still need.
_KEPT_TO_THE_END = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
# DDP models are never freed at the end, since that can hang in gloo.
_models: list[object] = []


def begin(plan: LaunchPlan, local: int) -> None:
    """Give this process a rank's streams, signals, seeds, import path and an empty `__main__`."""
    # Looking at an object that came with the fork would copy its page, and `end` looks at all that are not frozen.
    gc.freeze()
    # A job's `kill 0` must not reach the node's own processes.
    if plan.launcher is Launcher.ELASTIC:
        os.setsid()  # as torchrun does, which matters because Linux shares the CPU out by session
    else:
        os.setpgid(0, 0)
    for stream in (STDOUT, STDERR):
        pipe = os.open(plan.pipe(local, stream), os.O_WRONLY)
        os.dup2(pipe, stream)
        os.close(pipe)
    sys.stdout = sys.__stdout__ = _unbuffered(STDOUT)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _unbuffered(STDERR)  # type: ignore[misc]
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    reset_signals()
    faulthandler.enable()
    instruments.install(plan.rank_prefix(local))
    breakpoints.install(plan.rank_prefix(local))
    reseed()
    libraries.forget()
    plan.expose_code()
    sys.argv = [""]
    sys.modules["__main__"] = types.ModuleType("__main__")
    vars(sys.modules["__main__"])["__builtins__"] = builtins
    multiprocessing.set_start_method(None, force=True)
    if not plan.command:
        _pass_by_value()


def reset_signals() -> None:
    """Handle signals as a new interpreter does, whatever the agent ignores."""
    for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    """A stream as under `python -u`, which is how torchrun starts a script."""
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def reseed() -> None:
    """Reseed NumPy and torch, or every rank would draw alike. Python's own generator reseeds itself at a fork."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _pass_by_value() -> None:
    cpython.override_multiprocessing_pickler(_by_value)


def _load_in_worker(pickled: bytes) -> object:
    """Load a definition in a worker process. What the worker sends back has to go by value too."""
    _pass_by_value()
    value = pickle.loads(pickled)
    if value.__qualname__.isidentifier():
        vars(sys.modules["__main__"]).setdefault(value.__qualname__, value)
    return value


def _by_value(_: object, value: object) -> object:
    """Reduce by value what came from the caller's `__main__`, which a spawned DataLoader worker cannot import."""
    if isinstance(value, DEFINITIONS) and value.__module__ == "__main__":
        return _load_in_worker, (values.dumps(value),)
    return NotImplemented


def end(orderly: bool, preloaded: int, ran_script: bool) -> None:
    """Do all of an interpreter's exit but tearing down its libraries, which is slow.

    `preloaded` is the number of modules that there were before the user's code ran.
    """
    if orderly:
        cpython.run_exit_handlers()
        _free_variables(preloaded, ran_script)
    files = [each for each in gc.get_objects() if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter)]
    for file in [*files, sys.stdout, sys.stderr]:
        with ignoring("flushing a file that the job left open", Exception):
            if not getattr(file, "closed", False):
                file.flush()
    _libc.fflush(None)


def _free_variables(preloaded: int, ran_script: bool) -> None:
    """Free the globals of the user's script and modules. An archive that they left open is whole only then."""
    newest_first = reversed(sys.modules.values())
    imported = list(itertools.islice(newest_first, max(len(sys.modules) - preloaded, 0)))
    main = sys.modules.get("__main__") if ran_script else None
    scopes = [vars(each) for each in [main, *imported] if type(each) is types.ModuleType]
    own = [scope for scope in scopes if scope.get("__file__") and not is_installed(str(scope["__file__"]))]
    if not own:
        return
    if parallel := sys.modules.get("torch.nn.parallel"):
        _models.extend(each for each in gc.get_objects() if issubclass(type(each), parallel.DistributedDataParallel))
    threading.excepthook = lambda _: None  # an interpreter would have stopped its daemon threads by now
    for scope in own:
        for name in reversed([*scope]):
            if not name.startswith("__") and not issubclass(type(scope.get(name)), _KEPT_TO_THE_END):
                scope.pop(name, None)
    gc.collect()
