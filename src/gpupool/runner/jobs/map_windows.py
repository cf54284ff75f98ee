"""How much work a map keeps on its way: enough to hide the network's delay, and no more. These are pure functions."""

from __future__ import annotations

import math

MOST_JOBS = 256
"""Of one map at a time. Each takes a thread and a link."""
MOST_ITEMS = 4096
"""That one item server holds."""

# A batch has at least this much work, so that what it costs to send one does not count.
BATCH_SECONDS = 0.02
# A delay of less than this share of an item's time is not worth hiding.
NEGLIGIBLE = 0.05
MOST_GROWTH = 16


def jobs_in_flight(places: int, job_seconds: float = math.inf, delay: float = 0) -> int:
    """How many jobs a plain map keeps in flight, where `places` of them run at once.

    A job holds its slots for `job_seconds`, and spends `delay` between the caller and the head. Twice what fits is at
    the head, so that it always has the next job at hand. The rest is on the way, in nobody's place in the queue.
    """
    on_the_way = int(places * delay / max(job_seconds, 1e-3))
    return min(2 * places + on_the_way, MOST_JOBS)


def items_held(before: int, item_seconds: float, delay: float) -> int:
    """How many items an item server is to hold, which has held `before`. A batch's round trip takes `delay`.

    It asks for more when half are done, so the other half has to last for that long. A slow item goes alone, and the
    next to whichever server is free first.
    """
    if item_seconds > BATCH_SECONDS and delay < NEGLIGIBLE * item_seconds:
        return 1
    wanted = 2 * math.ceil(max(delay, BATCH_SECONDS) / max(item_seconds, 1e-6))
    return min(wanted, MOST_GROWTH * before, MOST_ITEMS)


def hold_seconds(held: int, item_seconds: float) -> float:
    """How long an item may wait in a server before it is handed back: well over what those before it should take."""
    return 0.1 + (2 * held * item_seconds if held > 1 else 0)
