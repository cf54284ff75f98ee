"""A stack's ttl and budget, and what its nodes have spent, to the deadline that they share. Pure.

Each node keeps a ledger of all the nodes of its run, so one that is gone counts for as long as any other lives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from gpupool.inventory import Limits, Node
from gpupool.node.watchdog import earliest, latest_end
from gpupool.node.wire import Message
from gpupool.placement.ceiling import OVERHEAD_SECONDS


class Entry(TypedDict):
    """One node in the ledger."""

    node: str
    start: float
    price: float
    end: float | None
    """When it was first seen to be gone, which is no sooner than it went."""


@dataclass
class Member:
    """A node of the stack, with its pool's idle timeout and its limits.json. That is None if it did not answer."""

    node: Node
    idle_seconds: float | None
    held: Message | None


def deadline(limits: Limits, entries: Sequence[Entry]) -> float | None:
    """The ttl counts from the oldest node, and the budget is what all of them cost from their own starts."""
    by_ttl = min(each["start"] for each in entries) + limits.ttl_seconds if limits.ttl_seconds else None
    rate = sum(each["price"] for each in entries if each["end"] is None)
    if not (limits.budget_usd and rate):
        return by_ttl
    # Each costs price x (end - start + overhead), where the end of those that run is the deadline.
    known = sum(each["price"] * ((each["end"] or 0) - each["start"] + OVERHEAD_SECONDS) for each in entries)
    return earliest(by_ttl, (limits.budget_usd * 3600 - known) / rate)


def _entry(node: Node, start: float, end: float | None = None) -> Entry:
    return Entry(node=node.name, start=start, price=node.ceiling_usd_per_hour or node.usd_per_hour or 0, end=end)


def _key(entry: Entry) -> str:
    return f"{entry['node']} {entry['start']:.3f}"


def _ledger(members: Sequence[Member], departed: Sequence[Node], now: float) -> dict[str, Entry]:
    ledger: dict[str, Entry] = {}
    for held in [member.held for member in members if member.held]:
        for key, entry in held.get("ledger", {}).items():
            if key not in ledger or entry["end"]:
                ledger[key] = entry
    running = [_entry(member.node, member.held["started"]) for member in members if member.held]
    # Plain `pulumi up` leaves no ledger on a new stack. What has gone since started with the rest.
    recorded = {entry["node"] for entry in ledger.values()}
    first = min(entry["start"] for entry in running)
    ledger |= {f"{node.name} unrecorded": _entry(node, first, now) for node in departed if node.name not in recorded}
    silent = {member.node.name for member in members if not member.held}
    for key, entry in ledger.items():
        if entry["end"] is None and entry["node"] not in silent:
            ledger[key] = {**entry, "end": now}
    return ledger | {_key(entry): entry for entry in running}


def settle(limits: Limits, members: Sequence[Member], now: float, departed: Sequence[Node] = ()) -> dict[str, Message]:
    """The changes to the limits.json of each member that answered, by name.

    A node that is in a ledger and is no member has ended. So have the `departed`, which may be in none.
    """
    answered = [(member, member.held) for member in members if member.held]
    if not answered:
        return {}
    ledger = _ledger(members, departed, now)
    # A silent node bills all the same. One that the ledger lacks is taken to have started with the rest.
    counted = {entry["node"] for entry in ledger.values() if entry["end"] is None}
    newest = max(held["started"] for _, held in answered)
    unknown = [_entry(member.node, newest) for member in members if member.node.name not in counted]
    shared = deadline(limits, [*ledger.values(), *unknown])
    extension = max(held["extension"] for _, held in answered)
    changes = {}
    for member, held in answered:
        latest = latest_end(held["started"], member.node.backstop_seconds, member.node.capacity_ends)
        changes[member.node.name] = {
            "deadline": earliest(shared, latest and latest - extension),
            "extension": extension,
            "latest": latest,
            "idle_seconds": member.idle_seconds,
            "ledger": ledger,
        }
    return changes
