"""Which AWS nodes `up` makes, leaves alone and replaces."""

import time

import pytest

import gpupool as gp
from gpupool.clouds.provider import account_for
from tests.emulators.aws_ec2 import TARGET
from tests.support.clouds import REGIONS, sent, stack_of
from tests.support.plans import with_no_changes

pytestmark = pytest.mark.long


def by_name(aws):
    return {each.tags["Name"].removeprefix("lab-"): each for each in aws.instances()}


def test_a_pool_comes_up_whole_past_a_full_region_and_throttling(aws, capfd):
    aws.ec2.limits_rates = True
    aws.ec2.refuse("CreateVpc", "VpcLimitExceeded", "The maximum number of VPCs has been reached.", region="us-east-2")
    # The provider tries a request three times, so 17 refusals fail at least one of eight nodes that EC2 has started.
    aws.ec2.refuse("DescribeVolumes", "RequestLimitExceeded", "Request limit exceeded.", 503, times=17)
    stack_of(aws, nodes=8, regions=REGIONS["aws"], limits={"storage": "none"}).apply()
    said = capfd.readouterr().err
    assert said.count("Delete a VPC") == 1 and "Trying again in 1 s: AWS is throttling requests" in said
    assert sorted(each.id for each in aws.instances()) == sorted(node.instance_id for node in gp.attach("lab").nodes)
    assert [each.zone[:-1] for each in aws.instances()] == ["us-west-2"] * 8

    # None of these has booted, and there is no ttl. Their backstops outlast a `down` that fails, and end them.
    account = account_for("aws")
    found = account.find(gp.attach("lab").inventory.id, ["us-west-2"])
    aws.fail("delete")
    with pytest.raises(gp.ProvisionError, match="may not be terminated"):
        account.remove([each for each in found if each.kind in ("instance", "schedule", "role", "instance profile")])
    aws.run_backstops(time.time() + 1800)
    assert len(aws.instances()) == 8
    aws.run_backstops(time.time() + 3600)
    assert aws.instances() == [] and aws.scheduler.schedules == {}


def test_a_new_reservation_leaves_running_nodes_alone_and_takes_those_that_replace_halted_ones(aws, capfd):
    first, second = (aws.ec2.reserve("us-east-2a", "g6.xlarge", size, tenancy="dedicated") for size in (3, 2))
    stack_of(aws, nodes=3, reservation=first, limits={"storage": "none"}).apply()
    before = by_name(aws)
    aws.stop(before["train-1"].id)
    aws.ec2.ends_slowly = True
    aws.terminate(before["train-2"].id)
    aws.ec2.ends_slowly = False

    changed = stack_of(aws, nodes=3, reservation=second, limits={"storage": "none"})
    plan = changed.plan()
    assert sorted(plan.doomed_nodes) == ["train-1", "train-2"]
    replaced_at = int(time.time())
    changed.apply(force=True, plan=plan)
    after = by_name(aws)
    assert after["train-0"].id == before["train-0"].id and not sent(aws, "ec2:StopInstances")
    assert {name: each.raw[TARGET] for name, each in after.items()} == {
        "train-0": first,
        "train-1": second,
        "train-2": second,
    }
    assert len(aws.ec2.live()) == 3
    assert aws.backstop(after["train-0"]) < replaced_at + 3600 <= aws.backstop(after["train-1"]) <= time.time() + 3600
    assert "running nodes outside its reservation" in capfd.readouterr().err

    # Now the reservation is full, and the place of a node that ends is free only once it is gone.
    aws.ec2.ends_slowly = True
    aws.terminate(after["train-2"].id)
    launches = len(sent(aws, "ec2:RunInstances"))

    def finish_after_the_refusal(request):
        if request.action == "ec2:DescribeInstances" and len(sent(aws, "ec2:RunInstances")) > launches:
            aws.finish_ending()

    aws.on_request = finish_after_the_refusal
    changed.apply(force=True, plan=with_no_changes(changed))
    assert "Waiting for the nodes that are ending" in capfd.readouterr().err
    assert [name for name, each in by_name(aws).items() if each.id != after[name].id] == ["train-2"]
