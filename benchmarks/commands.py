"""How long whole commands take on a local stack that is up."""

import os
import subprocess
from pathlib import Path

from benchmarks.calls import DDP, LEAVE, torchrun
from benchmarks.measure import faster, medians, within
from tests.support.commands import gpupool, run

DEFINITION = "pools:\n  main: {cloud: local, nodes: 1, gpus_per_node: 2}\n"


def bring_up():
    gpupool("init")
    Path("stacks/lab.yaml").write_text(DEFINITION)
    gpupool("up", "lab", "--yes")


def commands(folder):
    bring_up()
    Path("train.py").write_text(DDP + LEAVE)
    subprocess.run(["git", "init", "--quiet"], check=True)

    def train():
        gpupool("run", "lab", "--", "train.py")

    train()
    ours, theirs = medians(train, torchrun(folder, DDP), runs=15)
    rows = [faster("`gpupool run` of a 2-rank DDP script, as a whole command", ours, "torchrun", theirs, 10)]
    names = ["jobs", "status", "logs"]
    works = [lambda name=name: gpupool(name, "lab") for name in names]
    help_time, *times = medians(lambda: gpupool("--help"), *works, runs=31)
    for name, time in zip(names, times, strict=True):
        rows.append(within(f"`gpupool {name}`, with 16 jobs", time, "`gpupool --help`", help_time, 2.5))
    return rows


def unchanged(folder):
    (folder.parent / "passphrase").write_text("bench")
    os.environ.update(
        PULUMI_BACKEND_URL=f"file://{folder.parent}", PULUMI_CONFIG_PASSPHRASE_FILE=str(folder.parent / "passphrase")
    )
    bring_up()
    ours, theirs = medians(
        lambda: gpupool("up", "lab", "--yes"), lambda: run("pulumi", "up", "--yes", "--skip-preview", "--stack=lab")
    )
    return [faster("`gpupool up` with no change", ours, "`pulumi up --skip-preview`", theirs, 1)]


ROWS = {"commands": commands, "unchanged": unchanged}
