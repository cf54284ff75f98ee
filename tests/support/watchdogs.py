"""Runs the watchdog in the test's own process, on a clock that the test moves, with nothing to power off."""

import contextlib
import json
import os
import subprocess
import time
from types import SimpleNamespace
from unittest import mock

import pytest

import gpupool as gp
from gpupool.clouds.provider import account_for
from gpupool.clouds.tags import ID_TAG, UNSAVED_TAG
from gpupool.node import watchdog
from gpupool.node.host import lifetime
from tests.support.metadata import serve_metadata
from tests.support.plans import with_no_changes
from tests.support.user_data import files_in


@contextlib.contextmanager
def metadata_server(answer):
    """A metadata server on loopback, for either cloud. `answer` takes a path to its text, or to None."""
    with serve_metadata("127.0.0.1", lambda _, path: answer(path)) as server:
        address = f"127.0.0.1:{server.server_port}"
        with mock.patch.dict(
            os.environ, GCE_METADATA_HOST=address, AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://{address}"
        ):
            try:
                yield
            finally:
                server.shutdown()


class Simulation:
    """Stands in for the `time` module. Sleeping takes no time, and calls `each_step`."""

    def __init__(self):
        self.passed = 0.0
        self.jump = 0.0
        """How far the wall clock is off."""
        self.each_step = lambda: None
        self.commands = []
        """What the watchdog would have run."""
        self._start = time.time()

    def __getattr__(self, name):
        return getattr(time, name)

    def time(self):
        return self._start + self.passed + self.jump

    def monotonic(self):
        return self.passed

    def clock_gettime(self, _clock):
        return self.passed

    def sleep(self, seconds):
        self.passed += seconds
        assert self.passed < 3 * 3600, "the watchdog never ended the node"
        self.each_step()

    def write(self, path, text):
        path.write_text(text)
        os.utime(path, (self.time(), self.time()))


@contextlib.contextmanager
def simulated():
    simulation = Simulation()
    # An agent that is started runs to its end, since no real time passes for it to work in.
    commands = mock.Mock(run=lambda command, **_: simulation.commands.append(command), Popen=subprocess.run)
    commands.DEVNULL = subprocess.DEVNULL
    no_terminals = SimpleNamespace(glob=lambda _: [])
    with (
        mock.patch.multiple(watchdog, time=simulation, subprocess=commands, glob=no_terminals),
        mock.patch.object(lifetime, "time", simulation),
    ):
        yield simulation


def run_watchdog(root, **settings):
    """From its start to the node's end. Returns the reason."""
    defaults = {"cloud": "aws", "spot": False, "lifetime": None, "idle_seconds": None}
    (root / "watchdog.json").write_text(json.dumps({**defaults, **settings, "root": str(root)}))
    watchdog.main(str(root / "watchdog.json"))
    return (root / "ending").read_text()


def settings_of(instance):
    settings = json.loads(files_in(instance.user_data)["/opt/gpupool/watchdog.json"])
    del settings["root"]
    return settings


def leave_unsaved_job(root):
    (root / "jobs" / "job").mkdir(parents=True)
    (root / "settings.json").write_text(json.dumps({"storage": {"url": "s3://results/"}}))


def check_stop_and_restart(cloud, stack, instance, root):
    """Under its own identity, a node with unsaved results stops. `up` keeps it, and once saved it deletes itself."""

    def live_once():
        with metadata_server(lambda path: cloud.metadata(instance, path)), simulated() as simulation:
            run_watchdog(root, **{**settings_of(instance), "lifetime": 4})
        assert simulation.commands == [["poweroff"]]

    def found():
        everything = account_for(cloud.name).find(instance.tags[ID_TAG], [instance.zone[:-1]])
        return [each for each in everything if each.id == instance.id]

    leave_unsaved_job(root)
    live_once()
    if cloud.name == "gcp":
        cloud.shut_down(instance)
    else:
        assert cloud.backstop(instance) is None
    (stopped,) = found()
    assert stopped.started is None and stopped.tags[UNSAVED_TAG] == "true"
    with pytest.raises(gp.ProvisionError, match="is stopped, and its disk has results that were never saved"):
        stack.apply(plan=with_no_changes(stack))

    cloud.start(instance.id)
    (root / "saved").touch()  # from before, and no longer true
    (root / "agent.command").write_text(json.dumps(["touch", "jobs/job/archived", "saved"]))
    live_once()
    if cloud.name == "aws":
        assert cloud.backstop(instance) == pytest.approx(time.time() + watchdog.ENDING_SECONDS, abs=60)
        cloud.shut_down(instance)
    assert found() == []
