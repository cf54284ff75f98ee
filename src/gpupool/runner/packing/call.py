"""Pickles a function with its arguments, and notes what code it uses."""

from __future__ import annotations

import os
import sys
import tempfile
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from gpupool.errors import SpecError
from gpupool.node import values
from gpupool.node.by_value import DEFINITIONS
from gpupool.node.compat import cloudpickle as cloudpickle_compat
from gpupool.node.compat import torch as torch_compat
from gpupool.node.job.script import Call, main_globals
from gpupool.runner.packing.analysis import CodeSummary, read_function
from gpupool.util.log import ignoring

SPOOL_BYTES = 8 << 20


@dataclass
class PickledCall:
    """A pickled call. A large one is on disk, so that it can be sent again without a copy in memory."""

    file: IO[bytes]
    code: CodeSummary
    """What the pickled functions import and name."""


class _ScriptGlobals(dict[str, object]):
    """A stand-in for the script's globals, which is unpickled as the globals of the rank's own `__main__`."""

    def __reduce__(self) -> tuple[Callable[[], dict[str, object]], tuple[()]]:
        return main_globals, ()


class _CallPickler(values.Pickler):
    """A pickler that also summarizes the code that passes through it."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.code = CodeSummary()
        self.compiled: str | None = None
        """The latest function of the script's that torch's compiler has wrapped."""
        self._main = vars(sys.modules["__main__"])
        self._defined: set[str] = set()
        self._latest = object()
        cloudpickle_compat.substitute_globals(self, self._main, _ScriptGlobals())

    def reducer_override(self, value: object) -> object:
        """Note the code that a value needs, and then reduce it as usual."""
        self._latest = value
        if reduce_for_job := getattr(type(value), "_reduce_for_job", None):
            return reduce_for_job(value)
        if isinstance(value, types.CodeType):
            self.code.add(read_function(value))
        elif isinstance(value, types.ModuleType):
            self.code.imports.add(value.__name__)
        elif isinstance(value, DEFINITIONS) and isinstance(value.__module__, str):
            if value.__module__ == "__main__" and torch_compat.COMPILED_MARK in vars(value):
                self.compiled = getattr(value, "__qualname__", None)
            self._note_definition(value.__module__, getattr(value, "__qualname__", ""))
        return super().reducer_override(value)

    def _note_definition(self, module: str, qualified_name: str) -> None:
        if "<" in qualified_name:
            return  # a lambda or a local definition travels by value, and needs nothing else of its module
        top = qualified_name.partition(".")[0]
        if module != "__main__":
            self.code.imports.add(module)
            self.code.names.add(top)
        elif isinstance(self._main.get(top), DEFINITIONS):
            self._defined.add(top)

    def failed_variable(self) -> str | None:
        """After a failure, return the script's name for the value that caused it, if it has one."""
        return next((name for name, value in self._main.items() if value is self._latest), None)

    def dump_call(self, call: Call) -> None:
        """Pickle the call, and then the script's definitions by name. Those are in the memo, so they add little."""
        self.dump(call)
        self.dump({"__package__": self._main.get("__package__")})
        named: set[str] = set()
        while fresh := self._defined - named:
            named |= fresh
            self.dump({name: self._main[name] for name in sorted(fresh)})


class _Unbuffered:
    """A writer that keeps one large write from passing through a spooled file's memory."""

    def __init__(self, file: tempfile.SpooledTemporaryFile[bytes]) -> None:
        self.file = file

    def write(self, data: bytes) -> int:
        """Write to the file, which first moves to disk if the data is large."""
        if memoryview(data).nbytes > SPOOL_BYTES:
            self.file.rollover()
        return self.file.write(data)


def pack(call: Call) -> PickledCall:
    """Pickle a call. What cannot be pickled raises a SpecError that names it."""
    file = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115
    pickler = _CallPickler(_Unbuffered(file))  # type: ignore[arg-type]
    try:
        pickler.dump_call(call)
    except OSError as error:
        raise SpecError(f"The arguments could not be written to {tempfile.gettempdir()}: {error}.") from None
    except Exception as error:
        raise SpecError(f"Cannot send the job: {_explain(call, pickler, error)}") from None
    return PickledCall(file, pickler.code)


def _explain(call: Call, pickler: _CallPickler, error: Exception) -> str:
    """Say what could not be pickled, and the remedy."""
    function, arguments, keywords = call
    named = {f"argument {index}": each for index, each in enumerate(arguments, 1)}
    named.update(keywords)
    culprit = next((name for name, each in named.items() if not _can_pickle(each)), None) or pickler.failed_variable()
    if not culprit and pickler.compiled:
        return (
            f"{pickler.compiled} is wrapped by torch's compiler, which cannot be pickled ({error}). "
            "Call torch.compile inside the job's function, or move the definition to a module that the script imports."
        )
    what = culprit or f"{getattr(function, '__name__', 'The function')}, or something that it uses,"
    return f"{what} cannot be pickled ({error}). Create it inside the function."


def _can_pickle(value: object) -> bool:
    with ignoring("trying to pickle an argument", Exception), open(os.devnull, "wb") as nowhere:
        _CallPickler(nowhere).dump(value)
        return True
    return False
