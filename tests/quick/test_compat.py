"""Private parts of libraries are used only in node/compat, whose probes notice when one has changed."""

import ast
import sys
import types
from pathlib import Path

import pytest

import gpupool
from gpupool.node.compat.probing import ExpectedPart, first_problem

PACKAGE = Path(gpupool.__file__).parent
RUNS_IN_JOBS = [
    *PACKAGE.glob("node/job/*.py"),
    *(
        PACKAGE / name
        for name in ("node/values.py", "node/by_value.py", "node/checkup.py", "node/speeds.py", "pytorch.py")
    ),
]
DOCUMENTED = {"_exit", "_thread"}


def private_uses(source):
    """Private names that the source imports, passes as keywords, or reads from anything but `self`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.append(node.attr)
        elif isinstance(node, ast.keyword) and node.arg:
            names.append(node.arg)
        elif isinstance(node, ast.alias):
            names += node.name.split(".")
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += node.module.split(".")
    return {name for name in names if name.startswith("_") and not name.endswith("__")} - DOCUMENTED


@pytest.mark.parametrize("path", RUNS_IN_JOBS, ids=lambda path: path.name)
def test_private_parts_are_left_to_the_compat_modules(path):
    assert private_uses(path.read_text()) == set()


@pytest.mark.parametrize("source", ["torch._x", "import ray._x.y", "from ray._x import y", "f(_x=1)", "self.a._x"])
def test_each_kind_of_private_use_is_found(source):
    assert private_uses(source) == {"_x"}


class Engine:
    def start(self, nodes, retries=0):
        self._state = nodes, retries


@pytest.fixture(autouse=True)
def library(monkeypatch):
    module = types.ModuleType("some_library")
    module.Engine = Engine
    monkeypatch.setitem(sys.modules, module.__name__, module)


def test_a_newer_version_with_all_its_parts_is_trusted():
    part = ExpectedPart("some_library:Engine.start", ("self", "nodes"), mentions=("_state",))
    assert first_problem("It", "2.99.1+cpu", 2, [part]) is None


def test_another_major_version_is_not():
    assert first_problem("It", "21.0", 2, []) == "It 21.0 is of a major version that gpupool does not know"


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (ExpectedPart("some_library.gone:Engine"), "has no some_library.gone.Engine"),
        (ExpectedPart("some_library:Engine.stop"), "has no some_library.Engine.stop"),
        (ExpectedPart("some_library:Engine.start", ("self", "nodes", "port")), "unexpected keyword argument 'port'"),
        (ExpectedPart("some_library:Engine.start", ("self",)), "missing a required argument: 'nodes'"),
        (ExpectedPart("some_library:Engine.start", mentions=("_store",)), "has no _store in some_library.Engine.start"),
    ],
)
def test_a_changed_part_is_named(part, problem):
    assert problem in first_problem("It", "2.0", 2, [part])
