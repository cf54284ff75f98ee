"""Plain `pulumi up` does what `gpupool up` does, or names the command that can."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import gpupool as gp
from gpupool.stack.journal import UpdateJournal
from tests.support.clouds import emulated
from tests.support.commands import gpupool, run
from tests.support.fleet import Fleet
from tests.support.images import write_stack
from tests.support.processes import on_each, wait_for

UP = ("up", "--yes", "--skip-preview")
OWN_PROGRAM = """
import gpupool as gp, pathlib
from gpupool.clouds import GpuCluster
GpuCluster("research", gp.ClusterSpec(pools={pathlib.Path("pool").read_text(): {"gpus_per_node": 1}}))
"""
INLINE = """
import gpupool as gp
from gpupool.clouds import GpuCluster
from pulumi import automation
def program(): GpuCluster("research", gp.ClusterSpec(pools={"main": {}}))
stack = automation.create_stack("dev", "inline", program)
stack.up()
print(stack.up().stdout)
"""


@gp.function
def train():
    Path(os.environ["GPUPOOL_OUTPUT_DIR"], "model.pt").write_text("weights")


def define(pool):
    Path("stacks/lab.yaml").write_text(f"pools:\n  {pool}: {{gpus_per_node: 1}}\n")


@pytest.fixture
def lab(project):
    gpupool("init")
    gpupool("pulumi", "stack", "init", "lab")


@pytest.fixture
def aws(lab):
    with emulated("aws", "0.0.0.0") as cloud:
        yield cloud


def test_it_ends_a_job_on_a_node_that_goes_only_when_forced(lab, monkeypatch):
    define("old")
    gpupool("pulumi", *UP)
    with gp.attach("lab"):
        job = gp.function(lambda: __import__("time").sleep(600)).submit()
        wait_for(lambda: job.status() == "running")
    define("new")
    said = gpupool("pulumi", *UP, code=255).stdout
    assert f"jobs at work on nodes that would go: {job.id}" in said and "GPUPOOL_FORCE=1" in said
    assert job.status() == "running"
    monkeypatch.setenv("GPUPOOL_FORCE", "1")
    gpupool("pulumi", *UP)
    assert [node.name for node in gp.attach("lab").nodes] == ["new-0"]


def test_in_a_program_of_ones_own_it_brings_results_home_from_a_node_that_goes(project, monkeypatch):
    (project / "Pulumi.yaml").write_text("name: own\nruntime: python\n")
    (project / "__main__.py").write_text(OWN_PROGRAM)
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{project.parent}")
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "the user's own")
    run("pulumi", "stack", "init", "dev")
    (project / "pool").write_text("old")
    run("pulumi", *UP)
    with gp.attach("dev"):
        job = train.submit()
        job.wait()
    (project / "pool").write_text("new")
    run("pulumi", *UP)
    assert (project / "gpupool_runs" / job.id / "model.pt").read_text() == "weights"


def test_a_file_of_the_project_that_is_named_like_a_module_does_not_break_it(lab, project):
    (project / "secrets.py").write_text("raise SystemExit('not the standard library')")
    define("main")
    gpupool("pulumi", *UP)
    assert gp.attach("lab").nodes


def test_an_inline_program_runs_again_and_is_told_that_its_nodes_go_unchecked(project, monkeypatch):
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{project.parent}")
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "the user's own")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert "nothing checks the nodes" in run(sys.executable, "-c", INLINE).stdout


def test_its_preview_has_the_price(aws):
    write_stack(aws, limits={"ttl": "2h"})
    assert "Total $0.805/h, at most $" in gpupool("pulumi", "preview").stdout


@pytest.mark.long
def test_it_names_the_command_that_fails_over(aws):
    write_stack(aws)
    aws.fail("stock")
    diagnostics = gpupool("pulumi", *UP, code=255).stdout.partition("Diagnostics:")[2]
    assert "InsufficientInstanceCapacity" in diagnostics and "run `gpupool up lab`, which fails over" in diagnostics


@pytest.mark.long
def test_it_fails_with_the_log_of_a_failed_set_up_and_records_the_nodes(aws, project):
    write_stack(aws, image={"apt": ["no-such-package"]}, limits={"storage": "none"})
    with Fleet(aws, project.parent / "hosts"):
        assert "Unable to locate package no-such-package" in gpupool("pulumi", *UP, code=255).stdout
        assert [node.instance_id for node in gp.attach("lab").nodes] == [each.id for each in aws.instances()]


@pytest.mark.long
def test_after_a_kill_it_leaves_no_second_instance(aws, monkeypatch):
    monkeypatch.setenv("GPUPOOL_NO_WAIT", "1")
    write_stack(aws, limits={"storage": "none"})
    engine = subprocess.Popen(["gpupool", "pulumi", *UP], stdout=subprocess.DEVNULL)

    def strike(request):
        if request.action == "ec2:RunInstances":
            family = [psutil.Process(engine.pid), *psutil.Process(engine.pid).children(recursive=True)]
            on_each(family, psutil.Process.kill)

    aws.on_request = strike
    engine.wait()
    aws.on_request = None
    (stray,) = wait_for(aws.instances)
    gpupool("pulumi", "cancel", "--yes")
    gpupool("pulumi", *UP)
    (only,) = aws.instances()
    assert only.id != stray.id


def test_it_refuses_a_stack_whose_down_was_cut_short(lab):
    define("main")
    gpupool("pulumi", *UP)
    stack = gp.Stack("lab")
    journal = UpdateJournal(stack.engine)
    journal.accounts(stack.engine.state())
    journal.record_destroying()
    assert f"Finish that with `gpupool down {stack.id}`" in gpupool("pulumi", *UP, code=255).stdout


@pytest.mark.long
def test_without_a_refresh_it_fails_on_a_node_that_has_ended(lab):
    with emulated("gcp") as gcp:
        write_stack(gcp, limits={"storage": "none"})
        gp.Stack("lab").apply()
        gcp.terminate(gcp.instances()[0].id)
        assert "`pulumi up --refresh` brings it back" in gpupool("pulumi", *UP, "--refresh=false", code=255).stdout
