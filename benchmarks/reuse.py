"""How fast a map with `reuse=True` gets through its items, against Ray's tasks on the same two slots."""

import functools
import os
import time

import gpupool as gp
from benchmarks.measure import faster, medians
from tests.support.pools import Machines

SLOTS = 2


def works():
    """Each row's words, function and items. The functions are local, so that both sides send them by value."""

    def echo(item):
        return item

    def nap(item):
        time.sleep(0.005)
        return item

    return [
        ("1,000 empty items", echo, range(1000)),
        ("10,000 empty items", echo, range(10_000)),
        ("1,000 items of 5 ms", nap, range(1000)),
        ("200 items of 1 MB, there and back", echo, [os.urandom(1 << 20) for _ in range(200)]),
    ]


def reuse(folder):
    import ray

    # Its cluster runs, its driver is connected and its workers are warm. Our side starts its jobs in each call.
    ray.init("local", num_cpus=SLOTS, include_dashboard=False, log_to_driver=False)
    rows = []
    try:
        with Machines(folder.parent / "machines", "local", nodes=1, gpus=SLOTS).runner():
            for work, function, items in works():
                ours = functools.partial(gp.function(function, reuse=True).map, items)
                theirs = functools.partial(run_tasks, ray.remote(function), items)
                assert ours() == theirs() == list(items)
                mine, peers = medians(ours, theirs)
                rows.append(faster(f"`map` with `reuse=True`, {work}", mine, "Ray tasks", peers, 1))
    finally:
        ray.shutdown()
    return rows


def run_tasks(task, items):
    import ray

    return ray.get([task.remote(item) for item in items])


ROWS = {"reuse": reuse}
