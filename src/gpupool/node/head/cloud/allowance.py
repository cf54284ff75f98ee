"""Keeps a cloud pool within the stack's ttl and its share of the budget, whichever nodes come and go."""

from __future__ import annotations

import logging
import math
import threading
from dataclasses import replace

from gpupool.node.host.host import Host
from gpupool.node.storage.store import StoreError
from gpupool.node.watchdog import Clock
from gpupool.protocol.codec import encode, to_json
from gpupool.protocol.ledger import LEDGERS, OVERHEAD_SECONDS, Ledger, Rental, first_ledger, load_ledger, usd_left
from gpupool.protocol.rpc import SetLimits
from gpupool.protocol.scaling import LaunchTemplate
from gpupool.util.files import read_json, write_json
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

SAVE_SECONDS = 60
# A node bills for no longer than this before its launch is answered. Waiting for stock is free.
LAUNCH_SECONDS = 300
# A launch that would leave the pool less than this is of no use.
SHORTEST_RUN_SECONDS = 60


class Allowance:
    """The head's ledger. Any thread may use it. It raises StoreError until it has read those of earlier heads."""

    def __init__(self, head: Host) -> None:
        self._head = head
        self._clock = Clock(head.root)
        self._path = head.root / "ledger.json"
        self._key = f"{LEDGERS}{head.name}.{head.lifetime.status().started:.0f}"
        self._own: Ledger | None = None
        self._earlier: list[Ledger] = []
        self._promised: dict[str, float] = {}
        """The ceiling price of each launch that is being asked for."""
        self._saved: Ledger | None = None
        self._lock = threading.RLock()
        self._saving = threading.Lock()

    def _ledger(self) -> Ledger:
        """The head's own, as of now."""
        limits = self._head.lifetime.status()
        own = self._own or self._load(limits.started)
        is_over = bool(self._head.lifetime.ending)
        self._own = replace(own, saved=self._clock.now(), extension=limits.extension, is_over=is_over)
        return self._own

    def _load(self, started: float) -> Ledger:
        bucket, settings = self._head.stores.stack_bucket(), self._head.settings
        prefix = f"{LEDGERS}{settings.name}."
        keys = [prefix + rest for rest in bucket.names(prefix) if prefix + rest != self._key]
        self._earlier = [load_ledger(stored, key) for key in keys if (stored := bucket.read_json(key))]
        if stored := read_json(self._path):
            return load_ledger(stored, str(self._path))
        itself = Rental(settings.name, started, settings.usd_per_hour, self._head.cloud_range.head_ceiling_usd_per_hour)
        return replace(first_ledger(self._earlier, started, settings.lifetime), rentals={"head": itself})

    def _seconds_paid_for(self, more_usd_per_hour: float = 0) -> float:
        """How long the budget pays for what runs and what is being asked for, and for so much more."""
        scaling, pool, ledger = self._head.scaling, self._head.cloud_range, self._ledger()
        if pool.budget_usd is None:
            return math.inf
        stack_started = min((each.start for each in self._head.lifetime.status().ledger.values()), default=math.inf)
        # `extend` gives its time even to a full pool.
        dearest = max(each.ceiling_usd_per_hour or 0 for each in pool.templates)
        extra = (pool.head_ceiling_usd_per_hour + scaling.most * dearest) * ledger.whole_extension / 3600
        left = usd_left(pool.budget_usd + extra, ledger, self._earlier, stack_started)
        coming = sum(self._promised.values()) + more_usd_per_hour
        return (left * 3600 - coming * OVERHEAD_SECONDS) / (ledger.usd_per_hour + coming)

    def promise(self, launch: str, template: LaunchTemplate, count: int) -> bool:
        """Set money aside for a launch, in place of what it had. False if the budget cannot pay for it."""
        price = (template.ceiling_usd_per_hour or 0) * count
        with self._lock:
            self._promised.pop(launch, None)
            if self._seconds_paid_for(price) < SHORTEST_RUN_SECONDS:
                return False
            self._promised[launch] = price
            return True

    def drop_promise(self, launch: str) -> None:
        """Free what was set aside for a launch."""
        with self._lock:
            self._promised.pop(launch, None)

    def begin(self, nodes: dict[str, str], template: LaunchTemplate, asked_seconds_ago: float) -> None:
        """Count these new nodes, whose names are by their allocations' tokens."""
        start = self._clock.now() - min(asked_seconds_ago, LAUNCH_SECONDS)
        prices = template.usd_per_hour, template.ceiling_usd_per_hour or 0
        with self._lock:
            ledger = self._ledger()
            new = {token: Rental(node, start, *prices) for token, node in nodes.items()}
            self._store(replace(ledger, rentals=new | ledger.rentals))

    def end(self, token: str) -> None:
        """Stop counting an allocation's node."""
        with self._lock:
            ledger = self._ledger()
            if (rental := ledger.rentals.get(token)) and rental.end is None:
                self._store(replace(ledger, rentals=ledger.rentals | {token: replace(rental, end=ledger.saved)}))

    def _store(self, ledger: Ledger) -> None:
        self._own = ledger
        # A full disk must not lift the budget.
        with ignoring("storing the ledger", OSError):
            write_json(self._path, encode(ledger))

    def step(self) -> None:
        """End the head once the ttl or the budget has run out, and keep the bucket's copy of the ledger fresh."""
        with ignoring("keeping the pool's ledger", StoreError), self._saving:
            ledger = self._enforce()
            saved = self._saved
            has_changed = not saved or replace(saved, saved=ledger.saved) != ledger
            if has_changed or (saved and ledger.saved - saved.saved >= SAVE_SECONDS):
                self._head.stores.stack_bucket().put_bytes(self._key, to_json(ledger))
                self._saved = ledger

    def _enforce(self) -> Ledger:
        lifetime, ttl = self._head.lifetime, self._head.settings.lifetime
        with self._lock:
            paid_for, ledger = self._seconds_paid_for(), self._ledger()
            if not self._path.exists():
                self._store(ledger)
        ends = min(ledger.saved + paid_for, ledger.run_started + (ttl or math.inf) + ledger.whole_extension)
        lifetime.pool_ends = ends if ends < math.inf else None
        if ends <= ledger.saved and not ledger.is_over:
            log.info("The pool's ttl or budget has run out.")
            held = lifetime.status()
            lifetime.change(replace(SetLimits.keeping(held), deadline=ledger.saved - held.extension))
        return ledger
