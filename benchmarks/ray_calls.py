"""How fast a Ray call starts, against `ray start` and a driver."""

import subprocess
import sys
import time

import gpupool as gp
from benchmarks.calls import QUIET, local_pool, ray_cluster, running
from benchmarks.measure import faster, seconds

DRIVER = "import ray\nray.init()\nray.get([ray.remote(num_gpus=1)(lambda n: n).remote(n) for n in range(2)])\n"


def ray(folder):
    def peer():
        began = time.perf_counter()
        with ray_cluster(2) as env:
            subprocess.run([sys.executable, "-c", DRIVER], env=env, **QUIET)
            return time.perf_counter() - began

    with local_pool(folder, nodes=2, gpus=1).runner():
        (call := gp.ray_launch(gpus=2)(running(DRIVER)).distributed)()
        ours, theirs = (sorted(times)[1] for times in zip(*[(seconds(call), peer()) for _ in range(3)], strict=True))
    return [faster("Second Ray call on 2 nodes", ours, "`ray start` and a driver", theirs, 1)]


ROWS = {"ray": ray}
