"""From power on to the first job's result, on a plain host and on a baked one."""

import os
import statistics
import sys
import time

import gpupool as gp
from benchmarks.measure import Row, faster
from tests.support.clouds import emulated
from tests.support.commands import gpupool
from tests.support.fleet import GATEWAY, Fleet
from tests.support.images import ddp_step, package_index, write_stack

RUNS = 3
POOL = {"limits": {"storage": "none"}, "gpu": "l4:2", "image": {"pip": ["torch"], "gpu_enabled": False}}


def first_result(fleet, stack):
    """The seconds from power on until the node is ready, and until the job's result. The node is then deleted."""
    fleet.has_power = False
    stack.apply()
    with gp.attach(stack) as runner:
        fleet.has_power = True
        began = time.perf_counter()
        runner.wait_ready()
        ready = time.perf_counter() - began
        assert ddp_step().distributed() == [(1.5, True)] * 2
        done = time.perf_counter() - began
    fleet.cloud.terminate(runner.nodes[0].instance_id)
    print(stack.name, ready, done, file=sys.stderr)
    return ready, done


def baked(folder):
    with (
        emulated("gcp", "0.0.0.0") as cloud,
        Fleet(cloud, folder.parent / "hosts", gpus=2, real_uv=True) as fleet,
        package_index(folder.parent / "index") as (url, _),
    ):
        os.environ.update(PIP_INDEX_URL=url, PIP_TRUSTED_HOST=GATEWAY)
        write_stack(cloud, "baked", bake=True, **POOL)
        write_stack(cloud, "plain", **POOL)
        gpupool("image", "bake", "baked")
        stacks = [gp.Stack("baked"), gp.Stack("plain")]
        rounds = [[first_result(fleet, stack) for stack in stacks] for _ in range(RUNS)]
    (ready, ours), (_, theirs) = (
        [*map(statistics.median, zip(*runs, strict=True))] for runs in zip(*rounds, strict=True)
    )
    return [
        faster("From power on to a first 2-rank DDP result, on a baked host", ours, "a plain host", theirs, 5),
        Row("Of that, until the node is ready", f"{ready:.1f} s"),
    ]


ROWS = {"baked": baked}
