"""How often common work waits for the network. Each is timed with and without a delay on the line, in turns."""

import json
import os
import shutil
import statistics
import time
from pathlib import Path

import gpupool as gp
from benchmarks.measure import Row, seconds
from tests.support.commands import gpupool
from tests.support.keepers import keepers_under, wait_for_keeper
from tests.support.pools import Machines
from tests.support.slow_line import SlowLine

ROUND_TRIP = 0.08


@gp.function(gpus=1)
def empty(item=None):
    return item


@gp.function(gpus=1)
def write_a_file():
    Path(os.environ["GPUPOOL_OUTPUT_DIR"], "figure.txt").write_text("0.5")
    return 1


def counted(line, name, work, target=None, runs=9, prepare=lambda: None):
    """A row of the time that the delay adds to `work`, in round trips."""
    times = {0: [], ROUND_TRIP: []}
    for _ in range(runs):
        for delay, taken in times.items():
            line.round_trip = 0
            prepare()
            line.round_trip = delay
            taken.append(seconds(work))
    line.round_trip = 0
    quick, slow = map(statistics.median, times.values())
    trips = (slow - quick) / ROUND_TRIP
    figure = f"{trips:.1f} round trips: {slow:.3f} s at 80 ms, and {quick:.3f} s with no delay"
    return Row(name, figure, f"{target} round trips" if target else "", round(trips) <= target if target else None)


def end_keepers(folder):
    for keeper in keepers_under(folder.parent):
        keeper.kill()
        keeper.wait()


def round_trips(folder):
    machines = Machines(folder.parent / "machines", "ssh", nodes=1)
    line = SlowLine(machines.hosts[0])
    gpupool("init")
    Path("stacks/lab.yaml").write_text(json.dumps(machines.spec().to_data()))

    def leave_50_jobs():
        shutil.rmtree("gpupool_runs", ignore_errors=True)
        with gp.Stack("lab").up():
            for job in [write_a_file.submit() for _ in range(50)]:
                job.wait()
        wait_for_keeper("lab")

    def down():
        gpupool("down", "lab", "--yes")
        assert len(list(Path("gpupool_runs").glob("*/figure.txt"))) == 50

    def jobs():
        gpupool("jobs", "lab")

    with gp.Stack("lab").up():
        empty()
        rows = [
            counted(line, "A warm call", empty, 2, runs=21, prepare=lambda: time.sleep(2 * ROUND_TRIP)),
            counted(line, "`gpupool jobs`", jobs, 2, runs=21, prepare=lambda: wait_for_keeper("lab")),
            counted(line, "The same after 10 minutes with no command", jobs, prepare=lambda: end_keepers(folder)),
            counted(line, "`map` of 200 empty calls on 2 slots", lambda: empty.map(range(200)), 20, runs=5),
        ]
    gpupool("down", "lab", "--yes")
    name = "`gpupool down` with 50 unfetched jobs, each with a result and a file"
    return [*rows, counted(line, name, down, 30, runs=3, prepare=leave_50_jobs)]


ROWS = {"round-trips": round_trips}
