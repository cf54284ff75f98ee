"""Stacks and commands on an image that the account has already. No host boots."""

import json
import re
import shutil
import threading

import pytest

import gpupool as gp
from gpupool.stack.images import baking
from tests.provision import REPOSITORY
from tests.support.clouds import REGIONS, definition, sent
from tests.support.commands import gpupool, run
from tests.support.images import bake_elsewhere, baked_images, write_stack

BAKED = {"limits": {"storage": "none"}, "bake": True, "image": {"pip": ["tabulate"]}}


def listed(cloud):
    return json.loads(gpupool("image", "ls", "--cloud", cloud.name, "--json").stdout)


def regional_image(spec):
    placement = gp.Stack("lab", spec).placement
    return baking.images_of(placement, placement.pools[0])[0]


def test_ls_shows_an_images_size_and_price_and_rm_leaves_nothing_of_it(cloud):
    name = bake_elsewhere(cloud, definition(cloud, **BAKED))
    assert re.search(rf"{name} .* ready +12.9 GB +\$0.600 ", gpupool("image", "ls", "--cloud", cloud.name).stdout)
    gpupool("image", "rm", name, "--cloud", cloud.name, "--yes")
    assert cloud.leftovers() == []


def test_rm_asks_first(gcp):
    name = bake_elsewhere(gcp, definition(gcp, **BAKED))
    assert "Nothing was changed" in gpupool("image", "rm", name, input="n\n", code=1).stderr
    assert baked_images(gcp) == [name]


def test_rm_of_an_unknown_image_names_the_nearest(gcp):
    name = bake_elsewhere(gcp, definition(gcp, **BAKED))
    assert f"Did you mean {name}" in gpupool("image", "rm", name[:-1], "--yes", code=2).stderr


def test_rm_refuses_while_it_cannot_see_who_uses_the_image(aws):
    name = bake_elsewhere(aws, definition(aws, **BAKED))
    aws.ec2.refuse("DescribeInstances", "UnauthorizedOperation", "No.", 403, region="us-east-2")
    assert "a pool may use" in gpupool("image", "rm", name, "--cloud", "aws", "--yes", code=1).stderr
    assert baked_images(aws) == [name]


def test_a_project_that_has_artifact_registry_off_still_lists_its_images(gcp):
    gcp.containers.is_enabled = False
    name = bake_elsewhere(gcp, definition(gcp, **BAKED))
    assert [each["name"] for each in listed(gcp)] == [name]


def test_an_image_that_a_colleague_is_making_is_waited_for(aws, monkeypatch):
    monkeypatch.setattr(baking, "POLL_SECONDS", 0.1)
    aws.images.first_state = "pending"
    name = bake_elsewhere(aws, spec := definition(aws, **BAKED))
    looks = threading.Semaphore(2)
    aws.on_request = lambda each: (
        each.action == "ec2:DescribeImages" and not looks.acquire(False) and aws.images.finish()
    )
    assert regional_image(spec).ensure().name == name and len(sent(aws, "ec2:CreateImage")) == 1


def test_an_image_that_failed_is_removed_and_made_again(aws):
    spec = definition(aws, **BAKED)
    bake_elsewhere(aws, spec, "us-west-2")
    aws.images.first_state = "failed"
    name = bake_elsewhere(aws, spec)
    aws.images.first_state = "available"
    regional_image(spec).ensure()
    assert [(each["name"], each["state"]) for each in listed(aws)] == [(name, "ready")] * 2


@pytest.mark.long
def test_a_running_node_keeps_its_image_which_cannot_be_removed_until_a_system_change_replaces_it(cloud):
    first = bake_elsewhere(cloud, spec := definition(cloud, **BAKED))
    stack = gp.Stack("lab", spec)
    stack.apply()
    (running,) = cloud.instances()
    assert [each["users"] for each in listed(cloud)] == [[f"lab/train ({stack.id})"]]
    assert "is used by lab/train" in gpupool("image", "rm", first, "--cloud", cloud.name, "--yes", code=1).stderr

    assert gp.Stack("lab", definition(cloud, **{**BAKED, "bake": False})).plan().doomed_nodes == []

    second = bake_elsewhere(cloud, spec := definition(cloud, **{**BAKED, "image": {"pip": [], "apt": ["ffmpeg"]}}))
    gp.Stack("lab", spec).apply(force=True)
    (new,) = cloud.instances()
    assert (running.image, new.image) == (first, second)
    gpupool("image", "rm", first, "--cloud", cloud.name, "--yes")
    assert baked_images(cloud) == [second]


@pytest.mark.long
def test_failover_to_another_region_copies_the_image(aws):
    spec = write_stack(aws, zones=[f"{region}a" for region in REGIONS["aws"]], regions=None, **BAKED)
    name = bake_elsewhere(aws, spec)
    aws.fail("stock", region="us-east-2")
    gp.Stack("lab").apply()
    assert [(each.zone, each.image) for each in aws.instances()] == [("us-west-2a", name)]
    assert [each["Encrypted"] for each in sent(aws, "ec2:CopyImage")] == ["true"]


def test_the_plan_says_where_a_missing_image_is_copied_from(aws):
    bake_elsewhere(aws, spec := definition(aws, **BAKED), "us-west-2")
    text = str(gp.Stack("lab", spec).plan())
    assert "is copied from us-west-2" in text and "$0.600 a month, for 12.9 GB" in text


@pytest.mark.long
def test_a_program_of_ones_own_gets_the_image_in_each_region_and_its_destroy_leaves_them(aws, project, monkeypatch):
    name = bake_elsewhere(aws, definition(aws, **BAKED))
    shutil.copytree(REPOSITORY / "examples" / "own_image", project, dirs_exist_ok=True)
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{project.parent}")
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "the user's own")
    run("pulumi", "stack", "init", "dev")
    assert re.search(r"image_ids *: output<", run("pulumi", "preview").stdout) and baked_images(aws) == [name]
    run("pulumi", "up", "--yes", "--skip-preview")
    ids = {each["region"]: each["id"] for each in listed(aws)}
    assert list(ids) == REGIONS["aws"]
    assert json.loads(run("pulumi", "stack", "output", "--json").stdout) == {
        "image_name": name,
        "image_id": ids["us-east-2"],
        "image_ids": ids,
        "disk_gb": 100,
        "python": "/var/lib/gpupool/node/baked/bin/python",
    }
    run("pulumi", "destroy", "--yes", "--skip-preview")
    assert baked_images(aws) == [name] * 2


def test_a_region_that_the_account_forbids_does_not_keep_an_image_elsewhere(aws):
    name = bake_elsewhere(aws, definition(aws, **BAKED))
    aws.fail("denied", region="eu-west-1")
    gpupool("image", "rm", name, "--cloud", "aws", "--region", "us-east-2", "--yes")
    assert aws.leftovers() == []
