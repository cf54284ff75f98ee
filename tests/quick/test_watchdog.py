"""When a node ends and how, on a simulated clock: the watchdog, and the agent's side of it."""

import json
import time
from dataclasses import replace

import pytest

from gpupool.clouds.tags import UNSAVED_TAG
from gpupool.node import watchdog
from gpupool.node.host.lifetime import Lifetime
from gpupool.protocol.rpc import SetLimits
from tests.support.watchdogs import leave_unsaved_job, metadata_server, run_watchdog, simulated

JUMPS = pytest.mark.parametrize("jump", [7200, -7200])


@pytest.fixture
def clock():
    with metadata_server(lambda path: None), simulated() as simulation:
        yield simulation


def set_extension(root, seconds):
    lifetime = Lifetime(root)
    lifetime.change(replace(SetLimits.keeping(lifetime.status()), extension=seconds))


def work_until(clock, root, busy_until, jump_at, jump):
    """An agent that is busy for a while, on a machine whose clock jumps."""
    agent = Lifetime(root)

    def step():
        if clock.passed <= busy_until:
            agent.renew()
        # After the renewal, which is the worst moment: the lease then looks hours old.
        clock.jump = jump if clock.passed >= jump_at else 0

    clock.each_step = step
    return agent


@JUMPS
@pytest.mark.parametrize("jump_at", [50, 130], ids=["busy", "idle"])
def test_a_clock_jump_does_not_move_the_watchdogs_idle_timeout(tmp_path, clock, jump, jump_at):
    clock.write(tmp_path / "setup", "ok")
    work_until(clock, tmp_path, 100, jump_at, jump)
    assert run_watchdog(tmp_path, idle_seconds=60) == "it was idle"
    assert clock.passed == pytest.approx(160, abs=2)


@JUMPS
def test_a_clock_jump_does_not_move_the_watchdogs_deadline(tmp_path, clock, jump):
    clock.write(tmp_path / "setup", "ok")
    work_until(clock, tmp_path, 9999, 50, jump)
    assert "ttl" in run_watchdog(tmp_path, lifetime=300, idle_seconds=60)
    assert clock.passed == pytest.approx(300, abs=2)


@JUMPS
@pytest.mark.parametrize(("busy_until", "ends_at"), [(100, 160), (9999, 300)], ids=["idle", "deadline"])
def test_a_clock_jump_moves_no_limit_of_a_node_without_a_watchdog(tmp_path, clock, jump, busy_until, ends_at):
    agent = work_until(clock, tmp_path, busy_until, 50, jump)
    agent.arm(300, 60)
    while not agent.ending:
        clock.sleep(1)
        if clock.passed == 80:
            agent = work_until(clock, tmp_path, busy_until, 50, jump)  # a new agent keeps the old one's time
        agent.enforce()
    assert clock.passed == pytest.approx(ends_at, abs=2)


def test_a_node_that_is_started_again_is_not_idle_at_once(tmp_path, clock):
    clock.write(tmp_path / "setup", "ok")
    clock.sleep(1000)
    assert run_watchdog(tmp_path, idle_seconds=60) == "it was idle" and clock.passed == pytest.approx(1060, abs=2)


@pytest.mark.parametrize("text", ["", '{"deadline": 1', "[]", "{}", '{"started": 1, "extension": "x"}'])
def test_corrupt_limits_are_not_taken_for_none(tmp_path, clock, text):
    Lifetime(tmp_path).arm(100, None)
    clock.sleep(50)
    (tmp_path / "limits.json").write_text(text)
    assert Lifetime(tmp_path).status().deadline == pytest.approx(clock.time() + 50)
    assert "ttl" in run_watchdog(tmp_path, lifetime=3600)
    assert clock.passed == pytest.approx(100, abs=2)


@pytest.mark.parametrize(("setup", "ends_at"), [("failed\n", 1800), (None, 3600 + 1800)], ids=["failed", "hung"])
def test_a_node_that_is_never_set_up_ends_though_it_has_no_limit(tmp_path, clock, setup, ends_at):
    if setup:
        clock.write(tmp_path / "setup", setup)
    assert run_watchdog(tmp_path) == "its set-up failed or hung"
    assert clock.passed == pytest.approx(ends_at, abs=2) and clock.commands == [["poweroff"]]


def test_a_node_ends_in_time_to_save_before_its_capacity_block_whatever_its_extension(tmp_path, clock):
    clock.each_step = lambda: set_extension(tmp_path, 86400)
    assert "take it back" in run_watchdog(tmp_path, lifetime=3600, capacity_ends=clock.time() + 800)
    assert clock.passed == pytest.approx(800 - watchdog.ENDING_SECONDS, abs=2)


def test_a_node_ends_in_time_to_save_before_gcp_deletes_it(tmp_path, clock):
    settings = {"cloud": "gcp", "spot": False, "lifetime": None, "idle_seconds": None, "backstop_seconds": 1100}
    assert "take it back" in watchdog.watch(tmp_path, settings)
    assert 0 < clock.passed < 1100 - watchdog.SAVE_SECONDS - watchdog.BOOT_SECONDS


def test_a_node_that_cannot_renew_its_lease_ends_in_time_to_save(tmp_path, clock):
    reason = run_watchdog(tmp_path, schedule_prefix="gpupool-0123456789ab-", backstop_seconds=3600)
    assert "could not renew" in reason and 1800 < clock.passed < 3600 - watchdog.SAVE_SECONDS


def test_a_lease_is_renewed_up_to_the_deadline_by_awss_clock(tmp_path, clock, monkeypatch):
    schedule = {"ScheduleExpression": "at(2000-01-01T00:00:00)", "Target": {"Arn": "terminate"}, "State": "ENABLED"}
    start, renewals = clock.time(), []

    def request(aws, service, method, path, body=b""):
        aws.ahead = 500
        if method == "PUT":
            fields = json.loads(body)
            del fields["ClientToken"]
            renewals.append((clock.passed, fields))
        return json.dumps(schedule)

    def extend():
        if clock.passed == 1000:
            set_extension(tmp_path, 200)

    monkeypatch.setattr(watchdog.Aws, "request", request)
    monkeypatch.setattr(watchdog, "metadata", lambda *_: "i-1")
    clock.write(tmp_path / "setup", "ok")
    clock.each_step = extend
    assert "ttl" in run_watchdog(tmp_path, lifetime=3200, schedule_prefix="x-", backstop_seconds=3600)
    wanted = {0: 3600, 300: 3900, 600: 3920, 900: 3920, 1000: 4120}
    assert renewals[:5] == [
        (at, {**schedule, "ScheduleExpression": time.strftime(watchdog.SCHEDULE_TIME, time.gmtime(start + 500 + end))})
        for at, end in wanted.items()
    ]


@pytest.mark.parametrize(
    ("settings", "folder", "unsaved"),
    [
        ('{"storage": {"url": "s3://b/"}}', "jobs/a", True),
        ('{"storage": {"url": "s3://b/"}}', "parts/a", True),
        ('{"storage": null}', "jobs/a", False),
        ('{"stor', "jobs/a", True),
    ],
)
def test_what_counts_as_unsaved(tmp_path, settings, folder, unsaved):
    (tmp_path / "settings.json").write_text(settings)
    (tmp_path / folder).mkdir(parents=True)
    assert watchdog.has_unsaved_results(tmp_path) == unsaved
    (tmp_path / folder / "archived").touch()
    assert not watchdog.has_unsaved_results(tmp_path)


@pytest.mark.parametrize(("marks", "unsaved"), [(["saved"], False), (["keep"], True), (["keep", "saved"], False)])
def test_the_agents_own_word_on_its_results_counts_first(tmp_path, marks, unsaved):
    if "keep" not in marks:
        leave_unsaved_job(tmp_path)
    for mark in marks:
        (tmp_path / mark).touch()
    assert watchdog.has_unsaved_results(tmp_path) == unsaved


@pytest.mark.parametrize(("is_builder", "commands"), [(True, []), (False, [["poweroff"]])])
def test_a_gcp_machine_that_cannot_delete_itself_stops_unless_it_is_a_builder(monkeypatch, is_builder, commands):
    ran = []
    monkeypatch.setenv("GCE_METADATA_HOST", "127.0.0.1:9")
    monkeypatch.setattr(watchdog.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(watchdog.subprocess, "run", lambda command, check: ran.append(command))
    watchdog.end({"cloud": "gcp", "is_builder": is_builder}, keep_disk=False, backstop=None)
    assert ran == commands


def test_a_launched_node_ends_when_its_head_has_been_silent_for_five_minutes(tmp_path, clock):
    clock.write(tmp_path / "setup", "ok")
    clock.each_step = lambda: clock.passed <= 1000 and clock.write(tmp_path / "heard", "")
    assert run_watchdog(tmp_path, is_launched=True) == "its head was gone"
    assert clock.passed == pytest.approx(1300, abs=4)


@pytest.mark.parametrize("is_head", [True, False])
def test_only_on_a_head_is_an_agent_that_has_died_started_again(tmp_path, clock, is_head):
    clock.write(tmp_path / "setup", "ok")
    (tmp_path / "agent.command").write_text(json.dumps(["touch", "started"]))
    run_watchdog(tmp_path, is_head=is_head, lifetime=20)
    assert (tmp_path / "started").exists() == is_head


def test_the_watchdog_and_the_client_tag_unsaved_results_alike():
    assert watchdog.UNSAVED_TAG == UNSAVED_TAG
