"""What a cloud node does by itself, through its watchdog."""

import hashlib
import json
import re
import subprocess
import sys
import time

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from gpupool.node import watchdog
from gpupool.node.host.lifetime import Lifetime
from tests.support.processes import wait_for
from tests.support.watchdogs import metadata_server

MAINTENANCE = "instance/maintenance-event"


@pytest.fixture
def metadata():
    """The items that a metadata server on loopback gives, for either cloud."""
    items = {"/latest/api/token": "token"}
    with metadata_server(lambda path: items.get(re.sub("^/(computeMetadata/v1|latest/meta-data)/", "", path))):
        yield items


def test_a_request_with_a_body_is_signed_as_botocore_signs_it():
    keys, body = {"AccessKeyId": "id", "SecretAccessKey": "secret", "Token": "token"}, b'{"State": "ENABLED"}'
    url = "https://scheduler.eu-west-1.amazonaws.com/schedules/gpupool-0123456789ab-i-1"
    headers = watchdog.sign_v4("PUT", url, "eu-west-1", "scheduler", keys, hashlib.sha256(body).hexdigest(), 1e9)
    signature = headers.pop("Authorization").rpartition("Signature=")[2]
    request = AWSRequest("PUT", url, headers, body)
    request.context["timestamp"] = "20010909T014640Z"
    signer = SigV4Auth(Credentials(*keys.values()), "scheduler", "eu-west-1")
    assert signature == signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)


@pytest.mark.parametrize(
    ("now", "lease", "extension", "reason"),
    [(1059, 0, 0, None), (1060, 0, 0, "idle"), (1100, 1050, 0, None), (2000, 1999, 0, "ttl"), (2000, 1999, 5, None)],
)
def test_when_a_node_ends(now, lease, extension, reason):
    limits = {"deadline": 2000, "extension": extension, "idle_seconds": 60}
    given = watchdog.reason_to_end(limits, now, last_use=max(lease, 1000))
    assert given is None if reason is None else reason in given


@pytest.mark.parametrize(
    ("cloud", "spot", "items", "said"),
    [
        ("aws", True, {"spot/instance-action": '{"action": "terminate"}'}, "spot notice"),
        ("aws", True, {}, None),
        ("gcp", True, {"instance/preempted": "TRUE"}, "spot notice"),
        ("gcp", True, {"instance/preempted": "FALSE", MAINTENANCE: "TERMINATE_ON_HOST_MAINTENANCE"}, "maintenance"),
        ("gcp", False, {MAINTENANCE: "TERMINATE_ON_HOST_MAINTENANCE"}, "maintenance"),
        ("gcp", False, {MAINTENANCE: "MIGRATE_ON_HOST_MAINTENANCE"}, None),
        ("gcp", False, {MAINTENANCE: "NONE"}, None),
    ],
)
def test_a_clouds_notice_reaches_the_agent(tmp_path, metadata, cloud, spot, items, said):
    metadata.update(items)
    watchdog.pass_on_notice(tmp_path, cloud, spot)
    leaving = Lifetime(tmp_path).leaving
    if said:
        assert leaving.kind == "preempted" and said in leaving.message
    else:
        assert leaving is None


@pytest.mark.parametrize(("items", "stays"), [({MAINTENANCE: "NONE"}, False), ({}, True)])
def test_a_notice_stays_until_the_cloud_says_that_maintenance_is_over(tmp_path, metadata, items, stays):
    (tmp_path / "notice").write_text("maintenance")
    metadata.update(items)
    watchdog.pass_on_notice(tmp_path, "gcp", spot=False)
    assert bool(Lifetime(tmp_path).leaving) == stays


def test_the_deadline_is_kept_across_a_reboot(tmp_path):
    (tmp_path / "poweroff").write_text(f"#!/bin/sh\n: > '{tmp_path}/off'\n")
    (tmp_path / "poweroff").chmod(0o755)

    def boot(lifetime):
        settings = {"cloud": "aws", "spot": False, "lifetime": lifetime, "idle_seconds": None, "root": str(tmp_path)}
        (tmp_path / "settings.json").write_text(json.dumps(settings))
        command = [sys.executable, "-I", watchdog.__file__, tmp_path / "settings.json"]
        return subprocess.Popen(command, env={"PATH": str(tmp_path)})

    first = boot(3600)
    wait_for((tmp_path / "limits.json").exists)
    first.kill()
    limits = json.loads((tmp_path / "limits.json").read_text())
    assert limits["deadline"] == limits["started"] + 3600 and not (tmp_path / "off").exists()
    (tmp_path / "limits.json").write_text(json.dumps({**limits, "deadline": time.time()}))
    assert boot(3600).wait() == 0 and (tmp_path / "off").exists()
