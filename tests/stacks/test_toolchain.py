"""A project that an earlier release made, under the real engine."""

import pytest

import gpupool as gp
from tests.support.projects import OLD, PIP, runtime_of, write_project


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_project_of_the_last_release_gets_its_toolchain_before_the_engine_runs(project, newline, capfd):
    write_project(project, OLD.replace("\n", newline))
    assert gp.Stack("lab", gp.ClusterSpec(pools={"main": {}})).engine.state() is None
    after = (project / "Pulumi.yaml").read_bytes().decode()
    assert runtime_of(project) == PIP and "Added `toolchain: pip`" in capfd.readouterr().err
    assert f"# ours{newline}" in after and f"# The program{newline}" in after
