"""The real queue through a simulated week, on a cloud pool that sizes itself and on a fixed one of its full size.

Only the clock, the cloud and the jobs are simulated. What is measured is worked out here, and not read from the queue.
"""

import heapq
import itertools
import math
import random
import statistics
from dataclasses import dataclass

from benchmarks.measure import Row
from gpupool.node.head import fleet
from gpupool.node.head import queue_state as q
from gpupool.node.head.queue import needs_tick, next_tick, step
from gpupool.protocol.failures import NOTICE
from gpupool.protocol.nodes import SlotCounts
from gpupool.protocol.records import JobState
from gpupool.protocol.request import Shape, SlotKind
from gpupool.protocol.scaling import Phase
from tests.support.scaling_simulation import GPUS, RELEASE_AFTER, scaling

MINUTE, HOUR, DAY = 60, 3600, 86400
SEEDS = range(20)
NODES = 8
BOOT = 3 * MINUTE
CHECKPOINT = 10 * MINUTE
MEAN_SPOT_LIFE = 12 * HOUR
STOCKOUT = 30 * MINUTE
NODE = q.QueueNode(SlotCounts(GPUS, 2))
# Sums of seconds are off in their last digits.
ROUNDING = 0.01


@dataclass
class Job:
    gpus: int
    seconds_left: float
    waited: float = 0
    waited_with_room: float = 0
    """Without a break, up to now."""
    met: str = "nothing"
    """The last accident during this wait: a stockout, or a preemption, after which a new node must boot."""
    started: float = 0


def draw_week(seed):
    """When each job comes, with its GPUs and its seconds; and when each of the daily stockouts begins."""
    dice, jobs = random.Random(seed), []
    for morning in range(9 * HOUR, 7 * DAY, DAY):
        for _ in range(3):
            moment = morning + dice.uniform(0, 9 * HOUR)
            for _ in range(dice.randint(2, 8)):
                jobs.append((moment, dice.choice([1, 1, 2, GPUS, 2 * GPUS]), dice.uniform(MINUTE, 10 * MINUTE)))
                moment += dice.expovariate(1 / (6 * MINUTE))
        moment = morning + dice.uniform(0, 9 * HOUR)
        jobs += [(moment, 1, dice.uniform(20 * MINUTE, HOUR)) for _ in range(dice.randint(10, 60))]
        jobs.append((morning + 10 * HOUR, dice.choice([2, 4]) * GPUS, dice.uniform(4 * HOUR, 10 * HOUR)))
    return sorted(jobs), [day + dice.uniform(9 * HOUR, DAY - STOCKOUT) for day in range(0, 7 * DAY, DAY)]


class FixedPool:
    """All its nodes are there all week, and none is ever taken back."""

    def __init__(self, seed):
        self.now, self.state = 0.0, q.QueueState()
        self.jobs, self.node_seconds, self.busy_seconds, self.gpu_seconds = {}, 0, 0, 0
        self._agenda, self._order = [], itertools.count()
        arrivals, self.stockouts = draw_week(seed)
        for number, (moment, gpus, seconds) in enumerate(arrivals):
            self.at(moment, self._submit, number, Job(gpus, seconds))
        self.at(7 * DAY, lambda: None)

    def at(self, moment, work, *arguments):
        heapq.heappush(self._agenda, (moment, next(self._order), work, arguments))

    def begin(self):
        self.post(q.NodesChanged({f"node-{index}": NODE for index in range(NODES)}))

    def run(self):
        self.begin()
        while (moment := min(self._agenda[0][0] if self._agenda else math.inf, self._next_tick())) < math.inf:
            self.count(moment - self.now)
            self.now = moment
            if self._agenda and self._agenda[0][0] == moment:
                _, _, work, arguments = heapq.heappop(self._agenda)
                work(*arguments)
            self.post(q.Tick())
        assert not self.state.jobs
        return self

    def _next_tick(self):
        return next_tick(self.state, self.now) or math.inf

    def post(self, event):
        actions = step(self.state, event, self.now)
        if needs_tick(self.state, event):
            actions += step(self.state, q.Tick(), self.now)
        for action in actions:
            self.carry_out(action)

    def carry_out(self, action):
        assert not isinstance(action, q.Reject), action
        if isinstance(action, q.Finish):
            assert action.state is JobState.SUCCEEDED, action
        if isinstance(action, q.StartAttempt):
            job = self.jobs[action.job]
            job.started, job.waited_with_room, job.met = self.now, 0, "nothing"
            self.at(self.now + job.seconds_left, self._end, action.job, self.now)

    def _submit(self, number, job):
        self.jobs[f"job-{number}"] = job
        self.post(q.Submitted(q.QueueEntry(f"job-{number}", number, q.Demand(Shape(SlotKind.GPU, job.gpus, None)), 3)))

    def _end(self, name, started):
        if name in self.state.running and self.jobs[name].started == started:
            self.post(q.AttemptEnded(name, None))

    @property
    def busy(self):
        return {node for slots in self.state.running.values() for node in slots}

    @property
    def waiting(self):
        """In the order in which they came."""
        return [self.jobs[name] for name in self.state.jobs if name not in self.state.running]

    def billed_nodes(self):
        return NODES if self.now < 7 * DAY or self.state.jobs else 0

    def count(self, seconds):
        self.node_seconds += self.billed_nodes() * seconds
        self.busy_seconds += len(self.busy) * seconds
        self.gpu_seconds += sum(self.jobs[name].gpus for name in self.state.running) * seconds
        for job in self.waiting:
            job.waited += seconds


class Range(FixedPool):
    """Spot nodes, from none. A job that loses one goes back to its last checkpoint."""

    def begin(self):
        self._dice = random.Random(len(self._agenda))
        self.preemptions = 0
        self._idle, self._unused = {}, {}
        self.longest = dict.fromkeys(["idle", "unused", "nothing", "stockout", "preemption"], 0)
        for start in self.stockouts:
            self.at(start, lambda: None)
            self.at(start + STOCKOUT, lambda: None)
        self.post(fleet.RangeChanged(scaling(NODES, has_zones=True)))

    @property
    def allocations(self):
        return self.state.fleet.allocations

    @property
    def has_stock(self):
        return not any(start <= self.now < start + STOCKOUT for start in self.stockouts)

    def carry_out(self, action):
        super().carry_out(action)
        if isinstance(action, fleet.RequestNodes):
            self.at(self.now, self._answer, action.allocations)

    def _answer(self, allocations):
        if not self.has_stock:
            self.post(fleet.RequestRefused(allocations[0].request, "Out of stock.", is_final=False))
            return
        self.post(fleet.RequestPlaced(allocations[0].request, "the zone"))
        for each in allocations:
            self.at(self.now + BOOT, self._join, each)

    def _join(self, allocation):
        if allocation.number in self.allocations:
            self.post(q.NodesChanged(self.state.nodes | {allocation.nodes[0]: NODE}))
            self.post(fleet.AllocationChanged(allocation.number, Phase.LIVE))
            self.at(self.now + self._dice.expovariate(1 / MEAN_SPOT_LIFE), self._preempt, allocation)

    def _preempt(self, allocation):
        if allocation.number not in self.allocations:
            return
        self.preemptions += 1
        for job in self.waiting:
            job.met = "preemption"
        struck = [name for name, slots in self.state.running.items() if allocation.nodes[0] in slots]
        self.post(fleet.AllocationEnded(allocation.number))
        for name in struck:
            job = self.jobs[name]
            saved = (self.now - job.started) // CHECKPOINT * CHECKPOINT
            job.seconds_left -= saved
            self.post(q.AttemptEnded(name, NOTICE, has_advanced=saved > 0))

    def billed_nodes(self):
        return len(self.allocations)

    def count(self, seconds):
        super().count(seconds)
        if seconds:
            self._count_idle(seconds)
            self._count_waits(seconds)

    def _count_idle(self, seconds):
        """An unused node runs no job. It is idle unless a job of several nodes waits for others that are booting."""
        busy, allocations = self.busy, self.allocations.values()
        unused = [each.number for each in allocations if each.phase is Phase.LIVE and each.nodes[0] not in busy]
        is_booting = any(each.phase is Phase.PENDING for each in allocations)
        may_be_awaited = is_booting and any(job.gpus > GPUS for job in self.waiting)
        self._unused = {number: self._unused.get(number, 0) + seconds for number in unused}
        self._idle = {} if may_be_awaited else {number: self._idle.get(number, 0) + seconds for number in unused}
        self.longest["unused"] = max([self.longest["unused"], *self._unused.values()])
        self.longest["idle"] = max([self.longest["idle"], *self._idle.values()])

    def _count_waits(self, seconds):
        """The range has room for a job if the nodes that run nothing could hold it and all that wait before it."""
        room, gpus = NODES - len(self.busy), 0
        for job in self.waiting:
            # A job of whole nodes shares none.
            gpus = -(-gpus // GPUS) * GPUS + job.gpus if job.gpus >= GPUS else gpus + job.gpus
            job.met = job.met if self.has_stock else "stockout"
            job.waited_with_room = job.waited_with_room + seconds if self.has_stock and gpus <= room * GPUS else 0
            self.longest[job.met] = max(self.longest[job.met], job.waited_with_room)


def _hours(pools, what):
    return statistics.mean(getattr(each, what) for each in pools) / HOUR


def _waits(pools):
    waits = [job.waited / MINUTE for each in pools for job in each.jobs.values()]
    most = statistics.quantiles(waits, n=20)[-1]
    return f"median {statistics.median(waits):.1f} min, mean {statistics.mean(waits):.1f}, 95% under {most:.0f}"


def week(_folder):
    ranges, fixed = [Range(seed).run() for seed in SEEDS], [FixedPool(seed).run() for seed in SEEDS]
    longest = {kind: max(each.longest[kind] for each in ranges) for kind in ranges[0].longest}
    jobs, preemptions = (statistics.mean(len(each.jobs) for each in ranges), [each.preemptions for each in ranges])

    def at_most(work, kind, limit):
        return Row(work, f"{longest[kind]:.0f} s", f"{limit} s", longest[kind] <= limit + ROUNDING)

    used = f"{_hours(ranges, 'busy_seconds'):.0f} with a job, {_hours(ranges, 'gpu_seconds') / GPUS:.0f} by its GPUs"
    return [
        Row(f"A week, as the mean of {len(SEEDS)}", f"{jobs:.0f} jobs, {statistics.mean(preemptions):.0f} preemptions"),
        Row(f"Node-hours of 0..{NODES}", f"{_hours(ranges, 'node_seconds'):.0f}, of which {used}"),
        Row(f"Node-hours of a fixed {NODES}", f"{_hours(fixed, 'node_seconds'):.0f}"),
        Row(f"A job's waits on 0..{NODES}", _waits(ranges)),
        Row(f"A job's waits on a fixed {NODES}", _waits(fixed)),
        at_most("The longest that a node was idle", "idle", RELEASE_AFTER),
        Row("The same, with its wait for a job's other nodes", f"{longest['unused']:.0f} s"),
        at_most("The longest wait with room and stock", "nothing", BOOT),
        Row("The same, from the end of a stockout", f"{longest['stockout']:.0f} s"),
        Row("The same, with a node taken back during the wait", f"{longest['preemption']:.0f} s"),
    ]


ROWS = {"week": week}
