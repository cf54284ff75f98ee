"""Baking for real: the engine, the providers, and builders that boot from their user-data."""

import json
import os
import subprocess
import time

import psutil
import pytest

import gpupool as gp
from gpupool.node.cloud_config import NODE_ROOT
from tests.support.commands import gpupool
from tests.support.files import files_with
from tests.support.fleet import GATEWAY, Fleet
from tests.support.images import all_but_images, baked_images, blueprint_of, ddp_step, package_index, write_stack
from tests.support.packages import source_files, write_files
from tests.support.processes import on_each, wait_for

pytestmark = pytest.mark.long

CAPTURES = ("ec2:CreateImage", "compute.images.insert")
SMALL = {"limits": {"storage": "none"}, "bake": True}
PASSWORD = "correct-horse-battery"


def builders(fleet):
    return [host for host in fleet.hosts.values() if host.instance.tags["gpupool-pool"] == "builder"]


def test_an_image_is_made_once_for_all_stacks_and_again_for_a_changed_package(cloud, project):
    gpupool("init")
    first = blueprint_of(write_stack(cloud, image={"pip": ["tabulate"]}, **SMALL)).name
    with Fleet(cloud, project.parent / "hosts") as fleet:
        assert f"{first} is ready" in gpupool("image", "bake", "lab").stdout
        assert (baked_images(cloud), all_but_images(cloud)) == ([first], [])

        assert f"image {first} exists" in gpupool("up", "lab", "--yes").stdout
        assert [each.image for each in cloud.instances()] == [first]
        assert first in gpupool("down", "lab", "--yes").stderr.partition("These images are kept")[2]
        assert (baked_images(cloud), all_but_images(cloud)) == ([first], [])

        # Another size of machine, in a stack of another name.
        write_stack(cloud, "second", image={"pip": ["tabulate"]}, cpus=8, **SMALL)
        gp.Stack("second").up()
        (running,) = cloud.instances()
        assert (running.image, baked_images(cloud), len(builders(fleet))) == (first, [first], 1)

        # Plain `pulumi up` bakes too. The node that runs stays, and the new one boots from the new image.
        changed = write_stack(cloud, "second", image={"pip": ["tabulate", "six"]}, cpus=8, nodes=2, **SMALL)
        second = blueprint_of(changed).name
        gpupool("pulumi", "up", "--yes", "--skip-preview")
        assert baked_images(cloud) == sorted([first, second])
        assert running in cloud.instances() and sorted(each.image for each in cloud.instances()) == baked_images(cloud)


def test_a_failed_set_up_shows_its_log_and_leaves_no_image_and_no_builder(gcp, project):
    write_stack(gcp, image={"apt": ["no-such-package"]}, **SMALL)
    with Fleet(gcp, project.parent / "hosts"):
        said = gpupool("up", "lab", "--yes", code=1).stderr
    assert "No image was made" in said and "Unable to locate package no-such-package" in said
    assert gcp.leftovers() == []


def kill_a_bake(cloud, actions):
    """Kill it, with its engine, as the cloud gets one of these requests."""
    bake = subprocess.Popen(["gpupool", "image", "bake", "lab"], stderr=subprocess.DEVNULL)

    def strike(request):
        if request.action in actions:
            family = [*psutil.Process(bake.pid).children(recursive=True), psutil.Process(bake.pid)]
            on_each(family, psutil.Process.kill)

    cloud.on_request = strike
    assert bake.wait() == -9
    cloud.on_request = None


def test_the_sealed_builder_of_a_killed_bake_has_a_backstop_and_ends_itself(cloud, project):
    name = blueprint_of(write_stack(cloud, image={"pip": []}, **SMALL)).name
    with Fleet(cloud, project.parent / "hosts") as fleet:
        kill_a_bake(cloud, CAPTURES)
        (instance,) = cloud.instances()
        if cloud.name == "aws":
            assert cloud.backstop(instance) <= time.time() + 3600
        else:
            assert cloud.compute.get(instance.id)["status"] == "RUNNING", "GCP clears a stopped machine's limit"
            assert int(instance.raw["scheduling"]["maxRunDuration"]["seconds"]) <= 26 * 3600
        path = builders(fleet)[0].path("/run/gpupool/limits.json")
        limits = json.loads(wait_for(lambda: path.exists() and path.read_text()))
        assert limits["deadline"] <= time.time() + 3600
        path.write_text(json.dumps({**limits, "deadline": time.time()}))
        wait_for(lambda: not cloud.instances(), what="the builder to end itself")
    assert not [each for each in cloud.leftovers() if "disks/" in each or each.startswith("vol-")]
    assert name in gpupool("sweep", "--cloud", cloud.name, "--yes").stdout.partition("These images are kept")[2]
    assert (baked_images(cloud), all_but_images(cloud)) == ([name], [])


def test_the_next_bake_removes_the_builder_that_a_killed_one_had_just_launched(gcp, project):
    name = blueprint_of(write_stack(gcp, image={"pip": []}, **SMALL)).name
    with Fleet(gcp, project.parent / "hosts") as fleet:
        kill_a_bake(gcp, ["compute.instances.insert"])
        (stray,) = wait_for(lambda: builders(fleet))
        path = stray.path(f"{NODE_ROOT}/limits.json")
        assert json.loads(wait_for(lambda: path.exists() and path.read_text()))["idle_seconds"] == 600
        assert json.loads(stray.path("/opt/gpupool/watchdog.json").read_text())["is_builder"]
        gpupool("image", "bake", "lab")
    assert (baked_images(gcp), all_but_images(gcp)) == ([name], [])


def identity_of(host):
    """What is a host's own: its keys, its machine id, and the key that it lets in."""
    files = ["/etc/ssh/ssh_host_ed25519_key", "/etc/ssh/ssh_host_ed25519_key.pub", "/etc/machine-id"]
    texts = [host.path(name).read_text() for name in [*files, "/home/ubuntu/.ssh/authorized_keys"]]
    private, public, machine_id, client = texts
    # The lines before this one are the same in every key of the type.
    return {private.splitlines()[3], public.split()[1], machine_id.strip(), client.split()[1]}


def test_a_host_on_the_builders_disk_trains_with_no_package_server_and_has_none_of_its_secrets(
    gcp, project, monkeypatch
):
    spec = write_stack(gcp, gpu="l4:2", image={"pip": ["torch"], "gpu_enabled": False}, **SMALL)
    with Fleet(gcp, project.parent / "hosts", gpus=2, real_uv=True) as fleet:
        with package_index(project.parent / "index", f"me:{PASSWORD}") as (url, _):
            monkeypatch.setenv("PIP_INDEX_URL", url)
            monkeypatch.setenv("PIP_TRUSTED_HOST", GATEWAY)
            with subprocess.Popen(["gpupool", "image", "bake", "lab"]) as bake:
                (builder,) = wait_for(lambda: builders(fleet), 300)
                wait_for(builder.path(f"{NODE_ROOT}/setup").exists)
                secrets = {PASSWORD, *identity_of(builder)}
            assert bake.returncode == 0
        disk = fleet.images[blueprint_of(spec).name].files
        assert len(secrets) == 5 and files_with(disk, secrets) == []
        assert sorted(os.listdir(f"{disk}{NODE_ROOT}")) == ["baked", "envs", "libraries", "programs", "tools"]

        with gp.Stack("lab").up() as runner:
            job = ddp_step().submit()
            assert job.result() == [(1.5, True)] * 2 and "Building the environment" not in job.logs()
            host = fleet.host(runner.nodes[0])
            assert len(identity_of(host)) == 4 and not identity_of(host) & secrets
            assert "install_packages python3-venv" not in host.instance.user_data

            write_files(project / "mine", source_files("mine"))
            more = {"pip": ["torch", "tabulate", "./mine"], "gpu_enabled": False}
            with package_index(project.parent / "index", f"me:{PASSWORD}") as (_, asked):
                versions = gp.function(image=more)(
                    lambda: (__import__("mine").VERSION, __import__("tabulate").__name__)
                )
                assert versions() == ("1.0", "tabulate")
            assert {path.split("/")[1] for path in asked if path.endswith(".whl")} == {"tabulate"}
