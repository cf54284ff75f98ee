"""Stacks that a release made, as scripts/record_release.py recorded them, under today's code."""

import json
import re
import time
from dataclasses import replace
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.runner.packing.recipes import PYTHON
from gpupool.stack.volumes import volumes_of
from tests.support.clouds import check_expiry, emulated
from tests.support.commands import gpupool, not_waiting
from tests.support.recordings import replay, restore

STORED = Path(__file__).with_name("stored")
# What ends a node, or takes it down for a while.
DISRUPTIVE = {
    *("ec2:RunInstances", "ec2:TerminateInstances", "ec2:StopInstances", "ec2:StartInstances", "ec2:RebootInstances"),
    *(f"compute.instances.{method}" for method in ("insert", "delete", "stop", "start", "reset", "update")),
    "compute.networks.patch",
}


def samples(*kinds):
    found = [path for kind in kinds for path in sorted(STORED.glob(f"*/{kind}"))]
    assert found
    return pytest.mark.parametrize("sample", found, ids=lambda path: f"{path.parent.name}-{path.name}")


def pulumi_up():
    """What it did to each resource that it changed, by the resource's name."""
    done = gpupool("pulumi", "up", "--stack", "lab", "--yes", "--skip-preview", "--json", env=not_waiting())
    events = [json.loads(line) for line in done.stdout.splitlines()]
    steps = [event["resourcePreEvent"]["metadata"] for event in events if "resourcePreEvent" in event]
    assert any(".node." in step["urn"] for step in steps)
    return {step["urn"].rpartition("::")[2]: step["op"] for step in steps if step["op"] not in ("same", "refresh")}


def scheduling(project):
    """What each GCP node is asked to have. The tests' provider is older than some of it, and would see no change."""
    (state,) = project.parent.glob("home/state/.pulumi/stacks/*/lab.json")
    resources = json.loads(state.read_text())["checkpoint"]["latest"]["resources"]
    return {each["urn"]: each["inputs"].get("scheduling") for each in resources if ".node." in each["urn"]}


@pytest.mark.long
@samples("aws", "gcp")
def test_a_cloud_stack_opens_and_pulumi_up_with_a_new_volume_leaves_its_nodes_running(sample, project):
    restore(sample, project)
    with emulated(sample.name) as cloud:
        replay(sample, cloud)
        running, resources = {each.id for each in cloud.instances()}, cloud.leftovers()
        before = gp.attach("lab").inventory
        assert {node.instance_id for node in before.nodes} == running
        assert before.limits.ttl_seconds == 6 * 3600 and before.storage[cloud.name].url.endswith(f"{before.id}/")

        with (project / "stacks" / "lab.yaml").open("a") as definition:
            definition.write("\nvolumes:\n  models:\n")
        scheduled = scheduling(project)
        changed = pulumi_up()
        assert scheduling(project) == scheduled
        assert not {name: op for name, op in changed.items() if ".node." in name or op not in ("create", "update")}
        assert not DISRUPTIVE & {request.action for request in cloud.requests}
        assert set(resources) <= set(cloud.leftovers())
        after = gp.attach("lab").inventory
        assert after.volumes == volumes_of(gp.Stack("lab")) and after.volumes["models"].kept_on == cloud.name
        check_expiry(cloud)
        if cloud.name == "aws":
            # Their watchdogs were out of reach, and cannot renew a lease, so it is a long one.
            assert {round((cloud.backstop(each) - time.time()) / 3600) for each in cloud.instances()} == {30}
            cloud.run_backstops(time.time() + 30 * 3600)
            assert cloud.instances() == []
        else:
            assert {node.backstop_seconds for node in [*before.nodes, *after.nodes]} == {30 * 3600}
        assert (after.id, after.keys, after.storage) == (before.id, before.keys, before.storage)
        assert [(node.instance_id, node.host_key) for node in after.nodes] == [
            (node.instance_id, node.host_key) for node in before.nodes
        ]


@pytest.fixture
def jobs(sample, project):
    """The local sample's jobs by name, oldest first. Its nodes were killed with one job running and one queued."""
    restore(sample, project)
    with gp.attach("lab") as runner:
        named = {}
        for job in runner.jobs():
            named.setdefault(job.record.name, []).append(job)
        yield named


@samples("local")
def test_jobs_that_were_over_keep_their_states_logs_and_results(jobs):
    (script, _), (function,), (failed,), (cancelled, lost) = (
        jobs[name] for name in ("train.py", "abs", "int", "sleep")
    )
    states = [job.status() for job in (script, function, failed, cancelled, lost)]
    assert states == ["succeeded", "succeeded", "failed", "cancelled", "lost"]
    assert "rank 1, attempt 1" in script.logs(rank=1)
    assert sorted(path.name for path in script.fetch().iterdir()) == ["rank-0.txt", "rank-1.txt"]
    for job in (function, failed):
        job.tracker.record = replace(job.record, python=PYTHON)  # a number and a ValueError load under any version
    assert function.result() == 7
    assert isinstance(pytest.raises(gp.JobError, failed.result).value.__cause__, ValueError)


@samples("local")
def test_jobs_that_were_running_or_queued_finish(jobs):
    (_, running), (queued,) = jobs["train.py"], jobs["round"]
    assert (running.wait(), queued.wait()) == ("succeeded", "succeeded")
    assert (running.fetch() / "rank-1.txt").read_text() == "attempt 2"
    queued.tracker.record = replace(queued.record, python=PYTHON)
    assert queued.result() == 8


@samples("local")
def test_a_local_stack_keeps_its_nodes_and_its_extended_deadline(sample, project):
    restore(sample, project)
    (limits,) = project.parent.glob("home/nodes/*/main-0/limits.json")
    end = json.loads(limits.read_text())["deadline"] + 5 * 3600
    assert not [name for name in pulumi_up() if ".node." in name]
    left = json.loads(gpupool("status", "lab", "--json").stdout)["seconds_left"]
    assert time.time() + left == pytest.approx(end, abs=600)

    (project / "stacks" / "lab.yaml").write_text(
        re.sub("ttl: .*", "ttl: 3000d", (project / "stacks" / "lab.yaml").read_text())
    )
    pulumi_up()
    held = json.loads(limits.read_text())
    assert (held["deadline"], held["extension"]) == (pytest.approx(held["started"] + 3000 * 86400, abs=60), 5 * 3600)
