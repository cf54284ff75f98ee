"""Static analysis of a job's code: which modules it imports, and which variables it sets before torch or Ray.

It reads the code and runs none of it. The answer decides which files travel, whether MLflow is set up, and whether
the job can start from a warm process.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import logging
import os
import re
import sys
import textwrap
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from gpupool.node.host.early_variables import is_read_at_import
from gpupool.util.files import Signature, is_installed, signature

log = logging.getLogger(__name__)

# torch itself loads its compiler only on first use, and a warm process has it already.
_READ_BY_COMPILER = re.compile(r"TORCH(DYNAMO|INDUCTOR|_COMPILE)")
_PRELOADED = ("torch", "ray")
_UNKNOWN = "variables"
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


@dataclass
class CodeSummary:
    """What a file or a function imports, sets and names."""

    imports: set[str] = field(default_factory=set)
    """Dotted names. `from a import b` gives a.b too, since b may be a module."""
    early_imports: set[str] = field(default_factory=set)
    """Those that can run before it imports torch or Ray."""
    early_variables: set[str] = field(default_factory=set)
    """What it sets there that those libraries read."""
    names: set[str] = field(default_factory=set)
    """The names and attributes that it uses."""

    def add(self, other: CodeSummary) -> None:
        """Merge another summary into this one."""
        self.imports |= other.imports
        self.early_imports |= other.early_imports
        self.early_variables |= other.early_variables
        self.names |= other.names


def _last_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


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
        return [text for text in map(_text, ast.walk(node.value)) if text]
    return []


def _keys(mapping: ast.expr) -> list[str | None]:
    return [_text(key) for key in mapping.keys] if isinstance(mapping, ast.Dict) else [None]


def _keys_changed_by(node: ast.AST) -> tuple[ast.expr | None, list[str | None]]:
    """Return the mapping that a node changes, and the keys. None stands for a key that is known only at run time."""
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value, [_text(node.slice)]
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.BitOr):
        return node.target, _keys(node.value)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None, []
    owner = node.func.value
    arguments = node.args
    if node.func.attr in ("setdefault", "pop"):
        return owner, [_text(key) for key in arguments[:1]]
    if node.func.attr == "dict" and arguments:  # unittest.mock's patch.dict
        owner, *arguments = arguments
    elif node.func.attr != "update":
        return None, []
    keys = [key for mapping in arguments for key in _keys(mapping)]
    return owner, keys + [keyword.arg for keyword in node.keywords]


def _variables_changed_by(node: ast.AST) -> list[str | None]:
    """Return the variables that a node may set. None stands for a name that is known only at run time."""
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


def _read_tree(tree: ast.Module | ast.FunctionDef | ast.AsyncFunctionDef, package: str) -> CodeSummary:
    code = CodeSummary()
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
                if early:
                    code.early_variables.add(_UNKNOWN)
            elif (early and is_read_at_import(variable)) or _READ_BY_COMPILER.match(variable):
                code.early_variables.add(variable)
    return code


@functools.lru_cache(1 << 14)
def _read_file(path: str, _signature: Signature, package: str) -> CodeSummary:
    try:
        return _read_tree(ast.parse(Path(path).read_bytes(), path), package)
    except (SyntaxError, ValueError, RecursionError) as error:
        # The job reports it, or runs under a Python that can read it.
        log.debug("Not following the imports of %s, which cannot be parsed: %s", path, error)
        return CodeSummary()


def read_file(path: Path, package: str = "") -> CodeSummary:
    """Summarize a module's file. `package` is the one that its relative imports start from."""
    if path.suffix != ".py":
        return CodeSummary()
    return _read_file(str(path), signature(path.stat()), package)


@functools.lru_cache(1 << 12)
def read_function(compiled: types.CodeType) -> CodeSummary:
    """Summarize a function that is pickled by value. It may have no source, as under `python -c`."""
    code = CodeSummary(names=set(compiled.co_names))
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
        log.debug("Reading only the bytecode of %s, whose lines do not parse by themselves", compiled.co_name)
        return None
    return next((each for each in statements if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)), None)


def _file_of(name: str, folders: list[str]) -> Path | None:
    """Return the user's own file that importing `name` runs."""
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
class CodeAnalysis:
    """The summary of a job's code together with all of the user's own modules that it imports."""

    code: CodeSummary
    modules: dict[str, Path]
    """The files of those modules, by dotted name."""

    def imports(self, library: str) -> bool:
        """Whether the code imports this library, or a part of it."""
        return library in _with_parents(self.code.imports)


def follow_imports(start: CodeSummary, folders: list[str]) -> CodeAnalysis:
    """Analyze `start` and the user's modules that it imports. `folders` hold those, in the order of `sys.path`."""
    tops = {entry.partition(".")[0] for folder in filter(os.path.isdir, folders) for entry in os.listdir(folder)}
    modules: dict[str, Path] = {}
    read: dict[str, CodeSummary] = {}

    def code_of(name: str) -> CodeSummary:
        if name not in read:
            read[name] = CodeSummary()
            if path := _file_of(name, folders if name.partition(".")[0] in tops else []):
                modules[name] = path
                read[name] = read_file(path, name if path.stem == "__init__" else name.rpartition(".")[0])
        return read[name]

    def closure(early: bool) -> list[CodeSummary]:
        found = [start]
        seen: set[str] = set()
        for code in found:
            fresh = set(_with_parents(code.early_imports if early else code.imports)) - seen
            seen |= fresh
            found += map(code_of, fresh)
        return found

    whole = CodeSummary()
    for code in closure(early=False):
        whole.add(code)
    whole.early_variables = {variable for code in closure(early=True) for variable in code.early_variables}
    return CodeAnalysis(whole, modules)
