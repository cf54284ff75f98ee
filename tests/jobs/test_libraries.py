"""The compiled libraries that the client brings to a node's agent."""

import io
import json
import os
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import gpupool as gp
from gpupool.runner.nodes import wheels
from gpupool.runner.options import Options
from tests.provision import lowest
from tests.support.commands import run
from tests.support.packages import forget_index_settings, write_files
from tests.support.pools import Machines

IMPORT_AS_A_SUPERVISOR = """
import json, sys
sys.path[0] = sys.argv[1]
from gpupool.node import libraries
with libraries.importable():
    import psutil
used = psutil.__file__
libraries.forget()
try:
    import psutil
    left = psutil.__file__
except ImportError:
    left = None
print(json.dumps([used, left]))
"""


@pytest.fixture
def host(project):
    machines = Machines(project.parent / "machines", "ssh", nodes=1)
    yield machines
    machines.close()


@pytest.fixture
def program(project):
    """The folder of the program that a node was given."""
    machines = Machines(project.parent / "machines", "local", nodes=1)
    machines.runner().close()
    return next(machines.root(0).glob("programs/*"))


@pytest.fixture
def index(project, monkeypatch):
    """An empty folder of wheels, which pip's settings name as the only source."""
    forget_index_settings(monkeypatch)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    folder = project.parent / "index"
    folder.mkdir()
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


def publish_psutil(folder, tag):
    info = f"psutil-{psutil.__version__}.dist-info"
    path = folder / f"psutil-{psutil.__version__}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("psutil/__init__.py", tag)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: psutil\nVersion: {psutil.__version__}\n")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def tag_sent_to(python):
    return zipfile.ZipFile(io.BytesIO(wheels.archive("psutil", python))).read("psutil/__init__.py").decode()


def test_a_host_with_no_index_and_another_python_gets_psutil_and_nothing_larger(project, index):
    machines = Machines(project.parent / "machines", "ssh", nodes=1, python=str(lowest.PYTHON))
    try:
        machines.runner().close()
        command = json.loads((machines.root(0) / "agent.command").read_text())
        code = command.index("-c") + 1
        command[code] = command[code].partition("from gpupool")[0] + "import psutil; print(psutil.__version__)"
        assert machines.run_on(0, *command).stdout.strip() == psutil.__version__
        assert not list(machines.root(0).glob("libraries/obstore*"))
    finally:
        machines.close()


def test_a_new_program_uses_the_libraries_that_the_node_has(host, monkeypatch):
    host.runner().close()
    monkeypatch.setattr("gpupool.runner.nodes.program.digest", lambda: "next-release")
    monkeypatch.setattr(wheels, "archive", lambda name, _: pytest.fail(f"{name} was sent again"))
    host.runner().close()
    assert (host.root(0) / "programs/next-release/agent-libraries/psutil/__init__.py").is_file()


def test_a_python_with_no_psutil_borrows_the_agents_and_leaves_none_behind(program):
    used, left = json.loads(run(sys.executable, "-E", "-S", "-c", IMPORT_AS_A_SUPERVISOR, program).stdout)
    assert used.startswith(str(program)) and left is None


def test_a_jobs_own_psutil_comes_before_the_agents(program, project):
    write_files(project, {"site/psutil.py": ""})
    env = {**os.environ, "PYTHONPATH": str(project / "site")}
    found = json.loads(run(sys.executable, "-S", "-c", IMPORT_AS_A_SUPERVISOR, program, env=env).stdout)
    assert found == [str(project / "site/psutil.py")] * 2


@pytest.mark.parametrize(
    ("python", "tag"),
    [
        (wheels.NodePython(12, "", "aarch64", "manylinux", "2.39"), "cp36-abi3-manylinux_2_17_aarch64"),
        (wheels.NodePython(10, "", "x86_64", "musllinux", ""), "cp36-abi3-musllinux_1_2_x86_64"),
        (wheels.NodePython(13, "", "arm64", "macos", "15.1"), "cp36-abi3-macosx_11_0_arm64"),
    ],
)
def test_another_kind_of_node_gets_its_own_wheel_which_is_downloaded_once(index, python, tag):
    published = publish_psutil(index, tag)
    publish_psutil(index, "cp36-abi3-win_amd64")
    assert tag_sent_to(python) == tag
    published.unlink()
    assert tag_sent_to(python) == tag


def test_a_wheel_that_cannot_be_downloaded_is_named_with_the_remedy(host, index, monkeypatch):
    monkeypatch.setattr(wheels.NodePython, "supported_tags", lambda _: set())
    wanted = f"main-0 cannot be used: its agent needs psutil=={psutil.__version__} for python3.* UV_FIND_LINKS"
    with pytest.raises(gp.NodeError, match=wanted):
        host.runner()


def test_nodes_that_wait_for_one_wheel_share_its_failure_until_that_is_old(index, monkeypatch):
    python = wheels.NodePython(12, "", "aarch64", "manylinux", "2.39")
    with pytest.raises(wheels.NoWheel) as first:
        tag_sent_to(python)
    publish_psutil(index, tag := "cp36-abi3-manylinux_2_17_aarch64")
    with ThreadPoolExecutor(3) as nodes:
        waiters = [nodes.submit(tag_sent_to, python) for _ in range(3)]
    assert {str(waiter.exception()) for waiter in waiters} == {str(first.value)}
    monkeypatch.setattr(wheels, "FAILURE_SECONDS", 0)
    assert tag_sent_to(python) == tag


@pytest.fixture
def agent_before_upgrade(host, index, monkeypatch):
    """The running agent, once the client is of a release that needs a psutil which it has no copy of for the node."""
    host.runner().close()
    monkeypatch.setattr("gpupool.runner.nodes.program.digest", lambda: "next-release")
    monkeypatch.setattr(wheels, "pins", lambda _: {"psutil": "99"})
    monkeypatch.setattr(wheels.NodePython, "supported_tags", lambda _: set())
    return host.agent(0)


def test_an_agent_stays_if_its_successor_would_lack_a_wheel_which_is_said_once(host, agent_before_upgrade, capsys):
    for _ in range(2):
        with host.runner() as runner:
            assert runner.jobs() == []
    assert host.agent(0) == agent_before_upgrade
    assert capsys.readouterr().err.count("This release cannot start there: its agent needs psutil==") == 1


def test_a_job_that_needs_the_new_agent_is_refused_for_the_wheel(host, agent_before_upgrade, monkeypatch):
    monkeypatch.setattr("gpupool.protocol.nodes.LAUNCH_PROTOCOL", -1)
    with host.runner() as runner, pytest.raises(gp.NodeError, match="needs psutil==.* UV_FIND_LINKS"):
        runner.submit_command(["true"], False, Options(), False)


def test_an_agent_that_stayed_is_replaced_once_the_wheel_is_there(host, agent_before_upgrade, monkeypatch):
    host.runner().close()
    monkeypatch.setattr(wheels, "_runs_on", lambda *_: True)
    host.runner().close()
    assert host.agent(0) != agent_before_upgrade
