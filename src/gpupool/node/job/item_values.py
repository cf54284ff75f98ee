"""Pickles the items and results of a map with `reuse=True`, so that the script's definitions load once in a process.

Loading a class by value sets its attributes again, and the script's globals that its methods use. With each item, that
would undo what earlier items have kept there.
"""

from __future__ import annotations

import io
from collections.abc import Callable

from gpupool.node import values
from gpupool.node.by_value import DEFINITIONS
from gpupool.node.compat.cloudpickle import Reduction
from gpupool.node.job.script import load_call, main_globals

_received: set[str] = set()
"""The names in `__main__` whose definitions came from the caller, who so has them too."""


def note_received() -> None:
    """Take all that `__main__` defines now for the caller's."""
    _received.update(name for name, value in main_globals().items() if isinstance(value, DEFINITIONS))


def definition(name: str, pickled_call: bytes = b"") -> object:
    """What the script defines under a name. A process that lacks it loads it, and keeps the globals that it has."""
    namespace = main_globals()
    if name not in namespace:
        before = dict(namespace)
        loaded = load_call(io.BytesIO(pickled_call), None)[0]
        namespace[name] = loaded
        _received.update(namespace.keys() - before.keys())
        namespace.update(before)
    return namespace[name]


class _Pickler(values.Pickler):
    """A pickler that leaves the definitions at the top of the script to `reduce_definition`."""

    def __init__(self, file: io.BytesIO, reduce_definition: Callable[[str], Reduction | None]) -> None:
        super().__init__(file)
        self._reduce_definition = reduce_definition

    def reducer_override(self, value: object) -> object:
        if reduce_for_job := getattr(type(value), "_reduce_for_job", None):
            return reduce_for_job(value)
        name = getattr(value, "__qualname__", "") if isinstance(value, DEFINITIONS) else ""
        is_scripts = name and value.__module__ == "__main__" and main_globals().get(name) is value
        reduced = self._reduce_definition(name) if is_scripts else None
        return reduced or super().reducer_override(value)


def _dumps(value: object, reduce_definition: Callable[[str], Reduction | None]) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, reduce_definition).dump(value)
    return buffer.getvalue()


def dump_item(arguments: tuple[object, ...], call_of: Callable[[str], bytes]) -> bytes:
    """Pickle an item. `call_of` gives a pickled call whose function is the script's definition of that name."""
    return _dumps(arguments, lambda name: (definition, (name, call_of(name))))


def dump_result(result: object) -> bytes:
    """Pickle a result or an exception."""
    return _dumps(result, lambda name: (definition, (name,)) if name in _received else None)
