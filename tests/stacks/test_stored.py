"""What the first release stored opens in this one. The files in stored/ never change."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.protocol.inventory import Inventory
from gpupool.runner.packing.recipes import PYTHON
from tests.support.commands import gpupool
from tests.support.pools import Machines

STORED = Path(__file__).with_name("stored")


def test_state_of_format_1_attaches_and_previews_with_nothing_changed_or_removed(project, monkeypatch):
    shutil.copytree(STORED / "project", project, dirs_exist_ok=True)
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{project.parent}")
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "stored")
    gpupool("pulumi", "stack", "init", "lab")
    gpupool("pulumi", "stack", "import", "--file", STORED / "state.json")
    # It has a limit, so it gains the resource that takes limits to its nodes.
    assert [(step.op, step.name) for step in gp.Stack("lab").plan().changes] == [("create", "gpupool.limits")]
    assert [(node.host, node.port) for node in gp.attach("lab").nodes] == [("gpu1.example.com", 2222)]


def test_a_job_folder_of_format_1_opens(project):
    machines = Machines(project.parent / "machines", "local", nodes=1)
    (job,) = (STORED / "jobs").iterdir()
    shutil.copytree(job, machines.root(0) / "jobs" / job.name)
    (found,) = machines.runner().jobs()
    assert (found.status(), found.logs()) == ("succeeded", "hello\n")
    assert (found.fetch() / "out.txt").read_text() == "kept"
    found.tracker.record = replace(found.record, python=PYTHON)  # a tensor loads under any version
    assert found.result().tolist() == [1, 2]


def test_a_newer_inventory_is_refused():
    with pytest.raises(gp.GpuPoolError, match="has format 2.*Upgrade gpupool"):
        Inventory.load({"format": 2})
