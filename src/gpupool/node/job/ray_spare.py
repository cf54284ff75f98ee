"""A supervisor's hold on this node's share of a spare Ray cluster: one that is started before its job is known."""

from __future__ import annotations

import logging
import os
import select
import shutil
import socket
import tempfile
from dataclasses import replace

from gpupool.node.job import processes
from gpupool.node.job.plan import LaunchPlan, SparePlan
from gpupool.protocol.job_folder import STDERR, STDOUT
from gpupool.protocol.wire import Empty, Link, LinkLost
from gpupool.util.files import digest_of
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

MEMORY = "/dev/shm"
START_SECONDS = 30
"""How long a job waits for a spare node that is still starting."""


class SpareNode:
    """Forks the process that starts the node, and that becomes the rank of the job which takes it."""

    def __init__(self, plan: SparePlan, agent: Link, wake: tuple[int, int]) -> None:
        self._plan = plan
        self._agent = agent
        self._is_over = False
        # In memory, since they hold the job's secrets. And in this process, which outlives the rank.
        # conda's builds of Python have no `os.memfd_create`.
        self._changes, name = tempfile.mkstemp("-handover", dir=MEMORY if os.access(MEMORY, os.W_OK) else plan.folder)
        os.unlink(name)
        changes_path = f"/proc/{os.getpid()}/fd/{self._changes}"
        ours, theirs = socket.socketpair()

        def stand_by() -> None:
            processes.die_with_parent()
            for descriptor in (*wake, agent.stream.fileno(), ours.detach(), self._changes):
                os.close(descriptor)
            os.dup2(STDERR, STDOUT)
            from gpupool.node.job import ray_standby

            ray_standby.run(plan, Link(theirs), changes_path)

        with theirs:
            self._pid = processes.fork(stand_by)
        self._link = Link(ours, read_ahead=0)

    def wait_for_agent(self) -> None:
        """Return when the agent has something to say. If the node is lost meanwhile, its processes are ended."""
        if not self._is_over and self._speaks_first(None):
            self.give_up("it has stopped")

    def _speaks_first(self, seconds: float | None) -> bool:
        """Whether the node's process answers or ends in this time, and before the agent gives an order."""
        return self._link.stream in select.select([self._link.stream, self._agent.stream], [], [], seconds)[0]

    def offer(self) -> str | None:
        """The cluster's name, once this node of it is up and well. If it is not, it is ended."""
        if not self._is_over:
            with ignoring("asking a spare Ray node how it is", LinkLost):
                self._link.send(Empty())
                if self._speaks_first(START_SECONDS):
                    self._link.receive(Empty)
                    return digest_of(self._plan.token)
            self.give_up("it did not answer")
        return None

    def hand_over(self, plan: LaunchPlan) -> int:
        """Make the node's process this job's rank, and return its id. The job gets the cluster's port and token."""
        log.info("Job %s takes the spare Ray cluster", plan.job)
        plan.port = self._plan.port
        plan.env["RAY_AUTH_TOKEN"] = self._plan.token
        with ignoring("passing a job to a rank whose end is about to be reported", LinkLost):
            self._link.send(replace(plan, token=""))
        return self._pid

    def give_up(self, why: str) -> None:
        """End a node that no job has used, and log why."""
        if not self._is_over:
            said = ""
            with ignoring("reading what a spare Ray node printed", OSError):
                said = self._plan.log.read_text(errors="replace")[-2000:]
            log.info("Ending the spare Ray node, since %s. %s", why, said.strip())
            self.end()

    def end(self) -> None:
        """End the node's processes, and remove its files. The agent knows by those that it is gone."""
        if not self._is_over:
            self._is_over = True
            processes.kill_all()
            self._link.close()
            os.close(self._changes)
            shutil.rmtree(self._plan.folder, ignore_errors=True)
