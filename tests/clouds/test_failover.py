"""Stock, quota, throttling and failing deletes, injected at the emulators."""

import json
import time

import pytest

import gpupool as gp
from tests.emulators.gcp_discovery import Refusal
from tests.support.clouds import REGIONS, definition, stack_of
from tests.support.commands import gpupool, not_waiting

pytestmark = pytest.mark.long


def test_out_of_stock_moves_on_while_what_had_started_is_still_ending_and_sticks(aws, project, capfd):
    gpupool("init")
    # This machine has EFA, so the node that is left behind also stands in a placement group.
    spec = definition(aws, nodes=2, regions=REGIONS["aws"], machine_type="g6.8xlarge", capacity="spot")
    (project / "stacks" / "lab.yaml").write_text(json.dumps(spec.to_data()))
    aws.ec2.stock["us-east-2a"] = 1
    aws.ec2.ends_slowly = True
    aws.fail("quota", zone="us-east-2b")
    aws.fail("throttle", times=2)
    gp.Stack("lab").apply()
    said = capfd.readouterr().err
    assert "us-east-2a: out of stock" in said
    assert "quota L-3819A6DF (spot G and VT vCPUs) in us-east-2 must allow 64" in said
    (ending,) = aws.ec2.ending()
    assert aws.ec2.cancelled_spot_requests == {f"sir-{ending.id[2:]}"}
    assert "us-east-2c" not in said
    located = aws.instances()
    assert [each.zone for each in located] == [located[0].zone] * 2 and located[0].zone.startswith("us-west-2")
    aws.clear_faults()
    gpupool("pulumi", "up", "--yes", "--skip-preview", "--expect-no-changes", env=not_waiting())
    assert [each.id for each in aws.instances()] == [each.id for each in located]
    assert aws.ec2.groups[located[0].raw["Placement.GroupName"]]["strategy"] == "cluster"
    aws.finish_ending()
    gpupool("pulumi", "destroy", "--yes", "--skip-preview")
    aws.run_backstops(time.time() + 3600)  # the schedules outlast their nodes, and then delete themselves
    assert aws.leftovers() == [f"buckets/gpupool-{located[0].tags['gpupool-id']}"]


def test_zones_come_before_capacity_kinds_and_running_nodes_never_move(gcp, capfd):
    gcp.compute.stock["spot"] = 0
    gcp.fail("throttle", times=2)
    stack_of(gcp, capacity=["spot", "on-demand"]).apply()
    tried = [line.split(": ")[2] for line in capfd.readouterr().err.splitlines() if "out of stock" in line]
    assert tried == ["g2-standard-4 spot in us-central1-a", "g2-standard-4 spot in us-central1-b"]
    (running,) = gcp.instances()
    assert running.raw["scheduling"].get("provisioningModel") != "SPOT"

    grown = stack_of(gcp, nodes=2, capacity=["spot", "on-demand"])
    plan = grown.plan()
    gcp.fail("stock", times=2)
    with pytest.raises(gp.ProvisionError, match="cannot add nodes beside its running ones"):
        grown.apply(plan=plan)
    assert len(gp.attach("lab").nodes) == 1
    grown.apply(wait="10m", plan=plan)
    assert running in gcp.instances() and [each.zone for each in gcp.instances()] == [running.zone] * 2

    gcp.fail("delete")
    failed = gpupool("down", "lab", "--yes", "--discard", code=1).stderr
    assert "Still there, and perhaps billing" in failed and running.id in failed
    gcp.clear_faults()
    gpupool("down", "lab", "--yes", "--discard")
    assert gcp.leftovers() == []


def test_if_nothing_works_nothing_is_left_and_every_attempt_is_listed(gcp):
    gcp.fail("stock", region="us-central1")
    gcp.fail("quota", region="europe-west4")
    with pytest.raises(gp.ProvisionError, match="could not start anywhere") as caught:
        stack_of(gcp, nodes=2, regions=REGIONS["gcp"]).apply()
    assert [line.strip() for line in str(caught.value).splitlines()[1:-1]] == [
        "g2-standard-4 on-demand in us-central1-a: out of stock",
        "g2-standard-4 on-demand in us-central1-b: out of stock",
        "g2-standard-4 on-demand in europe-west4-a: quota NVIDIA_L4_GPUS in europe-west4 must allow 2",
    ]
    assert gcp.leftovers() == []


def test_a_new_service_account_that_is_not_usable_yet_reruns_the_update(gcp, monkeypatch, capfd):
    insert, refused = gcp.compute.insert, []

    def refuse_the_first_node(collection, body):
        if collection.endswith("/instances") and not refused:
            email = body["serviceAccounts"][0]["email"]
            refused.append(email)
            raise Refusal(404, "notFound", f"The resource '{email}' of type 'serviceAccount' was not found.")
        return insert(collection, body)

    monkeypatch.setattr(gcp.compute, "insert", refuse_the_first_node)
    stack_of(gcp, limits={"storage": "none"}).apply()
    assert "Trying again in 1 s" in capfd.readouterr().err
    assert [each.zone for each in gcp.instances()] == ["us-central1-a"]


CREATES = {"aws": {"ec2:CreateSubnet", "ec2:RunInstances"}, "gcp": {"compute.instances.insert"}}


def test_a_create_whose_answer_is_lost_ends_with_one_of_the_resource(cloud):
    cloud.answers_to_lose |= CREATES[cloud.name]
    stack_of(cloud, limits={"storage": "none"}).apply()
    assert not cloud.answers_to_lose
    assert len(cloud.instances()) == 1
    assert len([each for each in cloud.leftovers() if "subnet" in each]) == 1
