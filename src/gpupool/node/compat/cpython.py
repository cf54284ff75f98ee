"""The private and undocumented parts of CPython that we use."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import linecache
import logging
import multiprocessing.process
import multiprocessing.reduction
import runpy
import threading
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeAlias

FormatStyle = Literal["%", "{", "$"]

if TYPE_CHECKING:
    CachedFunction: TypeAlias = functools._lru_cache_wrapper[object]
    Dispatcher: TypeAlias = functools._SingleDispatchCallable[object]

# The standard library has no public names for these types, and pickling has to recognize them.
CACHED_FUNCTION = type(functools.cache(abs))
SORT_KEY = type(functools.cmp_to_key(max))
GENERATOR_CONTEXT_MANAGERS = (contextlib._GeneratorContextManager, contextlib._AsyncGeneratorContextManager)

_DISPATCHER_CODE = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
_STYLES: dict[type, FormatStyle] = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


def run_module_as_main(name: str) -> None:
    """Do what `python -m` does. `runpy.run_module` would put the old `__main__` back when the module ends."""
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """Wait for threads and run `atexit`'s functions, as an interpreter does at its end and `os._exit` does not."""
    threading._shutdown()  # type: ignore[attr-defined]
    # A child that lives on must not hold the job. The supervisor ends it.
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def skip_finalizers_at_exit(module: str) -> None:
    """Keep the `weakref.finalize` callbacks that a module has registered so far from running at the exit."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (pending := finalizer.peek()) and getattr(pending[1], "__module__", None) == module:
            finalizer.atexit = False


def override_multiprocessing_pickler(reduce: Callable[[object, object], object]) -> None:
    """Give the pickler of `multiprocessing` a `reducer_override`. It has no public way to take one."""
    multiprocessing.reduction.ForkingPickler.reducer_override = reduce  # type: ignore[method-assign, assignment]


def remember_source(filename: str, first_line: int, source: list[str]) -> None:
    """Make tracebacks show these lines of a file that is not on this machine. `linecache` only reads real files."""
    lines = list(linecache.cache.get(filename, (0, 0, []))[2])  # type: ignore[misc]
    start = first_line - 1
    lines += ["\n"] * (start - len(lines))
    lines[start : start + len(source)] = source
    linecache.cache[filename] = (0, None, lines, filename)


def is_dispatcher(function: types.FunctionType) -> bool:
    """Whether `functools.singledispatch` made this function. Only its code tells it from one that wraps it."""
    return function.__code__ is _DISPATCHER_CODE


def comparison_of(sort_key: object) -> object:
    """The function that `functools.cmp_to_key` was given, for which its result has no attribute."""
    return gc.get_referents(sort_key)[-1]


def context_manager_arguments(manager: object) -> tuple[object, object, object] | None:
    """What a `contextlib.contextmanager` object was made from. None once it has been entered, which deletes them."""
    attributes = vars(manager)
    if "func" not in attributes:
        return None
    return attributes["func"], attributes["args"], attributes["kwds"]


def format_of(formatter: logging.Formatter) -> tuple[str | None, FormatStyle]:
    """A formatter's format and style, which it takes and does not give back."""
    return formatter._fmt, _STYLES.get(type(formatter._style), "%")


def level_names() -> dict[int, str]:
    """Each logging level's name. The public mapping goes the other way, and Python 3.10 lacks it."""
    return dict(logging._levelToName)


def named_loggers() -> dict[str, logging.Logger]:
    """Every logger but the root. `logging` has no public list of them."""
    known = list(logging.root.manager.loggerDict.items())
    return {name: logger for name, logger in known if isinstance(logger, logging.Logger)}


def logging_disabled_up_to() -> int:
    """The level that `logging.disable` was given, which has no public getter."""
    return logging.root.manager.disable
