"""The thread that runs the queue."""

import time

from gpupool.node.head import queue_state as q
from gpupool.node.head.queue import BUSY_SECONDS
from gpupool.node.head.scheduler import Scheduler
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.nodes import SlotCounts
from gpupool.protocol.request import Shape, SlotKind
from tests.support.processes import wait_for


def test_a_job_whose_pause_ends_during_other_work_starts_with_no_further_event():
    actions = []
    scheduler = Scheduler(actions.append)
    scheduler.post(q.NodesChanged({"head": q.QueueNode(SlotCounts(gpu=1, cpu=1))}))
    scheduler.post(q.Submitted(q.QueueEntry("job", 0, q.Demand(Shape(SlotKind.GPU, 1, None)))))
    scheduler.post(q.AttemptEnded("job", Failure(FailureKind.BUSY, "Its slots are in use.")))
    scheduler.read(lambda _: time.sleep(BUSY_SECONDS))
    wait_for(lambda: len(actions) == 4, what="the second start")
    assert [type(action) for action in actions] == [q.Enqueue, q.StartAttempt, q.Requeue, q.StartAttempt]
