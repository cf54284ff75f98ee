"""`down`, `stacks` and the end of a `with` block, through the real engine, after ordinary accidents."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.spec.pool import MAX_NODES
from gpupool.stack.engine.project import find_project, note_definition
from tests.support.commands import gpupool
from tests.support.pools import Machines
from tests.support.processes import processes_under, wait_for

LOCAL = "ttl: 2h\npools:\n  main: {gpus_per_node: 1}\n"


@gp.function(gpus=1)
def train():
    Path(os.environ["GPUPOOL_OUTPUT_DIR"], "model.pt").write_text("weights")


def define(project, text=LOCAL):
    (project / "stacks").mkdir(exist_ok=True)
    (project / "stacks" / "lab.yaml").write_text(text)


def test_a_block_whose_results_cannot_come_home_ends_its_nodes_keeps_them_and_raises(project):
    define(project)
    (project / "gpupool_runs").write_text("in the way")
    with pytest.raises(gp.ProvisionError, match="(?s)results stay in .*/jobs.*`gpupool down lab`"), gp.Stack("lab"):
        job = train.submit()
    wait_for(lambda: not processes_under(project.parent / "home"))
    (project / "gpupool_runs").unlink()
    gpupool("down", "lab", "--yes")
    assert (project / "gpupool_runs" / job.id / "model.pt").read_text() == "weights"


def test_a_stack_goes_down_though_its_definition_is_now_past_the_limit_on_nodes(project):
    define(project)
    with gp.Stack("lab").up():
        job = train.submit()
        job.wait()
    define(project, LOCAL + f"  large: {{cloud: aws, nodes: {MAX_NODES}}}\n")
    gpupool("down", "lab", "--yes")
    wait_for(lambda: not processes_under(project.parent / "home"))
    assert (project / "gpupool_runs" / job.id / "model.pt").read_text() == "weights"


@pytest.mark.long
def test_an_ssh_stack_is_never_called_down_while_it_runs(project, monkeypatch):
    machines = Machines(project.parent / "machines", "ssh", nodes=1, gpus=1)
    define(project, json.dumps(machines.spec(ttl="2h").to_data()))
    with gp.Stack("lab").up():
        job = train.submit()
        job.wait()
    connected, unconnected = gp.attach("lab"), gp.attach("lab")
    connected.jobs()

    def refusal(name, code=1, **options):
        done = gpupool("down", name, "--yes", code=code, **options)
        assert "is down" not in done.stdout
        return done.stderr

    stack_id = connected.inventory.id
    assert f"lab ({stack_id}) of {project}" in refusal("lba", code=2)
    assert f"lab ({stack_id})" in refusal("lab", env={**os.environ, "GPUPOOL_CLOUD": "local"})
    assert f"has the node ~/.gpupool/nodes/{stack_id}" in refusal("lab", env={**os.environ, "GPUPOOL_HOME": "../new"})
    (project / "stacks/lab.yaml").rename(project / "stacks/big.yaml")
    assert f"lab ({stack_id})" in refusal("big")
    (project / "stacks/big.yaml").rename(project / "stacks/lab.yaml")

    (listed,) = json.loads(gpupool("stacks", "--json", cwd="/").stdout)
    assert 3600 < listed.pop("deadline") - time.time() <= 7200
    facts = {"id": stack_id, "stack": "lab", "project": str(project), "state": "up", "nodes": 1, "unfetched": [job.id]}
    assert listed.items() >= {**facts, "usd_per_hour": 0, "spent_usd": 0}.items()

    machines.hosts[0].stop()
    assert " unknown " in gpupool("stacks", code=1).stdout
    for command in (["jobs", "lab", "--json"], ["down", "lab", "--yes"]):
        assert gpupool(*command, code=1).stdout == ""
    machines.hosts[0].start()

    monkeypatch.chdir(moved := project.rename(project.with_name("moved")))
    assert gpupool("down", "lab", "--yes").stdout == "lab is down.\n"
    assert (moved / "gpupool_runs" / job.id / "model.pt").exists()
    for old_client in (connected, unconnected):
        with pytest.raises(gp.NodeError, match="has ended"):
            train.options(stack=old_client).submit()
    assert not processes_under(machines.hosts[0].home / ".gpupool")
    assert json.loads(gpupool("stacks", "--json").stdout) == []


def test_a_stack_whose_project_is_deleted_goes_down_by_its_id_from_anywhere(project, monkeypatch):
    gpupool("init")
    with gp.Stack("local").up() as runner:
        job = train.submit()
        job.wait()
    monkeypatch.chdir(project.parent)
    shutil.rmtree(project)
    gpupool("down", runner.inventory.id, "--yes")
    assert Path("gpupool_runs", job.id, "model.pt").exists() and not processes_under(project.parent / "home")


@pytest.mark.parametrize(
    ("how", "found"), [("renamed", True), ("moved to another disk", True), ("copied", False), ("unrelated", False)]
)
def test_a_folder_with_no_project_file_keeps_its_stacks_when_it_moves(project, how, found):
    define(project)
    own = find_project("lab", project)
    (own.folder / "Pulumi.lab.yaml").touch()
    note_definition(own, "lab", project / "stacks/lab.yaml")
    name, new = own.name, project.with_name("new")
    if how == "renamed":
        project.rename(new)
    else:
        shutil.copytree(project, new)
    if how == "unrelated":
        define(new, "pools: {other: {}}")
    if how in ("moved to another disk", "unrelated"):
        shutil.rmtree(project)
    os.chdir(new)
    assert (find_project("lab", new / "stacks").name == name) == found


def test_down_keeps_a_local_volume_and_names_it(project):
    define(project, LOCAL + "volumes:\n  models:\n")
    gp.Stack("lab").apply()
    folder = Path(gp.attach("lab").inventory.volumes["models"].url)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights").write_text("1")
    assert f"models: {folder}" in gpupool("down", "lab", "--yes", "--discard").stderr
    assert (folder / "weights").read_text() == "1"
