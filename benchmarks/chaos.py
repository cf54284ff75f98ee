"""The chaos test of tests/chaos, over many seeds.

CHAOS_SEEDS chooses them, as in `17`, `0-19` or `3,40-49`. CHAOS_AT_ONCE is how many run at the same time.
A failing seed's whole story is printed. CHAOS_VERBOSE=1 prints that of the others too.
"""

import collections
import os
from concurrent.futures import ThreadPoolExecutor, as_completed

from benchmarks.measure import Row
from tests.chaos.seeds import Seeds

DEFAULT_SEEDS = "0-199"
# A seed waits for most of its time.
SEEDS_PER_CORE = 3


def parse_seeds(text):
    seeds = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        seeds += range(int(first), int(last or first) + 1)
    return sorted(set(seeds))


def chaos(folder):
    chosen = parse_seeds(os.environ.get("CHAOS_SEEDS") or DEFAULT_SEEDS)
    at_once = int(os.environ.get("CHAOS_AT_ONCE") or SEEDS_PER_CORE * len(os.sched_getaffinity(0)))
    seeds = Seeds(folder)
    failed_by_kind = collections.defaultdict(list)
    threads = ThreadPoolExecutor(at_once)
    try:
        for future in as_completed([threads.submit(seeds.run, seed) for seed in chosen]):
            outcome = future.result()
            in_full = outcome.violations or os.environ.get("CHAOS_VERBOSE")
            print(outcome.report() if in_full else outcome.summary(), flush=True)
            for kind in outcome.kinds:
                failed_by_kind[kind].append(outcome.seed)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    failed = {seed for each in failed_by_kind.values() for seed in each}
    rows = [Row(f"Chaos, {len(chosen)} seeds", f"{len(failed)} failed", "none", not failed)]
    for kind, each in sorted(failed_by_kind.items()):
        rows.append(Row(f"Chaos: {kind}", f"{len(each)} failed: seeds {', '.join(map(str, sorted(each)))}"))
    return rows


ROWS = {"chaos": chaos}
