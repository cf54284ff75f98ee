"""A container's way from podman, through a real registry, to a node that pulls it with its own role."""

import json
import re

import pytest

import gpupool as gp
from tests.support.commands import gpupool
from tests.support.containers import BASE, use_podman
from tests.support.files import files_with
from tests.support.fleet import Fleet
from tests.support.images import write_stack
from tests.support.registry import cloud_registry

pytestmark = pytest.mark.long

WHERE = "import os\nprint('in', os.environ['WHERE'], os.path.exists('/run/.containerenv'))\n"


def test_a_pushed_container_runs_a_job_on_a_node_that_stores_no_password(cloud, project, monkeypatch):
    use_podman(project.parent, monkeypatch, with_devices=False)
    (project / "trainer.yaml").write_text(f"container: {BASE}\nenv: {{WHERE: the pushed image}}\n")
    (project / "where.py").write_text(WHERE)
    small = {"limits": {"storage": "none"}, "gpu": None}
    write_stack(cloud, **small)
    with (
        cloud_registry(cloud, project.parent, monkeypatch) as registry,
        Fleet(cloud, project.parent / "hosts", gpus=0, registry=registry) as fleet,
    ):
        pushed = gpupool("image", "push", "trainer.yaml", "lab", "--engine", "podman").stdout.strip()
        assert re.fullmatch(r"\S+/gpupool/trainer@sha256:[0-9a-f]{64}", pushed)
        assert not list(project.parent.glob("home/login-*"))

        # On one cloud the builder pulls it, and on the other the node.
        write_stack(cloud, image={"container": pushed}, bake=cloud.name == "gcp", **small)
        runner = gp.Stack("lab").up()
        assert len(registry.pulls) == (cloud.name == "gcp")
        assert "in the pushed image True" in gpupool("run", "lab", "--", "where.py").stdout
        (password,) = registry.pulls
        host = fleet.host(runner.nodes[0])
        for place in [host.written, host.path("/run"), *(image.files for image in fleet.images.values())]:
            assert files_with(place, [password]) == []

        listed = json.loads(gpupool("image", "ls", "--cloud", cloud.name, "--json").stdout)
        (stored,) = [each for each in listed if each["kind"] == "container"]
        assert (stored["id"], stored["users"]) == (pushed, [f"lab/train ({runner.inventory.id})"])
        assert stored["usd_per_month"] == pytest.approx(stored["size"] / 2**30 * 0.1) and stored["size"] > 1 << 20
        assert "is used by" in gpupool("image", "rm", stored["name"], "--cloud", cloud.name, "--yes", code=1).stderr

        other = pushed.partition("gpupool/")[0] + "others/trainer:v1"
        (project / "other.yaml").write_text(f"container: {other}\n")
        refused = gpupool("run", "lab", "--image", "other.yaml", "--", "where.py", code=1).stderr
        assert "name a container from there in the pool's own image" in refused

        assert stored["name"] in gpupool("down", "lab", "--yes").stderr
        gpupool("image", "rm", pushed, "--cloud", cloud.name, "--yes")
        assert registry.images(pushed.partition("/")[2].partition("@")[0]) == []
