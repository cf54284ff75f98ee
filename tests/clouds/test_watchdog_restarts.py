"""The watchdog starts an agent for the last save, which takes root."""

import json

import pytest

from gpupool.node import watchdog
from tests.support.watchdogs import leave_unsaved_job, metadata_server, simulated


@pytest.fixture
def clock():
    with metadata_server(lambda path: None), simulated() as simulation:
        yield simulation


def test_an_agent_that_keeps_dying_is_started_again_until_the_time_to_save_is_up(tmp_path, clock):
    leave_unsaved_job(tmp_path)
    (tmp_path / "agent.command").write_text(json.dumps(["sh", "-c", "echo >> starts"]))
    watchdog.wait_until_saved(tmp_path)
    assert clock.passed == watchdog.SAVE_SECONDS and len((tmp_path / "starts").read_text()) > 1
