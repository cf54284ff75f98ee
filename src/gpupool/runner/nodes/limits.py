"""Keeps the nodes' deadlines in step with the definition, and moves them."""

from __future__ import annotations

import time
from dataclasses import replace

from gpupool.errors import SpecError
from gpupool.node.watchdog import ENDING_SECONDS, latest_end
from gpupool.protocol.inventory import Limits
from gpupool.protocol.nodes import LimitsStatus
from gpupool.protocol.rpc import GetLimits, SetLimits
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.deadlines import LimitedNode, settle
from gpupool.runner.nodes.group import on_all
from gpupool.util.units import show_duration


def _held_by(agents: list[AgentClient]) -> dict[AgentClient, LimitsStatus]:
    return on_all(agents, lambda agent: agent.ask(GetLimits()))


def arm(agents: list[AgentClient], limits: Limits) -> None:
    """Give all of a stack's nodes one deadline."""
    held = _held_by(agents)
    nodes = [LimitedNode(agent.node, agent.pool.idle_seconds, held[agent]) for agent in agents]
    changes = settle(limits, nodes, time.time())
    on_all(agents, lambda agent: agent.ask(changes[agent.node.name]))


def _caps(agent: AgentClient, held: LimitsStatus) -> list[tuple[float, str]]:
    """Each moment that a node cannot be extended past, with what happens to it then."""
    node, cloud = agent.node, agent.pool.cloud.upper()
    caps = []
    if latest := latest_end(held.started, node.backstop_seconds, None):
        caps.append((latest, f"{cloud} itself deletes {node.name} in {{}}, and that is fixed."))
    if latest := latest_end(held.started, None, node.capacity_ends):
        caps.append((latest, f"{node.name} must end in {{}}, ahead of its reservation."))
    if held.backstop and held.backstop.denied and held.backstop.expires:
        cause = f"its role may not renew its lease: the manual's page on {cloud} says what to grant."
        caps.append((held.backstop.expires - ENDING_SECONDS, f"{cloud} itself ends {node.name} in {{}}, and {cause}"))
    return caps


def extend(agents: list[AgentClient], limits: Limits, seconds: float) -> float:
    """Move the nodes' deadline later, and return the new one."""
    held = _held_by(agents)
    deadlines = {agent: status.deadline for agent, status in held.items() if status.deadline}
    has_budget = limits.budget_usd or any(agent.node.budget_usd for agent in agents)
    if not (limits.ttl_seconds or has_budget) or len(deadlines) < len(agents):
        raise SpecError("This stack has no ttl or budget, so it has no deadline to move.")
    ends = [deadline + held[agent].extension for agent, deadline in deadlines.items()]
    before = min([*ends, *filter(None, (status.pool_ends for status in held.values()))])
    end = before + seconds
    caps = [cap for agent, status in held.items() for cap in _caps(agent, status)]
    if caps and end > min(caps)[0]:
        latest, fate = min(caps)
        remedy = f"Extend by at most {show_duration(latest - before)}." if latest > before else "It cannot be extended."
        raise SpecError(f"{fate.format(show_duration(latest - time.time()))} {remedy}")

    def move(agent: AgentClient) -> None:
        # A head has a deadline of its own, and turns the extension into money too.
        extension = held[agent].extension + seconds if agent.pool.cloud_range else end - deadlines[agent]
        agent.ask(replace(SetLimits.keeping(held[agent]), extension=extension))

    on_all(agents, move)
    return end
