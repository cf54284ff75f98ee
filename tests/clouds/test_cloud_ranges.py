"""Cloud pools that size themselves, with heads and nodes booted from their user-data."""

import itertools
import json
import os
import sys
import threading
import time

import pytest

import gpupool as gp
from tests.support import cloud_ranges as ranges
from tests.support.cloud_ranges import capacities, having_file, head_of, host_of, launched, showing_logs
from tests.support.clouds import definition, sent, stack_of
from tests.support.commands import gpupool, run
from tests.support.fleet import Fleet
from tests.support.images import baked_images, write_stack
from tests.support.pools import change_limits
from tests.support.processes import wait_for

# The longest takes five minutes on two busy cores, and some machines are half as fast.
pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

PATIENCE = 300
# Under gpupool, its first two attempts each stall two steps past a checkpoint.
TRAINING = """
import json, os, pathlib, sys, time
import torch
import gpupool as gp

torch.distributed.init_process_group("gloo")
rank, attempt = torch.distributed.get_rank(), int(os.environ.get("GPUPOOL_ATTEMPT", 0))
output = pathlib.Path(os.environ["GPUPOOL_OUTPUT_DIR"])
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
first = 0
if (output / "last.pt").exists():
    first, weights, momentum = torch.load(output / "last.pt")
    model.load_state_dict(weights), optimizer.load_state_dict(momentum)
print("from step", first, flush=True)
for step in range(first, 15):
    batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + rank))
    optimizer.zero_grad()
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if step % 5 == 4 and attempt:
        if rank == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), output / "last.pt")
        gp.runtime.commit()
    if attempt and step == 5 * attempt + 1:
        pathlib.Path(f"/var/tmp/stalled-{attempt}").touch()
        time.sleep(3600)
if rank == 0:
    (output / "weights.json").write_text(json.dumps([each.tolist() for each in model.parameters()]))
torch.distributed.barrier()
del model
torch.distributed.destroy_process_group()
if not attempt:
    os._exit(0)  # under torchrun, gloo sometimes aborts while the interpreter shuts down
"""


def events():
    return [(each["kind"], each["detail"]) for each in json.loads(gpupool("events", "lab", "--json").stdout)]


def stalled(fleet, attempt):
    wait_for(lambda: len(having_file(fleet, f"/var/tmp/stalled-{attempt}")) == 2, PATIENCE, f"attempt {attempt}")
    return launched(fleet.cloud)


def test_a_job_finishes_unwatched_through_two_preemptions_and_the_pool_ends_itself(cloud, project):
    (project / "train.py").write_text(TRAINING)
    uninterrupted = project.parent / "uninterrupted"
    uninterrupted.mkdir()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port=29731"]
    run(*torchrun, "train.py", env={**os.environ, "GPUPOOL_OUTPUT_DIR": str(uninterrupted)})

    write_stack(cloud, nodes="0..2", capacity=["spot", "on-demand"], release_after="2s")
    with Fleet(cloud, project.parent / "hosts") as fleet, showing_logs(fleet):
        gpupool("up", "lab", "--yes")
        assert launched(cloud) == []
        job = gpupool("run", "lab", "--detach", "--gpus", "2", "--", "train.py").stdout.strip()
        with gp.attach("lab") as runner:
            change_limits(runner.agent(runner.nodes[0].name), idle_seconds=15, in_use=True)

        first = stalled(fleet, 1)
        assert capacities(cloud) == ["spot"] * 2
        fleet.noticed.update(each.id for each in first)
        second = stalled(fleet, 2)
        assert capacities(cloud) == ["spot"] * 2 and not {each.id for each in first} & {each.id for each in second}
        ranges.set_stock(cloud, spot=0)
        for each in second:
            cloud.terminate(each.id)
        wait_for(lambda: capacities(cloud) == ["on-demand"] * 2, PATIENCE, "the third pair")
        wait_for(lambda: not launched(cloud), PATIENCE, "the pool to shrink")
        assert head_of(cloud)
        wait_for(lambda: not cloud.instances(), PATIENCE, "the head to end itself")

    gpupool("fetch", "lab", job, "--to", "home")
    assert (project / "home/weights.json").read_text() == (uninterrupted / "weights.json").read_text()
    log = gpupool("logs", "lab", job).stdout
    assert "from step 10" in log
    assert any(kind == "refused" and " spot in " in detail for kind, detail in events())
    assert json.loads(gpupool("status", "lab", "--json").stdout)["spent_usd"] > 0
    gpupool("down", "lab", "--yes")
    assert cloud.leftovers() == []


@gp.distributed(gpus=2, secrets=["TOKEN"], torch=False)
def read_secret():
    return os.environ["TOKEN"]


def during_launch(cloud, accident, nth=1):
    """Have something happen after the head has sent its nth launch from now, and before the cloud answers that."""
    happened, seen = threading.Event(), itertools.count(1)

    def strike(request):
        if request.action == ranges.LAUNCH[cloud.name] and next(seen) == nth:
            accident()
            happened.set()

    cloud.on_request = strike
    return happened


def tokens_sent(cloud):
    """The idempotency token of each launch that a head has sent."""
    if cloud.name == "gcp":
        return [each.query["requestId"] for each in cloud.requests if each.action == "compute.instances.bulkInsert"]
    return [each["ClientToken"] for each in sent(cloud, "ec2:RunInstances") if "gpupool-launch" in each.values()]


def seconds_left():
    return json.loads(gpupool("status", "lab", "--json").stdout)["seconds_left"]


def test_a_head_that_dies_in_a_launch_leaks_nothing_and_plain_pulumi_ends_a_full_pool(cloud, project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-for-the-job")
    write_stack(cloud, nodes="1..2", limits={"ttl": "2h"})
    gpupool("init")
    gpupool("pulumi", "stack", "init", "lab")
    with Fleet(cloud, project.parent / "hosts") as fleet, showing_logs(fleet):
        gpupool("pulumi", "up", "--yes", "--skip-preview")
        wait_for(lambda: having_file(fleet, f"{ranges.NODE_ROOT}/heard"), PATIENCE, "a node to join with no client")
        ends = time.time() + seconds_left()
        ranges.check_rights(cloud)

        # Its agent is killed. The next one sends the same request, which gets the same node.
        fleet.has_power = False
        (agent,) = ranges.agents_on(host_of(fleet, head_of(cloud)))
        killed = during_launch(cloud, agent.kill)
        with gp.attach("lab"):
            job = read_secret.submit()
            assert killed.wait(PATIENCE)
        wait_for(lambda: len(tokens_sent(cloud)) == 3, PATIENCE, "the launch to be sent again")
        assert len(set(tokens_sent(cloud))) == 2
        wait_for(lambda: "is booting" in gpupool("status", "lab").stdout, what="the head to know its node")
        assert len(launched(cloud)) == 2

        # The whole machine goes, with a launch unanswered. Its successor ends the old nodes, and runs the job.
        head = head_of(cloud)
        cloud.answers_to_lose.add(ranges.LAUNCH[cloud.name])
        lost = during_launch(cloud, lambda: cloud.terminate(head.id), nth=2)
        cloud.terminate(launched(cloud)[1].id)
        assert lost.wait(PATIENCE)
        orphans = {each.id for each in launched(cloud)}
        assert len(orphans) == 2
        fleet.has_power = True
        monkeypatch.delenv("TOKEN")
        gpupool("up", "lab", "--yes")
        assert gp.attach("lab").job(job.id).result() == ["hunter2-for-the-job"] * 2
        wait_for(lambda: not orphans & {each.id for each in launched(cloud)}, PATIENCE, "the orphans to be ended")
        assert len(launched(cloud)) == 2
        assert time.time() + seconds_left() == pytest.approx(ends, abs=30)
        told = [repr(each.raw) + each.user_data for each in cloud.instances()]
        assert not [each for each in told if "hunter2" in each]

        gpupool("pulumi", "destroy", "--yes", "--skip-preview")
        assert cloud.instances() == []
    gpupool("down", "lab", "--yes")
    assert cloud.leftovers() == []


def test_one_head_gives_up_on_nodes_that_fail_to_boot_while_another_boots_them_from_its_baked_image(gcp, project):
    broken = definition(gcp, nodes="0..1", image={"apt": ["no-such-package"]}, capacity="flex-start").pools["train"]
    baked = definition(gcp, nodes="0..1", bake=True, release_after="1s").pools["train"]
    stack = gp.Stack("lab", gp.ClusterSpec(pools={"broken": broken, "baked": baked}))
    with Fleet(gcp, project.parent / "hosts") as fleet, showing_logs(fleet), stack.up():
        unbootable = gp.function(pool="broken")(int).submit()
        assert gp.function(pool="baked")(abs)(-1) == 1
        with pytest.raises(gp.GpuPoolError, match="(?s)got no nodes for it.*Unable to locate package no-such-package"):
            unbootable.result()
        wait_for(lambda: not launched(gcp), what="the failed nodes to be ended")
        assert "It has stopped asking for nodes" in gpupool("status", "lab").stdout
    tries = [each for each in sent(gcp, "compute.instances.insert") if "gpupool-launch" in each["labels"]]
    assert [each["scheduling"]["provisioningModel"] for each in tries] == ["FLEX_START"] * 3
    (launch,) = sent(gcp, "compute.instances.bulkInsert")
    image = launch["instanceProperties"]["disks"][0]["initializeParams"]["sourceImage"]
    assert [image.rpartition("/")[2]] == baked_images(gcp)


def test_nodes_with_efa_come_together_and_get_their_addresses_and_backstops(aws, project):
    stack = stack_of(aws, gpu="h100:8", nodes="0..2")
    with Fleet(aws, project.parent / "hosts", gpus=8) as fleet, showing_logs(fleet), stack.up():
        fleet.has_power = False
        gp.distributed(gpus=16, torch=False)(int).submit()
        wait_for(lambda: [bool(each.public_ip and aws.backstop(each)) for each in launched(aws)] == [True] * 2)
        first, second = launched(aws)
        assert first.raw is second.raw and first.raw["cards"] == 32
        assert first.raw["Placement.GroupName"] in aws.ec2.groups
        stack.destroy(discard=True)
    assert aws.leftovers() == []
