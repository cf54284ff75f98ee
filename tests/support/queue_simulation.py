"""A pool that exists only as numbers, with a simulated clock, for the queue to run against."""

import copy
import heapq
import itertools
import random
from dataclasses import replace

from gpupool.node.head import queue_state as q
from gpupool.node.head.queue import next_tick, step
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.nodes import SlotCounts
from gpupool.protocol.request import Shape, SlotKind

CANCELLED = Failure(FailureKind.CANCELLED, "was cancelled")
LOST = Failure(FailureKind.NODE, "was lost")
RESTARTED = Failure(FailureKind.NODE, "was restarted")
OUTCOMES = [None] * 6 + [LOST, Failure(FailureKind.RAISED, "raised"), Failure(FailureKind.BUSY, "is busy")]


class Simulation:
    """Draws jobs and accidents from a seed. It keeps its own books from the actions alone, as a head's disk does."""

    def __init__(self, seed, accidents=True):
        self.random = random.Random(seed)
        self.now = 0.0
        self.state = q.QueueState()
        self.history = []
        """Each action, with the nodes and the queued jobs as they were before it."""
        self.stored = {}
        self.holding = {}
        self.submitted = []
        self._accidents = accidents
        self._agenda = []
        self._order = itertools.count()
        sizes = [self.random.choice([1, 2, 4, 8]) for _ in range(self.random.randint(1, 5))]
        self.healthy = {f"node-{index}": q.QueueNode(SlotCounts(size, 4)) for index, size in enumerate(sizes)}
        self.post(q.NodesChanged(self.healthy))

    def post(self, event):
        """Handle an event as the scheduler does. Returns all that came of it."""
        actions = []
        for each in (event, q.Tick()):
            actions += step(self.state, each, self.now)
        for action in actions:
            queued = [entry for entry in self.stored.values() if entry.id not in self.holding]
            self.history.append((action, self.state.nodes, queued, dict(self.holding)))
            self._carry_out(action)
        return actions

    def _carry_out(self, action):
        match action:
            case q.Enqueue(entry):
                self.stored[entry.id] = entry
            case q.StartAttempt(job, slots):
                self.holding[job] = slots
                outcome = self.random.choice(OUTCOMES) if self._accidents else None
                ending = self.now + self.random.expovariate(1 / 20), next(self._order), job, slots, outcome
                heapq.heappush(self._agenda, ending)
            case q.StopAttempt(job, why):
                self.stored[job] = replace(self.stored[job], withdrawn=why)
            case q.Requeue(job, attempt):
                self.holding.pop(job, None)
                self.stored[job] = replace(self.stored[job], attempt=attempt)
            case q.Finish(job):
                self.holding.pop(job, None)
                del self.stored[job]

    def new_job(self):
        pick = self.random.choice
        count = pick([0, 1, 1, 1, 2, 3, 4, 8, 12])
        nodes = pick([None, None, 1, min(count, 2)]) if count else 1
        demand = q.Demand(Shape(pick([SlotKind.GPU] * 3 + [SlotKind.CPU]), count, nodes), pick([False, False, True]))
        self.submitted.append(f"job-{len(self.submitted)}")
        return q.QueueEntry(self.submitted[-1], self.now, demand, pick([0, 0, 2]), pick([False, True]))

    def next_event(self):
        draw = self.random.random() if self._accidents else 0
        if draw < 0.75 or not self.submitted:
            return q.Submitted(self.new_job())
        if draw < 0.85:
            return q.Withdrawn(self.random.choice(self.submitted), CANCELLED)
        name = self.random.choice(list(self.healthy))
        change = self.random.choice([{}, {}, {"is_available": False}, {"occupied": frozenset({"gpu0"})}])
        return q.NodesChanged({**self.state.nodes, name: replace(self.healthy[name], **change)})

    def run(self, events):
        for _ in range(events):
            self.pass_time(self.random.expovariate(1 / 4))
            self.post(self.next_event())
        return self

    def pass_time(self, seconds):
        """Let attempts end, and wake the queue only when it has asked to be."""
        end = self.now + seconds
        while True:
            ending_at = self._agenda[0][0] if self._agenda else end
            tick_at = next_tick(self.state, self.now) or end
            self.now = min(ending_at, tick_at, end)
            if self.now == end:
                return
            if self.now == tick_at:
                self.post(q.Tick())
                continue
            _, _, job, slots, outcome = heapq.heappop(self._agenda)
            if self.holding.get(job) is slots:
                self.post(q.AttemptEnded(job, outcome))

    def settle(self):
        """Mend every node, and wait for as long as anything happens."""
        self.post(q.NodesChanged(self.healthy))
        self.pass_time(1e6)
        return self

    def restart(self):
        """Start again from what is stored, with the jobs read in any order and none started yet."""
        nodes, running = self.state.nodes, set(self.holding)
        self.state = q.QueueState()
        self.holding.clear()
        self.post(q.HeadChanged(accepts_jobs=True, starts_jobs=False))
        for entry in self.random.sample(list(self.stored.values()), len(self.stored)):
            self.post(q.Resumed(entry, RESTARTED if entry.id in running else None))
        self.post(q.NodesChanged(nodes))

    def clone(self):
        twin = copy.copy(self)
        twin.state, twin.random = copy.deepcopy((self.state, self.random))
        twin.history, twin.stored, twin.holding = [], dict(self.stored), dict(self.holding)
        twin.submitted, twin._agenda = list(self.submitted), list(self._agenda)
        return twin

    def actions(self, kind):
        return [action for action, *_ in self.history if isinstance(action, kind)]
