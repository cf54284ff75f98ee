"""A command does not ask Pulumi for what has not changed, and misses nothing that has."""

import json
import os
import sys

import pytest

import gpupool as gp
from tests.support.commands import gpupool, run
from tests.support.processes import kill_under

DEFINITION = "pools:\n  main: {{cloud: local, nodes: {nodes}{more}}}\n"


def define(folder, nodes=1, more=""):
    (folder / "stacks" / "lab.yaml").write_text(DEFINITION.format(nodes=nodes, more=more))


def engine_runs(*arguments, **options):
    """The first word of each Pulumi command that a gpupool command runs."""
    lines = gpupool("-v", *arguments, **options).stderr.splitlines()
    return [line.split("Running pulumi ")[1].split()[0] for line in lines if "Running pulumi " in line]


def node_names():
    return [node["name"] for node in json.loads(gpupool("status", "lab", "--json").stdout)["nodes"]]


def copies_with_keys(home):
    return [path for path in home.glob("exports/*") if b"PRIVATE KEY" in path.read_bytes()]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A stack in a folder that is a team's backend. The tests leave it up."""
    folder = tmp_path_factory.mktemp("team")
    (folder / "project").mkdir()
    (folder / "passphrase").write_text("ours")
    variables = {
        "GPUPOOL_HOME": str(folder / "home"),
        "PULUMI_BACKEND_URL": f"file://{folder}",
        "PULUMI_CONFIG_PASSPHRASE_FILE": str(folder / "passphrase"),
    }
    options = {"cwd": folder / "project", "env": os.environ | variables}
    gpupool("init", **options)
    define(folder / "project")
    gpupool("up", "lab", "--yes", **options)
    yield folder, variables
    kill_under(folder)


@pytest.fixture
def team(shared, monkeypatch):
    folder, variables = shared
    monkeypatch.chdir(folder / "project")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return folder


@pytest.mark.parametrize("command", ["jobs", "status"])
def test_a_second_command_runs_no_engine(team, command):
    gpupool(command, "lab")
    assert engine_runs(command, "lab") == []


@pytest.mark.parametrize("arguments", [["jobs", "lab"], ["status", "lab"], ["run", "lab", "--", "true"]])
def test_a_common_command_imports_no_slow_library(team, arguments):
    gpupool(*arguments)
    imported = run(sys.executable, "-X", "importtime", "-m", "gpupool", *arguments).stderr
    names = {line.rpartition("|")[2].strip() for line in imported.splitlines()}
    assert "gpupool.runner.runner" in names
    assert not names & {"pydantic", "pulumi", "rich", "cryptography", "psutil", "jinja2"}


def test_an_up_with_no_change_only_previews(team):
    assert [word for word in engine_runs("up", "lab") if word != "stack"] == ["preview"]


def test_a_change_to_the_outputs_alone_is_applied(team):
    nodes = len(node_names())
    define(team / "project", nodes, more=", cache_size: 3GiB")
    assert "No changes." in gpupool("up", "lab").stdout
    assert gp.attach("lab").inventory.pools[0].cache_gib == 3


def test_a_colleagues_up_is_seen_at_once(team):
    nodes = len(node_names()) + 1
    define(team / "project", nodes)
    gpupool("up", "lab", "--yes", env=os.environ | {"GPUPOOL_HOME": str(team / "colleague")})
    assert len(node_names()) == nodes


def test_the_copy_does_not_get_past_a_wrong_passphrase(team, tmp_path):
    gpupool("jobs", "lab")
    (tmp_path / "wrong").write_text("theirs")
    said = gpupool("jobs", "lab", code=1, env=os.environ | {"PULUMI_CONFIG_PASSPHRASE_FILE": str(tmp_path / "wrong")})
    assert "incorrect passphrase" in said.stderr


def test_keys_are_not_written_where_their_passphrase_is_not(team, tmp_path, monkeypatch):
    monkeypatch.delenv("PULUMI_CONFIG_PASSPHRASE_FILE")
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "ours")
    monkeypatch.setenv("GPUPOOL_HOME", str(tmp_path))
    assert gp.attach("lab").inventory.keys.link
    assert copies_with_keys(tmp_path) == []


def test_no_copy_of_the_keys_outlasts_down(project):
    home = project.parent / "home"
    gpupool("init")
    gpupool("up", "local", "--yes")
    assert copies_with_keys(home)
    gpupool("down", "local", "--yes")
    assert copies_with_keys(home) == []
