"""What a node keeps of its last Ray job, to start a spare cluster like that one's."""

from __future__ import annotations

import sys
import tempfile
from dataclasses import dataclass, field

from gpupool.node.bootstrap import short_folder
from gpupool.node.host.early_variables import read_before_the_fork
from gpupool.node.host.environments.manager import Environment
from gpupool.node.job.plan import LaunchPlan, RayShape, SparePlan
from gpupool.protocol.parts import StartSpare
from gpupool.protocol.request import Launcher
from gpupool.util import hardware


@dataclass(frozen=True)
class SpareRecipe:
    """The shape of that job's Ray node, and what chose its warm process."""

    shape: RayShape
    environment: Environment
    early: dict[str, str] = field(repr=False)
    preload: list[str]

    @classmethod
    def of(
        cls, plan: LaunchPlan, environment: Environment, variables: dict[str, str], preload: list[str]
    ) -> SpareRecipe | None:
        """That of a job. None unless it is a Ray job whose rank is forked from a process that has Ray imported."""
        if plan.launcher is not Launcher.RAY or plan.cold or environment.container or sys.platform != "linux":
            return None
        return cls(plan.ray_shape, environment, read_before_the_fork(variables), preload)

    def plan(self, order: StartSpare) -> SparePlan:
        """The plan of a spare node, with a new folder. The first node chooses the port."""
        port = order.port
        if not port:
            with hardware.listen_as_first_of(self.shape.hosts) as listener:
                port = listener.getsockname()[1]
        # Short, because Ray puts sockets in it.
        folder = tempfile.mkdtemp(prefix="gp-", dir=short_folder())
        return SparePlan(self.shape, folder, port, order.token)
