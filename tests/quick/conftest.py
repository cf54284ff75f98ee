"""Holds the tests in this folder to what `make test-quick` promises, also when they run with the rest."""

import contextlib
import os
import sys
import tempfile

import pytest

from tests.support.quick_guard.sitecustomize import FOLDER, HEAVY_PACKAGES, REFUSALS_VARIABLE

GUARD = pytest.StashKey[contextlib.ExitStack]()


@contextlib.contextmanager
def guarded():
    """Turn the guard on, and fail if it refuses anything meanwhile."""
    with tempfile.NamedTemporaryFile("r") as refusals, pytest.MonkeyPatch.context() as patch:
        patch.setenv(REFUSALS_VARIABLE, refusals.name)
        patch.setenv("PATH", FOLDER, prepend=os.pathsep)
        patch.setenv("PYTHONPATH", FOLDER, prepend=os.pathsep)
        # Another test may have imported them, and the guard sees only a first import.
        for name in list(sys.modules):
            if name.partition(".")[0] in HEAVY_PACKAGES:
                patch.delitem(sys.modules, name)
        yield
        if refused := sorted(set(refusals.read().splitlines())):
            pytest.fail(f"A quick test {' and '.join(refused)}. Move it out of tests/quick/.", pytrace=False)


class QuickModule(pytest.Module):
    """A test file that is imported under the guard."""

    def collect(self):
        with guarded():
            return list(super().collect())


def pytest_pycollect_makemodule(module_path, parent):
    return QuickModule.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """Turn the guard on before the test's first fixture of any scope, and off after its own last one."""
    guard = contextlib.ExitStack()
    guard.enter_context(guarded())
    item.stash[GUARD] = guard
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    with item.stash[GUARD]:
        return (yield)
