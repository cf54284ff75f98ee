"""A test in tests/quick/ fails if it does what `make test-quick` promises not to."""

import os
import re
import shutil
import socket
import sys

import pytest

from tests.provision import REPOSITORY
from tests.support.commands import run
from tests.support.lan import lan

TESTS = """\
import contextlib, os, socket, subprocess, sys
import pytest
from tests.provision import TOOLS

PORT = int(os.environ["PORT"])

@pytest.fixture(scope="module")
def shared():
    import torch

def test_loopback():
    socket.create_connection(("127.0.0.1", PORT)).close()

def test_torch():
    import torch

def test_ray_imported_before():
    import ray

def test_caught():
    with contextlib.suppress(Exception):
        import torch

def test_fixture(shared):
    pass

def test_child():
    subprocess.run([sys.executable, "-c", "import torch"])

def test_engine():
    subprocess.run("pulumi version", shell=True)

def test_tools():
    subprocess.run([TOOLS / "engine" / "bin" / "pulumi", "version"])

def test_network():
    with socket.socket() as client:
        client.connect(("198.51.100.1", PORT))
"""


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    """pytest's summary of those tests. The address that is not loopback's is one of this namespace's own."""
    folder = tmp_path_factory.mktemp("guard")
    (folder / "quick").mkdir()
    shutil.copy(REPOSITORY / "tests" / "quick" / "conftest.py", folder / "quick")
    (folder / "conftest.py").write_text("import sys, types\nsys.modules['ray'] = types.ModuleType('ray')")
    (folder / "quick" / "test_all.py").write_text(TESTS)
    (folder / "quick" / "test_at_import.py").write_text("import torch")
    (folder / "test_slow.py").write_text("def test_elsewhere():\n    import ray")
    with lan(), socket.create_server(("", 0)) as server:
        env = {**os.environ, "PYTHONPATH": str(REPOSITORY), "PORT": str(server.getsockname()[1]), "COLUMNS": "300"}
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        return run(
            sys.executable, "-m", "pytest", "-rA", "--continue-on-collection-errors", cwd=folder, env=env, code=1
        )


@pytest.mark.parametrize(
    ("test", "refusal"),
    [
        ("test_torch", "imports torch"),
        ("test_at_import.py", "imports torch"),
        ("test_ray_imported_before", "imports ray"),
        ("test_caught", "imports torch"),
        ("test_fixture", "imports torch"),
        ("test_child", "imports torch"),
        ("test_engine", "starts the engine"),
        ("test_tools", "runs .*pulumi"),
        ("test_network", "reaches for 198.51.100.1"),
    ],
)
def test_a_quick_test_fails_and_says_why(summary, test, refusal):
    assert re.search(rf"(?m)^(FAILED|ERROR) \S*{test} - .*A quick test {refusal}", summary.stdout)


@pytest.mark.parametrize("test", ["test_loopback", "test_elsewhere"])
def test_the_guard_lets_the_rest_pass(summary, test):
    assert re.findall(rf"(?m)^([A-Z]+) \S*{test}", summary.stdout) == ["PASSED"]
