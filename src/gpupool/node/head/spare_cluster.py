"""Has the nodes of a Ray job that is over start an unused cluster of its shape, for the next one."""

from __future__ import annotations

import concurrent.futures
import logging
import os

from gpupool.node.head.members import Member
from gpupool.node.job_threads import in_job_thread
from gpupool.protocol.failures import Refused
from gpupool.protocol.parts import StartSpare
from gpupool.protocol.wire import LinkLost

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 1


def order_spare_cluster(members: list[Member], attempt_token: str) -> None:
    """Give each node its order. That is waited for, so that the next job finds all with a spare node, or none."""
    concurrent.futures.wait([in_job_thread(_order, members, attempt_token)], PATIENCE_SECONDS)


def _order(members: list[Member], attempt_token: str) -> None:
    # No process of the last job's has ever had this token.
    token = os.urandom(32).hex()

    def ask(member: Member, port: int) -> int:
        try:
            return member.links.ask(StartSpare(attempt_token, token, port)).port
        except (LinkLost, Refused) as error:
            log.info("Node %s starts no spare Ray node: %s", member.name, error)
            return 0

    if port := ask(members[0], 0):
        concurrent.futures.wait([in_job_thread(ask, member, port) for member in members[1:]])
