"""How the Automation API drives the real engine, on a small program that is not gpupool's."""

import signal
import subprocess
import sys
import threading

import pytest

import gpupool as gp
from gpupool.stack.engine.driver import Engine
from gpupool.stack.engine.install import find_engine
from gpupool.stack.engine.project import PulumiProject
from tests.provision import REPOSITORY, lowest
from tests.support.commands import run
from tests.support.processes import wait_for

PROGRAM = """
import os, time
import pulumi
from pulumi import dynamic

class Gated(dynamic.ResourceProvider):
    def create(self, inputs):
        open("started", "w").close()
        while os.path.exists("gate"):
            time.sleep(0.05)
        return dynamic.CreateResult("made", {})

class Thing(dynamic.Resource):
    pass

Thing(Gated(), "thing", {})
pulumi.export("key", pulumi.Output.secret("hunter2"))
"""
OPEN = """
import pathlib, sys
from gpupool.stack.engine.driver import Engine
from gpupool.stack.engine.project import PulumiProject
engine = Engine(PulumiProject(pathlib.Path.cwd()), "lab")
"""


@pytest.fixture
def engine(project):
    (project / "Pulumi.yaml").write_text("name: own\nruntime: {name: python, options: {toolchain: pip}}\n")
    (project / "__main__.py").write_text(PROGRAM)
    return Engine(PulumiProject(project), "lab")


def test_each_method_runs_the_engine_once(engine, project, monkeypatch):
    calls, wrapper = project.parent / "calls", project.parent / "pulumi"
    wrapper.write_text(f'#!/bin/sh\necho "$1" >> "{calls}"\nexec "{find_engine()}" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("GPUPOOL_PULUMI", str(wrapper))
    engine.create()
    assert [(step.op, step.name) for step in engine.preview().steps] == [("create", "thing")]
    assert engine.up().ok and engine.refresh().ok and engine.destroy().ok
    engine.remove()
    assert calls.read_text().split() == ["stack", "preview", "up", "refresh", "destroy", "stack"]


def test_only_select_changes_the_selected_stack(engine):
    engine.create()
    assert engine.refresh().ok and engine.project.selected_stack() is None
    engine.select()
    assert engine.project.selected_stack() == "lab"


def test_a_state_is_imported_with_its_secrets_still_encrypted(engine):
    engine.create()
    assert engine.up().ok
    state = engine.state()
    engine.import_state(state.without({"made"}))
    after = engine.state(secrets=True)
    assert "hunter2" not in str(state) and "hunter2" in str(after)
    assert len(after.resources) == len(state.resources) - 1


def test_reading_the_state_does_not_import_the_sdk(engine):
    assert run(sys.executable, "-c", OPEN + "print(engine.state(), 'pulumi' in sys.modules)").stdout == "None False\n"


def test_a_command_that_fails_is_one_error_in_the_engines_words(engine):
    with pytest.raises(gp.ProvisionError, match=r"^Pulumi failed: no stack named 'lab' found$"):
        engine.remove()


def test_an_update_that_fails_before_its_first_event_says_why_and_leaves_no_thread(engine):
    before = set(threading.enumerate())
    outcome = engine.up()
    assert not outcome.ok and outcome.text == "error: no stack named 'lab' found"
    assert set(threading.enumerate()) <= before


def test_the_oldest_sdk_runs_every_update_and_lets_python_exit_after_a_failed_one(engine, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "src"))
    steps = "early = engine.up(); engine.create(); engine.cancel(); engine.select()\n"
    steps += "print(early.ok, engine.preview().ok, engine.up(parallel=8).ok, engine.refresh().ok, engine.destroy().ok)"
    assert run(lowest.PYTHON, "-c", OPEN + steps).stdout == "False True True True True\n"


def test_at_ctrl_c_the_engine_records_the_step_that_it_has_begun(engine, project):
    engine.create()
    (project / "gate").touch()
    with subprocess.Popen([sys.executable, "-c", OPEN + "engine.up()"], stderr=subprocess.PIPE, text=True) as client:
        try:
            wait_for((project / "started").exists)
            client.send_signal(signal.SIGINT)
            assert "Letting the engine finish" in client.stderr.readline()
        finally:
            (project / "gate").unlink()
        assert "KeyboardInterrupt" in client.stderr.read()
    state = engine.state()
    assert not state.interrupted and "made" in [resource.get("id") for resource in state.resources]
