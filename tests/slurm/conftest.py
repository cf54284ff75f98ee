import contextlib

import pytest

from tests.support.processes import wait_for
from tests.support.ranges import attached
from tests.support.slurm import Cluster


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("slurm") / "site")) as made:
        yield made


@pytest.fixture
def cluster(booted, project):
    """The shared cluster. A test must leave no job of ada's in its queue."""
    yield booted
    left = [line for line in booted.squeue("%u %T %j") if line.startswith("ada") and "COMPLETING" not in line]
    for user in ("ada", "eve"):
        booted.run("scancel", f"--user={user}")
    wait_for(lambda: not booted.squeue(), what="an empty queue")
    assert left == []


@pytest.fixture
def lab(cluster):
    """A runner on a pool of up to two nodes, with two GPUs each."""
    with attached(cluster.pool()) as runner:
        yield runner
