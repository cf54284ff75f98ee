"""What moving a job's files costs in time, memory and traffic, against rclone and obstore alone.

TRANSFER_ROUNDS is how often the large files are moved. The small ones are moved once: rclone takes minutes for them.
"""

import asyncio
import collections
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.measure import Row, under
from benchmarks.transfer_lab import HEAD, PROGRAMS, WORKER, Files, lab_with, slow_bucket
from gpupool.node.storage.bucket_process import IDLE_SECONDS
from gpupool.node.storage.bulk import BYTES_IN_FLIGHT
from tests.provision import TOOLS

MB = 1 << 20
DELAY = 0.030
SMALL_BYTES = 4096
LARGE, SMALL = "2 GB in 4 files", "10,000 files of 4 KB"
SHAPES = {LARGE: (4, 500_000_000), SMALL: (10_000, SMALL_BYTES)}

RCLONE = TOOLS / "rclone" / "bin" / "rclone"
RCLONE_PACKAGE = "rclone ==1.73.3"
TUNING = ["--transfers=64", "--checkers=64", "--fast-list", "--no-check-dest", "--s3-no-head", "--s3-no-check-bucket"]
TUNING += ["--s3-disable-checksum", "--s3-chunk-size=16M", "--use-server-modtime"]
PEERS = {
    "rclone": [RCLONE, "copy"],
    "tuned rclone": [RCLONE, "copy", *TUNING],
    "obstore": [sys.executable, PROGRAMS / "obstore_copy.py"],
}


def install():
    """Fetch rclone, while there is still a network."""
    if not RCLONE.exists():
        import rattler

        from tests.provision.conda import solve

        asyncio.run(rattler.install(asyncio.run(solve([RCLONE_PACKAGE])), RCLONE.parents[1], show_progress=False))


def point_rclone_at(bucket):
    """Define the remote `s3:`, so that rclone takes the same URLs as the others."""
    remote = {"TYPE": "s3", "PROVIDER": "Other", "ENV_AUTH": "true", "ENDPOINT": bucket.endpoint}
    os.environ.update({f"RCLONE_CONFIG_S3_{name}": value for name, value in remote.items()}, RCLONE_CONFIG=os.devnull)


def time_peers(bucket, files, times):
    for name, command in PEERS.items():
        took, folder = bucket.upload(command, files)
        times["up", name].append(took)
        times["down", name].append(bucket.download(command, files, folder))
        bucket.remove(folder)


def time_jobs(lab, files, times):
    """Returns the objects and bytes that the bucket served to a second job on the same data."""
    job, took = lab.save(files)
    times["up", "a job's output, saved to the bucket"].append(took)
    times["down", "`fetch` from the bucket"].append(lab.fetch(job, files))
    times["up", "written to a volume"].append(lab.write_volume(files))
    _, folder = lab.bucket.upload(PEERS["obstore"], files)
    before = lab.bucket.counts()
    times["down", "a job's `data=`, from the bucket"].append(lab.read(files, folder))
    first = lab.bucket.counts()
    times["again"].append(lab.read(files, folder))
    second = lab.bucket.counts()
    assert first["bytes of data"] > before["bytes of data"]
    lab.bucket.remove(folder)
    lab.empty_cache()
    return [second[name] - first[name] for name in ("GETs of data", "bytes of data")]


def against_rclone(folder, shape, rounds):
    files, times, served = Files(folder.parent / "files", *SHAPES[shape]), collections.defaultdict(list), []
    with slow_bucket(DELAY) as bucket, lab_with(bucket, folder) as lab:
        point_rclone_at(bucket)
        for _ in range(rounds):
            served.append(time_jobs(lab, files, times))
            time_peers(bucket, files, times)
    medians = {key: statistics.median(each) for key, each in times.items()}
    again, rows = medians.pop("again"), []
    for (way, work), ours in medians.items():
        if work not in PEERS:
            ratio = ours / medians[way, "rclone"]
            peers = "; ".join(f"{name} {medians[way, name]:.2f} s" for name in PEERS)
            figure = f"{ours:.2f} s; {peers}; {ratio:.2f}x as long as rclone"
            rows.append(Row(f"{shape}: {work}", figure, "within 1.3x", ratio <= 1.3))
    gets, size = map(sum, zip(*served, strict=True))
    figure = f"{gets} GETs and {size} bytes; it starts in {again:.2f} s"
    return [*rows, Row(f"{shape}: a second job on the same data", figure, "none", not (gets or size))]


def large_files(folder):
    rows = against_rclone(folder, LARGE, int(os.environ.get("TRANSFER_ROUNDS") or 3))
    return [*rows, Row("rclone's binary", f"{RCLONE.stat().st_size / 1e6:.0f} MB")]


def small_files(folder):
    return against_rclone(folder, SMALL, 1)


def peak_of(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MB


Cost = collections.namedtuple("Cost", "seconds agent bucket_process idle")


def cost_on_new_hosts(bucket, folder, files, way):
    """One transfer's time, the peak memory of the worker's processes, and its agent's once it is idle again."""
    with lab_with(bucket, folder) as lab:
        if way == "saving":
            job, took = lab.save(files)
        else:
            _, source = bucket.upload(PEERS["obstore"], files)
            took = lab.read(files, source)
        agent, *others = lab.processes(WORKER)
        peaks, idle_at = (peak_of(agent), max(map(peak_of, others))), time.monotonic() + IDLE_SECONDS + 5
        if way == "saving":
            lab.fetch(job, files)
        else:
            bucket.remove(source)
        time.sleep(max(idle_at - time.monotonic(), 0))
        return Cost(took, *peaks, agent.memory_info().rss / MB)


def costs(folder, delay, *shapes):
    """For each way, what each shape costs."""
    all_files = [Files(folder.parent / f"files-{index}", *shape) for index, shape in enumerate(shapes)]
    with slow_bucket(delay) as bucket:
        ways = "saving", "reading"
        return {way: [cost_on_new_hosts(bucket, folder, files, way) for files in all_files] for way in ways}


def growth(work, more, peer, less, unit, times):
    figure = f"{more:.1f} {unit}; {peer} {less:.1f} {unit}; {more / less:.2f}x"
    return Row(work, figure, f"within {times}x", more <= times * less)


def flat(work, more, less):
    """A short transfer may end before it has filled its buffers, so peaks can differ by that much."""
    buffers = BYTES_IN_FLIGHT // MB
    return Row(work, f"{more:.0f} MB; 200 MB {less:.0f} MB", f"under {buffers} MB more", more - less < buffers)


def memory(folder):
    rows = []
    for way, (less, more) in costs(folder, DELAY, (1, 200_000_000), (1, 2_000_000_000)).items():
        rows += [
            flat(f"The agent's peak memory, {way} a file of 2 GB", more.agent, less.agent),
            flat("That of its bucket's process", more.bucket_process, less.bucket_process),
            under("The agent, once it is idle again", max(less.idle, more.idle), 40, "MB"),
        ]
    return rows


def many_files(folder):
    rows = []
    for way, (few, many) in costs(folder, 0, (10_000, SMALL_BYTES), (100_000, SMALL_BYTES)).items():
        rows += [
            growth(f"{way.title()} 100,000 small files, with no delay", many.seconds, "10,000", few.seconds, "s", 12),
            growth("The agent's peak memory", many.agent, "10,000", few.agent, "MB", 10),
            Row("The agent, once it is idle again", f"{many.idle:.0f} MB; 10,000 {few.idle:.0f} MB"),
        ]
    return rows


def head_bytes(lab, files):
    """What the head's agent and its bucket's process read and write while the worker saves: links, pipes and files."""

    def so_far():
        return sum(each.io_counters().read_chars + each.io_counters().write_chars for each in lab.processes(HEAD))

    before = so_far()
    job, _ = lab.save(files)
    moved = so_far() - before
    lab.fetch(job, files)
    return moved / 1e6


def head_traffic(folder):
    small, large = Files(folder.parent / "small", 4, 5_000_000), Files(folder.parent / "large", *SHAPES[LARGE])
    with slow_bucket(DELAY) as bucket, lab_with(bucket, folder) as lab:
        # The first save loads modules.
        _, less, more = (head_bytes(lab, files) for files in (small, small, large))
    with lab_with(None, folder) as lab:
        without = head_bytes(lab, small)
    figure = f"{more:.2f} MB; for 20 MB {less:.2f} MB"
    return [
        Row("The head's traffic while another node writes 2 GB", figure, "under 1 MB more", more - less < 1),
        Row("The same count for 20 MB with no bucket, which the head takes in and writes", f"{without:.1f} MB"),
    ]


def no_bucket(folder):
    rows = []
    with lab_with(None, folder) as lab:
        for shape, (count, size) in SHAPES.items():
            files = Files(folder.parent / f"files-{count}", count, size)
            job, took = lab.save(files)
            rows.append(Row(f"{shape}: a job's output, saved to the head", f"{took:.2f} s"))
            rows.append(Row(f"{shape}: `fetch` over SSH", f"{lab.fetch(job, files):.2f} s"))
    return rows


ROWS = {
    "large-files": large_files,
    "small-files": small_files,
    "transfer-memory": memory,
    "many-files": many_files,
    "head-traffic": head_traffic,
    "no-bucket": no_bucket,
}
INSTALLS = {"large-files": install, "small-files": install}
