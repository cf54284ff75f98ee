"""The first job on an SSH host that has only Python and uv, against doing the same there by hand."""

import itertools
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import gpupool as gp
from benchmarks.calls import DDP, LEAVE, PEER_LEAVES, QUIET
from benchmarks.measure import seconds, within
from gpupool.runner.nodes.ssh import ssh_command
from tests.provision.wheels import TRAINING_WHEELS
from tests.support.bare_hosts import bare_path
from tests.support.pools import Machines

RUNS = 3
# torch's wheels lie on the host's own disk, so no download hides what gpupool adds.
NO_INDEX = {"UV_NO_INDEX": "1", "UV_FIND_LINKS": str(TRAINING_WHEELS)}


def bare_host(folder):
    """A new host, with an empty home and so an empty cache."""
    folder.mkdir()
    return Machines(
        folder / "machines", "ssh", nodes=1, python=None, path=bare_path(folder / "bin"), variables=NO_INDEX
    )


def with_gpupool(machines):
    with gp.Runner(machines.inventory()) as runner:
        runner.wait_ready()
        runner.launch("train.py", image={"pip": ["torch"], "gpu_enabled": False}).result()


def by_hand(machines, *flags):
    (machines.hosts[0].home / "train.py").write_text(DDP + PEER_LEAVES)
    steps = [
        ["uv", "venv", "--python", "{}.{}".format(*sys.version_info), "env"],
        ["uv", "pip", "install", "--python", "env", "--no-index", *flags, "torch"],
        ["env/bin/torchrun", "--standalone", "--nproc-per-node=2", "train.py"],
    ]
    (pool,) = machines.inventory().pools
    subprocess.run(ssh_command(pool, pool.nodes[0], " && ".join(map(shlex.join, steps))), **QUIET)


def first_job(folder):
    Path("train.py").write_text(DDP + LEAVE)
    os.environ.update(UV_NO_INDEX="1")
    numbers = itertools.count()

    def timed(work):
        machines = bare_host(folder.parent / f"host-{next(numbers)}")
        try:
            return seconds(lambda: work(machines))
        finally:
            machines.close()
            shutil.rmtree(machines.folder)

    works = [with_gpupool, by_hand, lambda machines: by_hand(machines, "--compile-bytecode")]
    rounds = [[timed(work) for work in works] for _ in range(RUNS)]
    print(rounds, file=sys.stderr)
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    name = "The first job on a bare SSH host, which installs the agent and torch"
    return [within(name, ours, "`uv pip install` and torchrun", min(theirs), 1.3)]


ROWS = {"bare-host": first_job}
