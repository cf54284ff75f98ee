"""A supervisor's process, which serves one job after another. The user's code never runs in it."""

from __future__ import annotations

from gpupool.node.job import processes
from gpupool.node.job.plan import LaunchPlan, SparePlan
from gpupool.node.job.ray_spare import SpareNode
from gpupool.node.job.standard_streams import StandardStreams
from gpupool.node.job.supervisor import ORDERS, Supervisor
from gpupool.protocol.wire import Link, LinkLost, Stream
from gpupool.util.log import log_only_to_stream


def run(stream: Stream) -> None:
    """Supervise jobs for as long as the agent keeps the link."""
    processes.adopt_orphans()
    agent = Link(stream, read_ahead=0)
    wake = processes.wake_on_child()
    spare = None
    try:
        while True:
            # An order for the last job may have crossed with its end.
            message = agent.receive(LaunchPlan, SparePlan, *ORDERS)
            if isinstance(message, SparePlan):
                spare = SpareNode(message, agent, wake)
                spare.wait_for_agent()
            elif isinstance(message, LaunchPlan):
                Supervisor(agent, message, wake, spare).run()
                spare = None
    except LinkLost:  # this is how the agent says that it needs us no more
        return
    finally:
        if spare:
            spare.end()


def main() -> None:
    """The entry point of a supervisor in a container, whose link is its standard streams."""
    # Its standard error counts as a failure to start, and a container has no home of gpupool's.
    log_only_to_stream(None)
    run(StandardStreams())
