"""A pool that sizes itself and exists only as numbers, with a simulated clock and allocator."""

import heapq
import itertools
import math
import random

from gpupool.node.head import fleet
from gpupool.node.head import queue_state as q
from gpupool.node.head.queue import needs_tick, next_tick, step
from gpupool.protocol.failures import NOTICE
from gpupool.protocol.nodes import SlotCounts
from gpupool.protocol.request import Shape, SlotKind
from gpupool.protocol.scaling import Phase, Scaling

GPUS = 4
RELEASE_AFTER = 300


def scaling(most=4, least=0, **changes):
    names = [f"node-{index}" for index in range(most)]
    return Scaling(
        **{"kind": "", "names": names, "least": least, "release_after": RELEASE_AFTER, "gpus": GPUS, "cpus": 2}
        | changes
    )


class Pool:
    """The queue with nothing around it. A test posts what an allocator and the attempts would."""

    def __init__(self, *arguments, **changes):
        self.now = 0.0
        self.state = q.QueueState()
        self.scaling = scaling(*arguments, **changes)
        self.log = []
        self._numbers = itertools.count()
        self.post(fleet.RangeChanged(self.scaling))

    @property
    def allocations(self):
        return self.state.fleet.allocations

    def post(self, event):
        """Handle an event as the scheduler does. Returns all that came of it."""
        actions = step(self.state, event, self.now)
        if needs_tick(self.state, event):
            actions += step(self.state, q.Tick(), self.now)
        self.log += actions
        return actions

    def submit(self, gpus=1, nodes=None, seconds=0, retries=3):
        number = next(self._numbers)
        demand = q.Demand(Shape(SlotKind.GPU, gpus, nodes), seconds=seconds)
        self.post(q.Submitted(q.QueueEntry(f"job-{number}", number, demand, retries)))
        return f"job-{number}"

    def grant(self, number, lasts=math.inf):
        node = q.QueueNode(SlotCounts(GPUS, 2))
        self.post(q.NodesChanged(self.state.nodes | dict.fromkeys(self.allocations[number].nodes, node)))
        if number in self.allocations:
            self.post(fleet.AllocationChanged(number, Phase.LIVE, ends_at=self.now + lasts, longest_job=lasts))

    def wait(self, seconds):
        """Let time pass, and wake the queue only when it has asked to be."""
        end = self.now + seconds
        while (moment := next_tick(self.state, self.now)) is not None and moment <= end:
            self.now = moment
            self.post(q.Tick())
        self.now = end

    def did(self, kind):
        return [action for action in self.log if isinstance(action, kind)]

    def requested(self):
        """The size of each allocation that was asked for."""
        return [len(each.nodes) for action in self.did(fleet.RequestNodes) for each in action.allocations]


class Week(Pool):
    """Draws a pool, its jobs, its waits and its accidents from a seed, and checks what must hold after every event."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._agenda = []
        self._order = itertools.count()
        self._attempts = {}
        self._last_used = {}
        self._lasts = self.random.choice([math.inf, 3600])
        most = self.random.randint(1, 6)
        kind = [{}, {"is_gang": True}, {"has_zones": True}][seed % 3]
        super().__init__(most, self.random.choice([0, 0, self.random.randint(0, most)]), **kind)

    def _later(self, mean_seconds, work, *arguments):
        heapq.heappush(
            self._agenda, (self.now + self.random.expovariate(1 / mean_seconds), next(self._order), work, arguments)
        )

    def post(self, event):
        taken, held = set(self.state.taken), dict(self.state.fleet.allocations) if self.state.fleet else {}
        actions = super().post(event)
        for action in actions:
            self._carry_out(action, held)
        if not isinstance(event, q.AttemptEnded):
            assert not taken & {
                pair for each in actions if isinstance(each, q.StartAttempt) for pair in q.node_slots(each.slots)
            }
        nodes = [node for each in self.allocations.values() for node in each.nodes]
        assert len(nodes) == len(set(nodes)) <= self.scaling.most
        return actions

    def _carry_out(self, action, held):
        match action:
            case fleet.RequestNodes(allocations) if self.scaling.has_zones:
                self._later(10, self._place, allocations)
            case fleet.RequestNodes(allocations):
                for each in allocations:
                    self._later(180, self._answer, each.number)
            case fleet.ReleaseNodes(number) if number in held:
                reused = {node for each in self.allocations.values() for node in each.nodes}
                assert not any(
                    slots.keys() & (set(held[number].nodes) - reused) for slots in self.state.running.values()
                )
            case fleet.Evict(_, jobs, why):
                for job in jobs:
                    self._later(5, self._end, job, self._attempts[job], why)
            case q.StartAttempt(job, slots):
                hosts = [each for each in self.allocations.values() if slots.keys() & each.nodes]
                assert {each.phase for each in hosts} == {Phase.LIVE} and (len(hosts) == 1 or not self.scaling.is_gang)
                assert len({each.site for each in hosts}) == 1
                assert all(self.now + self.state.jobs[job].demand.seconds <= each.ends_at for each in hosts)
                self._attempts[job] = slots
                self._later(400, self._end, job, slots, None)

    def _place(self, allocations):
        request = allocations[0].request
        if self.random.random() < 0.2:
            self.post(fleet.RequestRefused(request, "Out of stock.", is_final=False))
            return
        self.post(fleet.RequestPlaced(request, allocations[0].site or self.random.choice("abc")))
        for each in allocations:
            self._later(180, self._answer, each.number)

    def _answer(self, number):
        if number not in self.allocations:
            return
        if self.random.random() < 0.05:
            self.post(fleet.AllocationEnded(number, "It did not start."))
        else:
            self.grant(number, self._lasts if self.scaling.is_gang else math.inf)
            self._later(20_000, self._preempt, number)

    def _preempt(self, number):
        if allocation := self.allocations.get(number):
            for job, slots in self.state.running.items():
                if slots.keys() & allocation.nodes:
                    self._later(5, self._end, job, slots, NOTICE)
            self.post(fleet.AllocationEnded(number))

    def _end(self, job, slots, failure):
        if job in self.state.running and self._attempts[job] is slots:
            self.post(q.AttemptEnded(job, failure, has_advanced=self.random.random() < 0.5))

    def run(self, seconds):
        end = self.now + seconds
        while True:
            # A tick may put something on the agenda, so time goes from one to the next.
            moments = [self._agenda[0][0] if self._agenda else end, next_tick(self.state, self.now) or end, end]
            self.wait(min(moments) - self.now)
            self.now = min(moments)
            if self._agenda and self._agenda[0][0] <= self.now:
                _, _, work, arguments = heapq.heappop(self._agenda)
                work(*arguments)
            elif self.now == end:
                return self

    def work(self, bursts):
        for _ in range(bursts):
            gpus = self.random.choice([1, 1, 2, GPUS, self.random.randint(1, self.scaling.most * GPUS)])
            for _ in range(self.random.choice([1, 1, 8])):
                self.submit(gpus, seconds=self.random.choice([0, 0, 1800]))
            self.run(self.random.expovariate(1 / 900))
        return self
