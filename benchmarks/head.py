"""What a long queue and a large pool cost their head."""

import contextlib
import statistics
import subprocess
import sys
import time

import gpupool as gp
from benchmarks.measure import Row, seconds, under
from gpupool.protocol.nodes import MemberInfo, SlotCounts
from gpupool.protocol.rpc import ListActive, UpdateMembers
from gpupool.protocol.wire import LAUNCH_PROTOCOL
from gpupool.spec.pool import MAX_NODES
from tests.support.pools import Machines

MB = 1 << 20
FEW, MANY = 1_000, 10_000
RESTARTS = 5


def cpu_once_quiet(process):
    """A process's CPU seconds, once it has finished what it does in the background."""
    before = -1
    while (now := sum(process.cpu_times()[:2])) - before > 0.02:
        before = now
        time.sleep(1)
    return now


def cpu_of_restart(machines, jobs):
    """The median of several, since a short queue adds little more than one restart differs from the next."""
    samples = []
    for _ in range(RESTARTS):
        machines.reboot(0)
        with gp.Runner(machines.inventory()) as runner:
            assert len(runner.groups[0].ask(ListActive()).jobs) == jobs
            samples.append(cpu_once_quiet(machines.agent(0)))
    print(jobs, samples, file=sys.stderr)
    return statistics.median(samples)


def costs_of_queue(folder, jobs):
    """The CPU seconds of submitting so many jobs, in client and agent, and what they add to the agent's restart."""
    machines = Machines(folder.parent / f"machines-{jobs}", "local", nodes=1, gpus=1)
    with machines.runner():
        gp.function(retries=2 * RESTARTS)(time.sleep).submit(3600)
    with_none = cpu_of_restart(machines, 1)
    with machines.runner():
        before = cpu_once_quiet(machines.agent(0)) + time.process_time()
        queued = gp.function(abs)
        for number in range(jobs):
            queued.submit(number)
        submitting = cpu_once_quiet(machines.agent(0)) + time.process_time() - before
    restarting = cpu_of_restart(machines, 1 + jobs) - with_none
    machines.close()
    return submitting, restarting


def long_queue(folder):
    costs = zip(costs_of_queue(folder, FEW), costs_of_queue(folder, MANY), strict=True)
    rows = []
    for work, (few, many) in zip(["submit", "restart with"], costs, strict=True):
        figure = f"{many:.2f} s; {FEW:,} jobs {few:.2f} s; {many / few:.1f}x as much"
        rows.append(Row(f"CPU to {work} {MANY:,} queued jobs", figure, "within 12x", many <= 12 * few))
    return rows


@contextlib.contextmanager
def pool_of(folder, nodes):
    """A real head, and a runner on it. Its other nodes are stand-ins, all in one process."""
    machines = Machines(folder.parent / f"machines-{nodes}", "local", nodes=2, gpus=8)
    runner = machines.runner()
    command = [sys.executable, "-m", "benchmarks.stand_in_nodes", machines.root(0) / "link.pem"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=sys.path[0]) as stand_ins, runner:
        alike = {"id": "", "host": "127.0.0.1", "port": int(stand_ins.stdout.readline()), "slots": SlotCounts(8, 8)}
        alike |= {"real_gpus": 0, "usd_per_hour": 0, "launch_protocol": LAUNCH_PROTOCOL}
        group = runner.groups[0]
        added = [MemberInfo(name=f"stand-in-{index}", **alike) for index in range(nodes - 2)]
        group.members = group.ask(UpdateMembers(None, added)).members
        assert len(group.available_slots()) == nodes
        try:
            yield machines.agent(0)
        finally:
            machines.close()
            stand_ins.kill()


def share_of_a_core(process):
    process.cpu_percent()
    time.sleep(20)
    return process.cpu_percent()


def large_pool(folder):
    with pool_of(folder, MAX_NODES) as head:
        on_all = gp.distributed(torch=False)(time.sleep)
        took = seconds(lambda: assert_succeeds(on_all.submit(0)))
        running = on_all.submit(40)
        waiting = on_all.submit(0)
        time.sleep(15)
        share = share_of_a_core(head)
        assert (running.status(), waiting.status()) == ("running", "queued")
        assert_succeeds(running)
        assert_succeeds(waiting)
        return [
            under(f"The first job on all GPUs of {MAX_NODES:,} nodes, from submission to its end", took, 60),
            under("The head's share of a core, with one such job running and one waiting", share, 100, "%"),
            under("Its memory", head.memory_info().rss / MB, 1000, "MB"),
        ]


def assert_succeeds(job):
    assert job.wait() == "succeeded", job.record.error


ROWS = {"queue": long_queue, "nodes": large_pool}
