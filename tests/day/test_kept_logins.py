"""A command leaves its login to the head open for the next one."""

import json

import pytest

import gpupool as gp
from tests.support.commands import gpupool
from tests.support.keepers import keepers_under, logs_in, wait_for_keeper
from tests.support.pools import Machines
from tests.support.processes import kill_under, wait_for


def bring_up(folder, machines, **limits):
    (folder / "lab.yaml").write_text(json.dumps(machines.spec(**limits).to_data()))
    gpupool("up", "lab.yaml", "--yes")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    machines = Machines(folder / "machines", "ssh", nodes=1)
    (folder / "project").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUPOOL_HOME", str(folder / "home"))
        patch.chdir(folder / "project")
        bring_up(folder / "project", machines)
    yield folder, machines
    machines.close()
    kill_under(folder)


@pytest.fixture
def lab(shared, monkeypatch):
    """A stack on one SSH host, whose keeper is running."""
    folder, machines = shared
    monkeypatch.setenv("GPUPOOL_HOME", str(folder / "home"))
    monkeypatch.chdir(folder / "project")
    wait_for_keeper("lab.yaml")
    return folder, machines


def logins(machines):
    return (machines.hosts[0].folder / "log").read_text().count("Accepted publickey")


def test_a_job_runs_with_no_new_login(lab):
    before = logins(lab[1])
    assert gpupool("run", "lab.yaml", "--gpus=1", "--", "echo", "hello").stdout == "hello\n"
    assert logins(lab[1]) == before > 0


def test_a_command_logs_in_itself_after_the_keeper_was_killed(lab):
    for keeper in keepers_under(lab[0]):
        keeper.kill()
        keeper.wait()
    assert logs_in("jobs", "lab.yaml")


def test_a_keeper_leaves_when_its_connection_is_cut(lab):
    assert lab[1].hosts[0].cut_connections()
    wait_for(lambda: not keepers_under(lab[0]), what="the keeper to leave")


def test_a_shell_gets_a_login_of_its_own(lab):
    assert "hello\n" in gpupool("ssh", "lab.yaml", "--", "echo", "hello").stdout


def test_a_keepers_arguments_hold_nothing_of_the_stack(lab):
    assert [keeper.cmdline()[3:] for keeper in keepers_under(lab[0])] == [[]]


def test_a_changed_stack_is_not_reached_through_the_old_login(lab):
    folder, machines = lab
    (folder / "project" / "lab.yaml").write_text(json.dumps(machines.spec(ttl="9h").to_data()))
    # From Python, which leaves no keeper of its own.
    gp.Stack("lab.yaml").up().close()
    assert logs_in("jobs", "lab.yaml")


def test_no_keeper_outlasts_down(project):
    machines = Machines(project.parent / "machines", "ssh", nodes=1)
    try:
        bring_up(project, machines)
        wait_for_keeper("lab.yaml")
        gpupool("down", "lab.yaml", "--yes")
        wait_for(lambda: not keepers_under(project.parent), what="the keeper to leave")
    finally:
        machines.close()
