"""Isolates every test from the network and from the user's settings, and holds the fixtures that many share."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gpupool as gp
from gpupool.protocol.rpc import ListActive
from gpupool.util.terminal import say_once
from tests.support.isolation import hear_ctrl_c, leave_network, signals_folder, use_dead_proxy, use_scratch_settings
from tests.support.pools import TRANSPORTS, Machines
from tests.support.processes import kill_under

QUICK = Path(__file__).resolve().parent / "quick"

settings.register_profile("steady", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("steady")


def runs_only_quick_tests(config):
    """Whether every path on the command line is in tests/quick/, where a guard stands in for the namespace."""
    paths = [config.invocation_params.dir / argument.partition("::")[0] for argument in config.args]
    return all(path.resolve().is_relative_to(QUICK) for path in paths)


def pytest_configure(config):
    # The opt-in smoke test needs the user's own account and the real network.
    if os.environ.get("GPUPOOL_SMOKE"):
        return
    scratch = tempfile.mkdtemp(prefix="gpupool-tests-")
    if not runs_only_quick_tests(config):
        leave_network()
    hear_ctrl_c()
    use_scratch_settings(scratch)
    use_dead_proxy()
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    config.add_cleanup(lambda: kill_under(scratch))


def pytest_collection_modifyitems(items):
    """Put long tests first in each of the equal shares that xdist deals out, so that the run ends on short ones."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    long = [item for item in items if item.get_closest_marker("long")]
    rest = [item for item in items if not item.get_closest_marker("long")]
    ordered = []
    for worker in range(workers):
        share = (len(items) - len(ordered)) // (workers - worker)
        own = long[worker::workers]
        taken = max(share - len(own), 0) if worker < workers - 1 else len(rest)
        ordered += [*own, *rest[:taken]]
        rest = rest[taken:]
    items[:] = ordered


def pytest_runtest_setup():
    # What a test sees printed must not depend on which tests ran before it in this process.
    say_once.cache_clear()
    # gpupool exempts loopback in this process's environment, which must not help the next test.
    if not os.environ.get("GPUPOOL_SMOKE"):
        use_dead_proxy()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder with a gpupool home of its own. What runs from there ends with the test."""
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GPUPOOL_HOME", str(tmp_path / "home"))
    yield folder
    kill_under(tmp_path)


@pytest.fixture
def signals():
    """An empty folder that the test and all hosts see. It is for gates and marks, never for a job's code or data."""
    return Path(tempfile.mkdtemp(dir=signals_folder()))


@pytest.fixture(scope="session", params=TRANSPORTS)
def shared_pool(request, tmp_path_factory):
    """Two nodes of two slots, brought up by the real engine."""
    folder = tmp_path_factory.mktemp(request.param)
    machines = Machines(folder, request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUPOOL_HOME", str(folder / "home"))
        runner = gp.Stack(folder / "shared.yaml", machines.spec()).up()
    homes = [host.home for host in machines.hosts] or [folder] * 2
    machines.root = lambda index: homes[index] / runner.nodes[index].root
    yield machines, runner
    runner.close()
    machines.close()


@pytest.fixture
def pool(shared_pool, project):
    """The shared pool's runner, entered. A test must leave no process of a job behind."""
    machines, runner = shared_pool
    runner.machines = machines
    with runner:
        yield runner
        for job in runner.groups[0].ask(ListActive()).jobs:
            runner.job(job).cancel()
    machines.wait_until_clear()


@pytest.fixture(params=TRANSPORTS)
def machines(request, project):
    """Three nodes that a test may break."""
    made = Machines(project.parent / "machines", request.param, nodes=3, gpus=1)
    yield made
    made.close()
