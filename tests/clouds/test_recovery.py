"""Killed updates, and stacks whose state is lost."""

import json
import re
import shutil

import pytest

from tests.support.buckets import SCHEMES
from tests.support.clouds import REGIONS, stack_of
from tests.support.commands import gpupool
from tests.support.crashes import crash_and_recover


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "seed", "verb", "how", "then"),
    [
        ("aws", 6, "up", "kill all", "up"),
        ("gcp", 0, "up", "kill gpupool", "down"),
        ("gcp", 4, "down", "kill all", "down"),
    ],
)
def test_running_again_after_a_kill_leaves_no_duplicate_and_no_leftover(request, name, seed, verb, how, then):
    cloud = request.getfixturevalue(name)
    assert crash_and_recover(cloud, seed, verb, then, how).startswith(how)
    assert cloud.leftovers() == []


def test_sweep_removes_a_stack_whose_state_is_lost_and_nothing_else(cloud, project, monkeypatch):
    def sweep(*arguments, **options):
        return gpupool("sweep", "--cloud", cloud.name, "--region", REGIONS[cloud.name][0], *arguments, **options)

    if cloud.name == "aws":
        cloud.client("ec2", "us-east-2").create_vpc(CidrBlock="10.9.0.0/16")
        cloud.client("s3").create_bucket(Bucket="gpupool-0123456789ab")
    else:
        cloud.compute.insert("projects/my-project/global/networks", {"name": "mine", "description": "[1]"})
        cloud.storage.create_bucket({"name": "datasets"})
        grant = {"role": "roles/storage.objectUser", "members": ["user:me@example.com"]}
        cloud.iam.policy("buckets/datasets", {"etag": "AA==", "bindings": [grant]})
    cloud.keep()
    volumes = {"volumes": {"models": "auto"}}
    stack_of(cloud, limits=volumes, nodes=2, buckets=f"{SCHEMES[cloud.name]}://datasets").apply()
    everything = cloud.leftovers()
    (volumes_bucket,) = [each for each in everything if re.fullmatch("buckets/gpupool-volumes-[^:]*", each)]
    assert "live: `gpupool down lab`" in sweep("--yes").stdout
    shutil.rmtree(project.parent / "home")
    with monkeypatch.context() as patch:
        patch.setenv("LOGNAME", "colleague")
        assert "someone else's" in sweep("--yes").stdout
    (listed,) = json.loads(sweep("--json").stdout)
    assert (listed["stack"], listed["spared"]) == ("lab", None) and 1.4 < listed["usd_per_hour"] < 1.7
    assert "Nothing was changed" in sweep(input="no\n", code=1).stderr
    assert cloud.leftovers() == everything
    sweep(input="yes\n")
    assert cloud._listing() == {*cloud._given, volumes_bucket}
