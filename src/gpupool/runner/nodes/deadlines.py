"""Works out the deadline that a stack's nodes share, from its ttl, its budget and what they have spent. Pure.

Each node keeps a ledger of all the nodes of its run, so one that is gone counts for as long as any other lives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpupool.node.watchdog import earliest, latest_end
from gpupool.protocol.inventory import Limits, Node
from gpupool.protocol.ledger import OVERHEAD_SECONDS
from gpupool.protocol.nodes import LedgerEntry, LimitsStatus
from gpupool.protocol.rpc import SetLimits


@dataclass
class LimitedNode:
    """A node of the stack, with its pool's idle timeout and the limits that it holds: None if it did not answer."""

    node: Node
    idle_seconds: float | None
    held: LimitsStatus | None


def deadline(limits: Limits, entries: Sequence[LedgerEntry]) -> float | None:
    """When the ttl, counted from the oldest node, or the budget, which all pay from their own starts, runs out."""
    by_ttl = min(each.start for each in entries) + limits.ttl_seconds if limits.ttl_seconds else None
    rate = sum(each.price for each in entries if each.end is None)
    if not (limits.budget_usd and rate):
        return by_ttl
    # Each costs price x (end - start + overhead), where the end of those that run is the deadline.
    known = sum(each.price * ((each.end or 0) - each.start + OVERHEAD_SECONDS) for each in entries)
    return earliest(by_ttl, (limits.budget_usd * 3600 - known) / rate)


def _entry(node: Node, start: float, end: float | None = None) -> LedgerEntry:
    # A head pays from its own pool's share of the budget.
    price = 0 if node.budget_usd else node.ceiling_usd_per_hour or node.usd_per_hour or 0
    return LedgerEntry(node.name, start, price, end)


def _head_deadline(limits: Limits, entries: Sequence[LedgerEntry], head: Node, started: float) -> float | None:
    """The last that a head's ttl and share can reach. It ends sooner by itself, as its nodes spend that share."""
    by_ttl = deadline(Limits(ttl_seconds=limits.ttl_seconds), entries)
    alone = LedgerEntry(head.name, started, head.ceiling_usd_per_hour or 0, None)
    return earliest(by_ttl, deadline(Limits(budget_usd=head.budget_usd), [alone]))


def _ledger(nodes: Sequence[LimitedNode], departed: Sequence[Node], now: float) -> dict[str, LedgerEntry]:
    ledger: dict[str, LedgerEntry] = {}
    for held in [each.held for each in nodes if each.held]:
        for key, entry in held.ledger.items():
            if key not in ledger or entry.end:
                ledger[key] = entry
    running = [_entry(each.node, each.held.started) for each in nodes if each.held]
    # Plain `pulumi up` leaves no ledger on a new stack. What has gone since started with the rest.
    recorded = {entry.node for entry in ledger.values()}
    first = min(entry.start for entry in running)
    ledger |= {f"{node.name} unrecorded": _entry(node, first, now) for node in departed if node.name not in recorded}
    silent = {each.node.name for each in nodes if not each.held}
    for key, entry in ledger.items():
        if entry.end is None and entry.node not in silent:
            ledger[key] = replace(entry, end=now)
    return ledger | {f"{entry.node} {entry.start:.3f}": entry for entry in running}


def settle(
    limits: Limits, nodes: Sequence[LimitedNode], now: float, departed: Sequence[Node] = ()
) -> dict[str, SetLimits]:
    """The new limits of each node that answered, by name.

    A node that is in a ledger and not among `nodes` has ended. So have the `departed`, which may be in none.
    """
    answered = [(each, each.held) for each in nodes if each.held]
    if not answered:
        return {}
    ledger = _ledger(nodes, departed, now)
    # A silent node bills all the same. One that the ledger lacks is taken to have started with the rest.
    counted = {entry.node for entry in ledger.values() if entry.end is None}
    newest = max(held.started for _, held in answered)
    unknown = [_entry(each.node, newest) for each in nodes if each.node.name not in counted]
    entries = [*ledger.values(), *unknown]
    shared = deadline(limits, entries)
    extension = max(held.extension for _, held in answered)
    changes = {}
    for each, held in answered:
        latest = latest_end(held.started, each.node.backstop_seconds, each.node.capacity_ends)
        wanted = _head_deadline(limits, entries, each.node, held.started) if each.node.budget_usd else shared
        own = earliest(wanted, latest - extension if latest else None)
        changes[each.node.name] = SetLimits(own, extension, latest, each.idle_seconds, ledger)
    return changes
