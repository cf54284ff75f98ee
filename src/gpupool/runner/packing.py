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
from gpupool.node.job.script import Call, main_globals
from gpupool.runner.reach import Code, read_function

SPOOL_BYTES = 8 << 20


@dataclass
class Packed:
    """A pickled call. A large one is on disk, so that it can be sent again without a copy in memory."""

    file: IO[bytes]
    code: Code


class _ScriptGlobals(dict[str, object]):
    """Arrives as the globals of the rank's own `__main__`."""

    def __reduce__(self) -> tuple[Callable[[], dict[str, object]], tuple[()]]:
        return main_globals, ()


class _CallPickler(values.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.code = Code()
        self._main = vars(sys.modules["__main__"])
        self._defined: set[str] = set()
        self.globals_ref[id(self._main)] = _ScriptGlobals()

    def reducer_override(self, value: object) -> object:
        if reduce_for_job := getattr(type(value), "_reduce_for_job", None):
            return reduce_for_job(value)
        if isinstance(value, types.CodeType):
            self.code.add(read_function(value))
        elif isinstance(value, types.ModuleType):
            self.code.imports.add(value.__name__)
        elif isinstance(value, values.DEFINITIONS) and isinstance(value.__module__, str):
            self._note_definition(value.__module__, getattr(value, "__qualname__", ""))
        return super().reducer_override(value)

    def _note_definition(self, module: str, qualified_name: str) -> None:
        if "<" in qualified_name:
            return  # a lambda or a local definition travels by value, and needs nothing else of its module
        top = qualified_name.partition(".")[0]
        if module != "__main__":
            self.code.imports.add(module)
            self.code.names.add(top)
        elif isinstance(self._main.get(top), values.DEFINITIONS):
            self._defined.add(top)

    def dump_call(self, call: Call) -> None:
        """The script's definitions follow by name. They are in the pickler's memo, so this adds little."""
        self.dump(call)
        self.dump({"__package__": self._main.get("__package__")})
        named: set[str] = set()
        while fresh := self._defined - named:
            named |= fresh
            self.dump({name: self._main[name] for name in sorted(fresh)})


class _Unbuffered:
    """Keeps one large write from passing through the spooled file's memory."""

    def __init__(self, file: tempfile.SpooledTemporaryFile[bytes]) -> None:
        self.file = file

    def write(self, data: bytes) -> int:
        if memoryview(data).nbytes > SPOOL_BYTES:
            self.file.rollover()
        return self.file.write(data)


def pack(call: Call) -> Packed:
    file = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115
    pickler = _CallPickler(_Unbuffered(file))  # type: ignore[arg-type]
    try:
        pickler.dump_call(call)
    except OSError as error:
        raise SpecError(f"The arguments could not be written to {tempfile.gettempdir()}: {error}.") from None
    except Exception as error:
        function, arguments, keywords = call
        named = {**{f"argument {index}": each for index, each in enumerate(arguments, 1)}, **keywords}
        culprit = next((name for name, each in named.items() if not _can_pickle(each)), None)
        what = culprit or f"{getattr(function, '__name__', 'The function')}, or something that it uses,"
        raise SpecError(
            f"Cannot send the job: {what} cannot be pickled ({error}). Create it inside the function."
        ) from None
    return Packed(file, pickler.code)


def _can_pickle(value: object) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:
            _CallPickler(nowhere).dump(value)
    except Exception:
        return False
    return True
