"""Training speed inside a job, against the same script under torchrun.

A shared machine's speed drifts by a tenth from one run to the next, which would drown a target of 1%. So both sides
train at once, and take turns of a quarter second, in which every process of the other side is suspended.
"""

import os
import statistics
import time

import psutil

from benchmarks.measure import Row
from tests.support.cards import IDLE, Cards
from tests.support.pools import Machines
from tests.support.processes import on_each, wait_for

SCRIPT = """
import itertools, os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = [torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.Adam(model.parameters()), torch.randn(256, 256)
counter = os.open(sys.argv[1], os.O_WRONLY)
for step in itertools.count():
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        os.pwrite(counter, b"%12d" % step, 0)
"""
# One pair's ratio is still off by about 3%.
PAIRS, TURNS, TURN_SECONDS, WARM_UP_STEPS = 50, 16, 0.25, 400


class Side:
    """A launcher with all its processes: for gpupool, the node's agent and everything under it."""

    def __init__(self, launcher, counter):
        self.counter, self.steps, self.seconds = counter, 0, 0
        wait_for(lambda: self.count() > WARM_UP_STEPS)
        self.processes = [launcher, *launcher.children(recursive=True)]
        self.each(psutil.Process.suspend)

    def count(self):
        return int(self.counter.read_text() or 0)

    def each(self, action):
        on_each(self.processes, action)

    def take_turn(self):
        self.each(psutil.Process.resume)
        before, began = self.count(), time.perf_counter()
        time.sleep(TURN_SECONDS)
        self.steps += self.count() - before
        self.seconds += time.perf_counter() - began
        self.each(psutil.Process.suspend)


def one_pair(folder, machines, runner):
    counters = [folder.parent / name for name in ("ours", "theirs")]
    for counter in counters:
        counter.write_text("")
    command = ["torchrun", "--standalone", "--nproc-per-node=2", "train.py", counters[1]]
    torchrun = psutil.Popen(command)
    theirs = Side(torchrun, counters[1])
    job = runner.launch("train.py", [counters[0]], hang_timeout="10m")
    ours = Side(machines.agent(0), counters[0])
    for _ in range(TURNS):
        ours.take_turn(), theirs.take_turn()
    theirs.each(psutil.Process.kill), torchrun.wait()
    ours.each(psutil.Process.resume), job.cancel()
    return ours.steps / ours.seconds, theirs.steps / theirs.seconds


def watched_node(folder):
    """A node with two stand-in cards, so that their health is read as a real one's is."""
    os.environ["LD_LIBRARY_PATH"] = str(Cards(folder.parent / "cards", [IDLE] * 2).folder)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return Machines(folder.parent / "machines", "local", nodes=1)


def steps(folder):
    (folder / "train.py").write_text(SCRIPT)
    machines = watched_node(folder)
    with machines.runner() as runner:
        pairs = [one_pair(folder, machines, runner) for _ in range(PAIRS)]
    ratios = [ours / theirs for ours, theirs in pairs]
    ours, theirs = map(statistics.mean, zip(*pairs, strict=True))
    ratio, error = statistics.geometric_mean(ratios), statistics.stdev(ratios) / PAIRS**0.5
    figure = f"{ours:.0f}; torchrun {theirs:.0f}; {ratio:.3f}x, with a standard error of {error:.3f}"
    return [Row("Training steps a second", figure, "0.99x or more", ratio >= 0.99)]


ROWS = {"steps": steps}
