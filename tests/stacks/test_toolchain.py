"""A project that an earlier release made, under the real engine."""

import pytest
from ruamel.yaml import YAML

import gpupool as gp
from gpupool.stack.engine.project import PulumiProject

OLD = "name: team  # ours\nruntime: python\n\n# The program\nmain: stacks/\n"
PIP = {"name": "python", "options": {"toolchain": "pip"}}


def write_project(folder, text, encoding="utf-8"):
    (folder / "stacks").mkdir(parents=True)
    (folder / "stacks" / "__main__.py").write_text("import gpupool")
    (folder / "Pulumi.yaml").write_bytes(text.encode(encoding))
    return PulumiProject(folder)


def runtime_of(folder):
    return YAML(typ="safe").load(folder / "Pulumi.yaml")["runtime"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_project_of_the_last_release_gets_its_toolchain_before_the_engine_runs(project, newline, capfd):
    write_project(project, OLD.replace("\n", newline))
    assert gp.Stack("lab", gp.ClusterSpec(pools={"main": {}})).engine.state() is None
    after = (project / "Pulumi.yaml").read_bytes().decode()
    assert runtime_of(project) == PIP and "Added `toolchain: pip`" in capfd.readouterr().err
    assert f"# ours{newline}" in after and f"# The program{newline}" in after
