"""Keeps the nodes' deadlines in step with the definition, and moves them."""

from __future__ import annotations

import time

from gpupool.deadlines import Member, settle
from gpupool.errors import SpecError
from gpupool.inventory import Limits, Node
from gpupool.node.watchdog import ENDING_SECONDS, latest_end
from gpupool.node.wire import Message
from gpupool.runner.door import Door
from gpupool.runner.group import on_all
from gpupool.units import show_duration


def _ask_all(doors: list[Door], changes: dict[Door, Message]) -> dict[Door, Message]:
    return on_all(doors, lambda door: door.ask("limits", **changes.get(door, {})))


def arm(doors: list[Door], limits: Limits) -> None:
    """Give all of a stack's nodes one deadline."""
    held = _ask_all(doors, {})
    members = [Member(door.node, door.pool.idle_seconds, held[door]) for door in doors]
    changes = settle(limits, members, time.time())
    _ask_all(doors, {door: changes[door.node.name] for door in doors})


def _caps(node: Node, held: Message) -> list[tuple[float, str]]:
    """Each moment that a node cannot be extended past, with what happens to it then."""
    caps = []
    if latest := latest_end(held["started"], node.backstop_seconds, None):
        caps.append((latest, f"GCP itself deletes {node.name} in {{}}, and that is fixed."))
    if latest := latest_end(held["started"], None, node.capacity_ends):
        caps.append((latest, f"{node.name} must end in {{}}, ahead of its reservation."))
    if (backstop := held.get("backstop")) and backstop["denied"]:
        cause = "its role may not renew its lease: the manual's page on AWS says what to grant."
        caps.append((backstop["expires"] - ENDING_SECONDS, f"AWS itself ends {node.name} in {{}}, and {cause}"))
    return caps


def extend(doors: list[Door], limits: Limits, seconds: float) -> float:
    """Move the nodes' deadline later, and return the new one."""
    held = _ask_all(doors, {})
    if not (limits.ttl_seconds or limits.budget_usd) or not all(each["deadline"] for each in held.values()):
        raise SpecError("This stack has no ttl or budget, so it has no deadline to move.")
    before = min(each["deadline"] + each["extension"] for each in held.values())
    end = before + seconds
    caps = [cap for door, each in held.items() for cap in _caps(door.node, each)]
    if caps and end > min(caps)[0]:
        latest, fate = min(caps)
        remedy = f"Extend by at most {show_duration(latest - before)}." if latest > before else "It cannot be extended."
        raise SpecError(f"{fate.format(show_duration(latest - time.time()))} {remedy}")
    _ask_all(doors, {door: {"extension": end - each["deadline"]} for door, each in held.items()})
    return end
