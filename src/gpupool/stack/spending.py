"""What a stack has cost so far, at list prices. Nodes that are gone count too."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpupool.clouds.registry import Receipt, registered, remember_receipts
from gpupool.clouds.scan import CloudResource
from gpupool.protocol.codec import decode
from gpupool.protocol.inventory import Inventory
from gpupool.protocol.ledger import LEDGERS, load_ledger
from gpupool.runner.jobs.sources import bucket_errors

if TYPE_CHECKING:
    from gpupool.node.storage.bucket import Bucket

Receipts = dict[str, Receipt]
"""By NODE.START, where the start is in whole seconds since the epoch."""


def seen_receipts(inventory: Inventory, found: list[CloudResource]) -> Receipts:
    """The receipts for what the clouds show now, and what this machine saw earlier. It remembers them."""
    entry = registered(inventory.id)
    receipts = dict(entry.receipts) if entry else {}
    for pool in inventory.pools:
        for node in pool.nodes:
            # A reservation that the stack made bills for each node's place, with or without the node.
            own = [each for each in found if each.id == node.instance_id or _is_reservation(each, pool.reservation)]
            for started in filter(None, [each.started for each in own]):
                receipt = Receipt(seconds=time.time() - started, usd_per_hour=node.usd_per_hour)
                receipts[f"{node.name}.{started:.0f}"] = receipt
    remember_receipts(inventory.id, receipts)
    return receipts


def _is_reservation(found: CloudResource, name: str | None) -> bool:
    return found.kind == "reservation" and found.id.rpartition("/")[2] == name


def stored_receipts(buckets: Iterable[Bucket]) -> Receipts:
    """The receipts that the nodes leave in the bucket every minute and as they end, and those in the heads' ledgers."""
    buckets = list(buckets)
    with bucket_errors():
        ledgers = {name: bucket.read_json(LEDGERS + name) for bucket in buckets for name in bucket.names(LEDGERS)}
        stored = {
            name: bucket.read_json(f"receipts/{name}") for bucket in buckets for name in bucket.names("receipts/")
        }
    receipts = {name: decode(Receipt, fields) for name, fields in stored.items() if fields}
    for ledger in [load_ledger(fields, name) for name, fields in ledgers.items() if fields]:
        for each in ledger.rentals.values():
            seconds = (each.end or ledger.saved) - each.start
            receipts.setdefault(
                f"{each.node}.{each.start:.0f}", Receipt(seconds=seconds, usd_per_hour=each.usd_per_hour)
            )
    return receipts


def spent_by_node(*sources: Receipts) -> dict[str, float | None]:
    """What each node has cost in USD, or None if unknown. Time that several receipts cover counts once."""
    spans = [(*name.rpartition("."), receipt) for source in sources for name, receipt in source.items()]
    spent: dict[str, float | None] = {}
    counted_until: dict[str, float] = {}
    for node, _, start, receipt in sorted(spans, key=lambda span: float(span[2])):
        begin = max(float(start), counted_until.get(node, 0))
        end = max(float(start) + receipt.seconds, begin)
        counted_until[node] = end
        so_far = spent.get(node, 0.0)
        if so_far is None or receipt.usd_per_hour is None:
            spent[node] = None
        else:
            spent[node] = so_far + receipt.usd_per_hour * (end - begin) / 3600
    return spent
