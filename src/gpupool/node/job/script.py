"""Makes a rank's `__main__` stand for the script that its call came from.

Pickle finds a script's classes and functions there by name, so `torch.save` and `torch.load` need them in place.
"""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import os
import sys
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import IO

from gpupool.protocol.pickles import StoredUnpickler

Call = tuple[Callable[..., object], tuple[object, ...], dict[str, object]]


def main_globals() -> dict[str, object]:
    """The globals of the script's functions. Its name is in stored calls."""
    return vars(sys.modules["__main__"])


def load_call(file: IO[bytes], script: str | None) -> Call:
    """Load a pickled call, and put the script's definitions in `__main__`.

    After the call, the file may hold mappings from names to what the script defined under them.
    """
    unpickler = StoredUnpickler(file)
    namespace = main_globals()
    call: Call = unpickler.load()
    while True:
        try:
            namespace.update(unpickler.load())
        except EOFError:
            break
    if script and os.path.isfile(script):
        namespace.update(__file__=script, __getattr__=functools.partial(_define, script))
    package = namespace.get("__package__")
    # With this, multiprocessing does not run the script's file again in each worker.
    namespace["__spec__"] = importlib.machinery.ModuleSpec(f"{package}.__main__" if package else "__main__", None)
    return call


def _definitions(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    """The top-level statements that can run alone, each with a name that it binds."""
    for statement in body:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield statement.name, statement
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            yield from ((alias.asname or alias.name.partition(".")[0], statement) for alias in statement.names)
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value and _is_literal(statement.value):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            yield from ((target.id, statement) for target in targets if isinstance(target, ast.Name))


def _is_literal(value: ast.expr) -> bool:
    return not any(isinstance(node, ast.Call | ast.Name) for node in ast.walk(value))


def _needed_for(name: str, body: list[ast.stmt], defined: Container[str]) -> set[ast.stmt]:
    """The statements that define `name`, and those that they need in turn, but for names that are `defined`."""
    definitions = list(_definitions(body))
    needed = set()
    wanted = [name]
    for each in wanted:  # the list grows on the way
        if each in defined:
            continue
        for bound, statement in definitions:
            if bound == each:
                needed.add(statement)
                used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                wanted += used.difference(wanted)
    return needed


def _define(script: str, name: str) -> object:
    """Run the script's definition of `name`, with those that it needs.

    A checkpoint may hold a class that the function never names, and which so did not travel with it.
    """
    namespace = main_globals()
    missing = AttributeError(f"module '__main__' has no attribute {name!r}")
    if name.startswith("__"):
        raise missing
    body = ast.parse(Path(script).read_bytes(), script).body
    needed = _needed_for(name, body, namespace)
    if not needed:
        raise missing
    futures = {each for each in body if isinstance(each, ast.ImportFrom) and each.module == "__future__"}
    module = ast.Module([statement for statement in body if statement in needed | futures], [])
    exec(compile(module, script, "exec", dont_inherit=True), namespace)
    return namespace[name]
