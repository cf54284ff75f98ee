"""Launches the nodes of a local pool that sizes itself. Each is an agent in a folder."""

from __future__ import annotations

import subprocess
from collections.abc import Collection
from pathlib import Path

from gpupool.node import launched
from gpupool.node.bootstrap import agent_command
from gpupool.node.head.scaling.allocator import Report
from gpupool.node.head.scaling.folders import FolderAllocator, Order
from gpupool.node.host.host import Host
from gpupool.node.job.plan import PROGRAM
from gpupool.node.retire import end_agent, is_locked
from gpupool.protocol.nodes import NodeSettings
from gpupool.protocol.scaling import Phase, Scaling
from gpupool.util.threads import in_background


class KindAllocator(FolderAllocator):
    """An allocation is one node, which is there for as long as its agent runs."""

    shortest_pause = 0.1
    longest_pause = 2

    def __init__(self, head: Host) -> None:
        super().__init__(head)
        self._started: dict[str, subprocess.Popen[bytes]] = {}
        self._ending: set[str] = set()

    def submit(self, order: Order, scaling: Scaling, head: NodeSettings) -> None:
        """Start the agent. It outlives this one, whose successor takes it up."""
        command = agent_command(PROGRAM, __name__, *map(str, order.folders))
        with order.log.open("ab") as log:
            self._started[order.token] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def reports(self, orders: Collection[Order], scaling: Scaling) -> dict[str, Report]:
        """Those whose agent runs."""
        self._started = {token: agent for token, agent in self._started.items() if agent.poll() is None}
        running = [each.token for each in orders if each.token in self._started or is_locked(str(each.folders[0]))]
        self._ending &= set(running)
        phases = {token: Phase.LEAVING if token in self._ending else Phase.LIVE for token in running}
        return {token: Report(title=f"Allocation {token}", phase=phase) for token, phase in phases.items()}

    def cancel(self, order: Order, scaling: Scaling) -> None:
        """End the agent."""
        folder = str(order.folders[0])
        if is_locked(folder):
            self._ending.add(order.token)
            in_background(end_agent, folder)
        elif agent := self._started.get(order.token):
            agent.kill()  # it is too new to have done anything


def main(folder: str) -> None:
    """Be the node's agent."""
    launched.run(Path(folder), launched.settings_of(Path(folder)))
