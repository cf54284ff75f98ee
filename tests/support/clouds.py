"""Stacks on the emulated clouds."""

import contextlib
import fnmatch
import json
import os
import re
from unittest import mock

import gpupool as gp
from tests.emulators.aws import Aws
from tests.emulators.gcp import Gcp
from tests.provision import REPOSITORY

CLOUDS = {"aws": Aws, "gcp": Gcp}
RESULTS_BUCKET = re.compile("gpupool-[0-9a-f]{12}")
# Parts of methods' names, and what their permissions have in those places.
PERMISSION_NAMES = {
    ".insert": ".create",
    ".aggregatedList": ".list",
    ".patch": ".update",
    ".wait": ".get",
    "iam.projects.": "iam.",
    "secretmanager.projects.": "secretmanager.",
    "cloudresourcemanager.": "resourcemanager.",
    "projects.locations.list": "locations.list",
    "projects.locations.repositories.dockerImages": "dockerimages",
    "projects.locations.repositories.packages.versions": "versions",
    "projects.locations.repositories": "repositories",
}
REGIONS = {"aws": ["us-east-2", "us-west-2"], "gcp": ["us-central1", "europe-west4"]}


@contextlib.contextmanager
def emulated(name, host="127.0.0.1"):
    with CLOUDS[name](host) as cloud, mock.patch.dict(os.environ, cloud.env):
        yield cloud
        assert not cloud.violations, cloud.violations
        assert not (missing := undocumented(cloud)), f"docs/{name}.md lacks the permissions {missing}"


def policy_allows(action, resource):
    """Whether the manual's AWS policy allows an action on a resource, or on any if that is None."""
    page = (REPOSITORY / "docs" / "aws.md").read_text()
    for rule in json.loads(page.split("```json")[1].split("```")[0])["Statement"]:
        resources = [rule["Resource"]] if isinstance(rule["Resource"], str) else rule["Resource"]
        covered = resource is None or any(fnmatch.fnmatchcase(resource, each) for each in resources)
        if covered and any(fnmatch.fnmatchcase(action, each) for each in rule["Action"]):
            return True
    return False


def undocumented(cloud):
    """The requests that the manual's permissions would not allow."""
    if cloud.name == "aws":
        return [needed for needed in cloud.needed if not policy_allows(*needed)]
    page = (REPOSITORY / "docs" / "gcp.md").read_text()
    actions = {each.action for each in cloud.requests if getattr(each, "is_users", True)}
    lines = page.split("```text")[1].split("```")[0].split()
    allowed = "|".join(line.translate(str.maketrans("{,}", "(|)")) for line in lines)
    for method, permission in PERMISSION_NAMES.items():
        actions = {action.replace(method, permission) for action in actions}
    # Anyone may ask what they may do.
    actions.discard("artifactregistry.repositories.testIamPermissions")
    return sorted(action for action in actions if not re.fullmatch(allowed, action))


def definition(cloud, limits=None, **pool):
    pool = {"cloud": cloud.name, "gpu": "l4", "regions": REGIONS[cloud.name][:1], **pool}
    return gp.ClusterSpec(pools={"train": gp.PoolSpec(**pool)}, **limits or {})


def stack_of(cloud, name="lab", limits=None, **pool):
    return gp.Stack(name, definition(cloud, limits, **pool))


def check_expiry(cloud):
    """The stack's own bucket lets only what was fetched expire, and keeps nothing that was deleted."""
    if cloud.name == "gcp":
        (bucket,) = [each for name, each in cloud.storage.buckets.items() if RESULTS_BUCKET.fullmatch(name)]
        rule, abort = sorted(bucket["lifecycle"]["rule"], key=lambda each: each["action"]["type"] != "Delete")
        assert (abort["action"]["type"], abort["condition"]["age"]) == ("AbortIncompleteMultipartUpload", 1)
        assert {key: value for key, value in rule["condition"].items() if value} == {"daysSinceCustomTime": 30}
        assert int(bucket["softDeletePolicy"]["retentionDurationSeconds"]) == 0
        return
    s3 = cloud.client("s3")
    (bucket,) = [each for each in s3.list_buckets()["Buckets"] if RESULTS_BUCKET.fullmatch(each["Name"])]
    abort, expire = s3.get_bucket_lifecycle_configuration(Bucket=bucket["Name"])["Rules"]
    assert abort["AbortIncompleteMultipartUpload"] == {"DaysAfterInitiation": 1} and "Days" not in abort.get(
        "Expiration", {}
    )
    assert expire["Expiration"] == {"Days": 30}
    assert expire["Filter"]["And"]["Tags"] == [{"Key": "gpupool-fetched", "Value": "true"}]


def sent(cloud, action):
    """The bodies of the requests of one kind that the cloud received."""
    return [request.body for request in cloud.requests if request.action == action]
