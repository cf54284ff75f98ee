"""Finding a job's processes, and measuring the machine's use."""

import os
import signal
import subprocess

import pytest

from gpupool.node.job import processes
from gpupool.node.job.usage import UsageSampler


@pytest.fixture(params=["kernel", "psutil"])
def family(request, monkeypatch):
    """The ids of a child and of its child, which are to be found through this source."""
    monkeypatch.setattr(processes, "_KERNEL_LISTS_CHILDREN", request.param == "kernel")
    command = ["sh", "-c", "sleep 600 & echo $!; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        grandchild = int(child.stdout.readline())
        yield child.pid, grandchild
        os.kill(grandchild, signal.SIGKILL)


def test_a_childs_child_is_a_descendant(family):
    assert set(family) <= set(processes.descendants())


def test_a_spared_child_keeps_its_own(family):
    assert not set(family) & set(processes.descendants(spare=[family[0]]))


def test_a_busy_cpu_shows_in_a_sample():
    sampler = UsageSampler([])
    until = os.times().user + 0.1
    while os.times().user < until:
        pass
    assert 0 < sampler.sample().cpu <= 100
