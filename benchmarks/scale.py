"""Many calls, many files, many bytes and many hosts."""

import os
import statistics
import subprocess
import time

import psutil

import gpupool as gp
from benchmarks.measure import Row, medians, seconds, under, within
from gpupool.runner.packing.snapshot import Snapshot
from tests.support import soak
from tests.support.isolation import signals_folder
from tests.support.pools import Machines, client

MB = 1 << 20


def sweep(folder):
    machines = Machines(folder.parent / "machines", "local", nodes=1, gpus=8)
    nothing = gp.function(lambda _: None)
    with machines.runner():

        def memory():
            return (machines.agent(0).memory_info().rss + psutil.Process().memory_info().rss) / MB

        nothing.map(range(500))
        before, rate = memory(), 1000 / medians(lambda: nothing.map(range(1000)), runs=3)[0]
        return [
            Row("`map` of 1,000 empty calls on 8 slots", f"{rate:.0f} a second", "100 a second", rate >= 100),
            under("Growth of client and agent over those 3,000 calls", memory() - before, 10, "MB"),
        ]


def edit(folder):
    for number in range(10_000):
        (folder / str(number // 100)).mkdir(exist_ok=True)
        (folder / str(number // 100) / f"{number}.py").write_text(f"VALUE = {number}\n" * 50)
    (folder / ".gitignore").write_text("*.pyc\n/build/\n")

    def edited():
        (folder / "0" / "0.py").write_text(f"VALUE = {time.time()}")
        call()

    with Machines(folder.parent / "machines", "ssh", nodes=1).runner():
        (call := gp.function(lambda: None))()
        changed, same = medians(edited, call)
    figure = f"{changed:.3f} s; unedited {same:.3f} s; {changed - same:.3f} s more"
    return [Row("Rerun after one edit in 10,000 files", figure, "under 0.3 s more", changed - same < 0.3)]


def gigabyte(folder):
    machines = Machines(folder.parent / "machines", "ssh", nodes=1)
    machines.runner()
    host, source = machines.hosts[0], machines.hosts[0].home / "source"
    source.write_bytes(bytes(range(250)) * 4_000_000)
    code = """
import resource, time
make = gp.function(lambda: bytes(range(250)) * 4_000_000)
gp.function(int)()
for _ in sys.stdin:
    began = time.perf_counter()
    (job := make.submit()).wait()
    made = time.perf_counter()
    assert len(job.result()) == 10**9
    now = time.perf_counter()
    peak = next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line)
    print(now - made, now - began, peak, flush=True)
"""
    caller = client(machines.inventory(), code, stdin=subprocess.PIPE)
    scp = ["scp", "-q", "-F", os.environ["GPUPOOL_SSH_CONFIG"], "-i", machines.access["identity_file"]]
    scp += ["-P", str(host.port), f"root@127.0.0.1:{source}", folder.parent / "copy"]
    rounds = []
    for _ in range(7):
        print(file=caller.stdin, flush=True)
        figures = [*map(float, caller.stdout.readline().split())]
        (folder.parent / "copy").unlink(missing_ok=True)
        rounds.append([*figures, seconds(lambda: subprocess.run(scp, check=True))])
    fetch, whole, _, theirs = map(statistics.median, zip(*rounds, strict=True))
    return [
        within("A 1 GB result over SSH", fetch, "scp", theirs, 1.5),
        Row("The whole call, with making and saving it", f"{whole:.2f} s"),
        under("The client's peak memory for it", rounds[-1][2] * 1024 / 1e9, 2.2, "GB"),
    ]


def hosts(folder):
    uploads, send = [], Snapshot.send
    Snapshot.send = lambda self, link, digests: (uploads.extend(digests), send(self, link, digests))
    small, large = (Machines(folder.parent / f"machines-{count}", "ssh", count, gpus=1).runner() for count in (8, 64))

    def start(runner):
        (folder / "edited.txt").write_text(str(time.time()))
        uploads.clear()
        assert len(gp.distributed(torch=False, stack=runner)(int).distributed()) == len(runner.nodes)

    start(small), start(large)
    few, many = medians(lambda: start(small), lambda: start(large), runs=7)
    return [
        within("A job with no torch on 64 SSH hosts, after an edit", many, "on 8", few, 8),
        Row("Files that the client sent for it", str(len(uploads)), "the edit and the manifest", len(uploads) == 2),
    ]


def idle(folder):
    machines = Machines(folder.parent / "machines", "local")
    with machines.runner():
        gp.distributed(torch=False)(int).distributed()
    head = machines.agent(0)
    head.cpu_percent()
    time.sleep(20)
    return [
        under("An idle head's agent", head.memory_info().rss / MB, 40, "MB"),
        under("Its share of a core", head.cpu_percent(), 1, "%"),
    ]


def long_soak(folder):
    machines = Machines(folder.parent / "machines", "ssh", nodes=3, gpus=1)
    outcome = soak.run(machines, signals_folder() / "soak", jobs=500, seed=7)
    figure = "{jobs} jobs, {kills} kills, {retries} retries".format(**outcome)
    return [Row("Soak: 4 clients, 3 SSH hosts", figure, "none lost, repeated or left", outcome["jobs"] == 500)]


ROWS = {"map": sweep, "edit": edit, "gigabyte": gigabyte, "hosts": hosts, "idle": idle, "soak": long_soak}
