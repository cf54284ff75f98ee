"""How fast a Ray call starts, against `ray start` and a driver."""

import os
import statistics
import subprocess
import sys
import time

import gpupool as gp
from benchmarks.calls import QUIET, local_pool, ray_cluster, running
from benchmarks.measure import Row, faster, seconds

DRIVER = "import ray\nray.init()\nray.get([ray.remote(num_gpus=1)(lambda n: n).remote(n) for n in range(2)])\n"
PAUSE = 10
"""Seconds after a call, in which its nodes start the next cluster. The peer is not timed while they do."""
RUNS = 5


def peer():
    """The time from no cluster to the driver's end, and the driver's own. Ending the cluster is left out of both."""
    began = time.perf_counter()
    with ray_cluster(2) as env:
        driver = seconds(lambda: subprocess.run([sys.executable, "-c", DRIVER], env=env, **QUIET))
        return time.perf_counter() - began, driver


def ray(folder):
    # As in our jobs.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    rounds = []
    with local_pool(folder, nodes=2, gpus=1).runner():
        first = seconds(call := gp.ray_launch(gpus=2)(running(DRIVER)).distributed)
        time.sleep(PAUSE)
        for _ in range(RUNS):
            after_pause, at_once = seconds(call), seconds(call)
            time.sleep(PAUSE)
            rounds.append((after_pause, at_once, *peer()))
    after_pause, at_once, theirs, driver = map(statistics.median, zip(*rounds, strict=True))
    against = "`ray start` and a driver", theirs
    return [
        faster(f"Second Ray call on 2 nodes, {PAUSE} s or more after the last", after_pause, *against, 8),
        faster("The same, back to back", at_once, *against, 1),
        Row("Of the peer's time, its driver alone, on a cluster that is up", f"{driver:.2f} s"),
        Row("The pool's first Ray call (one run)", f"{first:.2f} s"),
    ]


ROWS = {"ray": ray}
