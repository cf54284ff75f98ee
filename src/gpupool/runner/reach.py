"""What a job's code reaches: the user's own modules, the libraries that they import, and what they do early.

It reads the code and runs none of it. The answer decides which files travel, whether MLflow is set up, and whether
the job can start from a warm process.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import os
import re
import sys
import textwrap
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from gpupool.node.early_variables import is_read_at_import
from gpupool.node.files import Signature, is_installed, signature

# torch itself loads its compiler only on first use, and a warm process has it already.
_READ_BY_COMPILER = re.compile(r"TORCH(DYNAMO|INDUCTOR|_COMPILE)")
_PRELOADED = ("torch", "ray")
_UNKNOWN = "variables"
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


@dataclass
class Code:
    """What one file or function does."""

    imports: set[str] = field(default_factory=set)
    """Dotted names. `from a import b` gives a.b too, since b may be a module."""
    early_imports: set[str] = field(default_factory=set)
    """Those that can run before it imports torch or Ray."""
    early_variables: set[str] = field(default_factory=set)
    """What it sets there that those libraries read."""
    names: set[str] = field(default_factory=set)
    """The names and attributes that it uses."""

    def add(self, other: Code) -> None:
        self.imports |= other.imports
        self.early_imports |= other.early_imports
        self.early_variables |= other.early_variables
        self.names |= other.names


def _last_name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _imported_by(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = package.rsplit(".", node.level - 1)[0] if node.level else ""
        module = ".".join(filter(None, [base, node.module]))
        return [module, *(f"{module}.{alias.name}" for alias in node.names)]
    if isinstance(node, ast.Call) and _last_name(node.func) in ("import_module", "__import__") and node.args:
        name = _text(node.args[0]) or ""
        return [package + name if name.startswith(".") else name]
    if isinstance(node, ast.keyword) and node.arg == "report_to":
        # Hugging Face's Trainer imports the trackers that this names.
        return [text for text in map(_text, ast.walk(node.value)) if text == "mlflow"]
    return []


def _keys(mapping: ast.expr) -> list[str | None]:
    return [_text(key) for key in mapping.keys] if isinstance(mapping, ast.Dict) else [None]


def _keys_changed_by(node: ast.AST) -> tuple[ast.expr | None, list[str | None]]:
    """The mapping that it changes, and the keys. None stands for keys that only running the code would tell."""
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value, [_text(node.slice)]
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.BitOr):
        return node.target, _keys(node.value)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None, []
    owner, arguments = node.func.value, node.args
    if node.func.attr in ("setdefault", "pop"):
        return owner, [_text(key) for key in arguments[:1]]
    if node.func.attr == "dict" and arguments:  # unittest.mock's patch.dict
        owner, arguments = arguments[0], arguments[1:]
    elif node.func.attr != "update":
        return None, []
    return owner, [*(key for mapping in arguments for key in _keys(mapping)), *(each.arg for each in node.keywords)]


def _variables_changed_by(node: ast.AST) -> list[str | None]:
    """None stands for names that only running the code would tell."""
    if isinstance(node, ast.Call) and _last_name(node.func) in ("putenv", "unsetenv"):
        return [_text(key) for key in node.args[:1]]
    if isinstance(node, ast.Call) and _last_name(node.func) == "load_dotenv":
        return [None]
    mapping, keys = _keys_changed_by(node)
    if mapping is not None and _last_name(mapping) == "environ":
        return keys
    # Any other mapping may be `os.environ` under another name. A key that is spelled out tells.
    return [key for key in keys if key is not None]


def _position(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _read_tree(tree: ast.Module | ast.FunctionDef | ast.AsyncFunctionDef, package: str) -> Code:
    code = Code()
    preloaded = (
        _position(statement)
        for statement in tree.body
        if any(name.partition(".")[0] in _PRELOADED for name in _imported_by(statement, package))
    )
    first_preloaded = next(preloaded, (sys.maxsize, 0))
    for node in ast.walk(tree):
        early = _position(node) < first_preloaded
        imported = set(filter(None, _imported_by(node, package)))
        code.imports |= imported
        if early:
            code.early_imports |= imported
        if name := _last_name(node):
            code.names.add(name)
        for variable in _variables_changed_by(node):
            if variable is None:
                code.early_variables |= {_UNKNOWN} if early else set()
            elif (early and is_read_at_import(variable)) or _READ_BY_COMPILER.match(variable):
                code.early_variables.add(variable)
    return code


@functools.lru_cache(1 << 14)
def _read_file(path: str, _signature: Signature, package: str) -> Code:
    try:
        return _read_tree(ast.parse(Path(path).read_bytes(), path), package)
    except (SyntaxError, ValueError, RecursionError):
        return Code()  # the job reports it, or runs under a Python that can read it


def read_file(path: Path, package: str = "") -> Code:
    return _read_file(str(path), signature(path.stat()), package) if path.suffix == ".py" else Code()


@functools.lru_cache(1 << 12)
def read_function(compiled: types.CodeType) -> Code:
    """For one that travels by value. It may have no source, as under `python -c`."""
    code = Code(names=set(compiled.co_names))
    if _IMPORT_NAME in compiled.co_code[::2]:
        module = ""
        for step in dis.get_instructions(compiled):
            if step.opname == "IMPORT_NAME":
                module = step.argval
                code.imports.add(module)
            elif step.opname == "IMPORT_FROM":
                code.imports.add(f"{module}.{step.argval}")
    if "import_module" in code.names:
        code.imports |= {text for text in compiled.co_consts if isinstance(text, str) and re.fullmatch(r"[\w.]+", text)}
    if definition := _definition_of(compiled):
        code.add(_read_tree(definition, ""))
    for inner in compiled.co_consts:
        if isinstance(inner, types.CodeType):
            code.add(read_function(inner))
    return code


def _definition_of(compiled: types.CodeType) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    last_line = max((line for *_, line in compiled.co_lines() if line), default=0)
    lines = linecache.getlines(compiled.co_filename)[compiled.co_firstlineno - 1 : last_line]
    try:
        statements = ast.parse(textwrap.dedent("".join(lines))).body
    except SyntaxError:
        return None
    return next((each for each in statements if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)), None)


def _file_of(name: str, folders: list[str]) -> Path | None:
    """The user's own file that importing `name` runs."""
    loaded = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if isinstance(loaded, str) and not is_installed(loaded) and os.path.isfile(loaded):
        return Path(os.path.abspath(loaded))
    for folder in folders:
        stem = os.path.join(folder, *name.split("."))
        for ending in ("/__init__.py", *EXTENSION_SUFFIXES, ".py"):
            if os.path.isfile(stem + ending) and not is_installed(stem + ending):
                return Path(stem + ending)
    return None


def _with_parents(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        parts = name.split(".")
        if all(parts) and parts[0] != "__main__":
            yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


@dataclass
class Reach:
    """A job's code, with all of the user's own modules that it imports."""

    code: Code
    modules: dict[str, Path]
    """The user's own, by dotted name."""

    def imports(self, library: str) -> bool:
        return library in _with_parents(self.code.imports)


def follow_imports(start: Code, folders: list[str]) -> Reach:
    """`folders` hold the user's own modules, in the order of the job's `sys.path`."""
    tops = {entry.partition(".")[0] for folder in filter(os.path.isdir, folders) for entry in os.listdir(folder)}
    modules: dict[str, Path] = {}
    read: dict[str, Code] = {}

    def code_of(name: str) -> Code:
        if name not in read:
            read[name] = Code()
            if path := _file_of(name, folders if name.partition(".")[0] in tops else []):
                modules[name] = path
                read[name] = read_file(path, name if path.stem == "__init__" else name.rpartition(".")[0])
        return read[name]

    def closure(early: bool) -> list[Code]:
        found = [start]
        seen: set[str] = set()
        for code in found:
            fresh = set(_with_parents(code.early_imports if early else code.imports)) - seen
            seen |= fresh
            found += map(code_of, fresh)
        return found

    whole = Code()
    for code in closure(early=False):
        whole.add(code)
    whole.early_variables = {variable for code in closure(early=True) for variable in code.early_variables}
    return Reach(whole, modules)
