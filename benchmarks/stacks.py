"""Planning, previewing, and recovering."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpupool as gp
from benchmarks.measure import Row, medians, seconds, under, within
from tests.provision import REPOSITORY
from tests.support.clouds import definition, emulated
from tests.support.commands import gpupool, not_waiting, run


def startup(folder):
    (folder / "big.yaml").write_text("pools:\n  train: {cloud: aws, gpu: 'h100:8', nodes: 1000, regions: [iad, ord]}\n")
    works = {
        "`plan --offline` of 1,000 nodes": (lambda: gpupool("plan", "big.yaml", "--offline"), 0.5),
        "`import gpupool`, with Python's own start": (lambda: run(sys.executable, "-c", "import gpupool"), 0.1),
        "`gpupool --help`": (lambda: gpupool("--help"), 0.25),
    }
    return [under(name, medians(work, runs=9)[0], limit) for name, (work, limit) in works.items()]


def preview(folder):
    os.environ.update(PULUMI_BACKEND_URL=f"file://{folder}", PULUMI_CONFIG_PASSPHRASE="bench")
    ours, theirs = folder / "ours", folder / "theirs"
    ours.mkdir(), theirs.mkdir()
    gpupool("init", cwd=ours)
    (ours / "stacks" / "big.yaml").write_text(
        "pools:\n  train: {cloud: aws, gpu: l4, nodes: 100, regions: [us-east-2]}\n"
    )
    (theirs / "Pulumi.yaml").write_text("name: plain\nruntime: python\noptions: {refresh: always}\n")
    shutil.copy(Path(__file__).with_name("programs") / "aws_pool.py", theirs / "__main__.py")
    with emulated("aws"):
        made = []
        for project in (ours, theirs):
            run("pulumi", "stack", "init", "big", cwd=project)
            steps = json.loads(run("pulumi", "preview", "--json", cwd=project).stdout)["steps"]
            made.append(sorted(kind for step in steps if (kind := step["newState"]["type"]).startswith("aws:")))
        assert made[0] == made[1] and len(made[0]) > 100
        first, second = medians(
            *(lambda cwd=project: run("pulumi", "preview", cwd=cwd) for project in (ours, theirs)), runs=3
        )
    return [within("`pulumi preview` of 100 AWS nodes", first, "a hand-written program", second, 1.2)]


def throttled(folder):
    gpupool("init")
    ways = {
        "`gpupool up`": lambda: gp.Stack("big").apply(),
        # The engine takes four steps a core at once, so this is its default on a 16-core laptop.
        "`pulumi up --parallel=64`": lambda: gpupool(
            "pulumi", "up", "--yes", "--skip-preview", "--parallel=64", env=not_waiting()
        ),
    }
    rows = []
    with emulated("aws") as aws:
        (folder / "stacks" / "big.yaml").write_text(json.dumps(definition(aws, nodes=50).to_data()))
        aws.ec2.limits_rates = True
        for name, bring_up in ways.items():
            took = seconds(bring_up)
            running = {each.id for each in aws.instances()}
            whole = len(running) == 50 and running == {node.instance_id for node in gp.attach("big").nodes}
            figure = f"{len(running)} nodes in {took:.0f} s, with {len(aws.ec2.throttled)} requests throttled"
            rows.append(Row(f"{name} of 50 AWS nodes, at EC2's rate limits", figure, "all 50", whole))
            aws.ec2.throttled.clear()
            for instance in running:
                aws.terminate(instance)
    return rows


def crashes(folder):
    """Each point in a process of its own, several at once, since they mostly wait for the providers."""
    code = (
        "import sys\nfrom tests.support.clouds import emulated\nfrom tests.support.crashes import crash_and_recover\n"
        "with emulated(sys.argv[1]) as cloud: print(crash_and_recover(cloud, int(sys.argv[2])))"
    )

    def crash(seed):
        (work := folder / str(seed)).mkdir()
        env = {**os.environ, "PYTHONPATH": str(REPOSITORY), "GPUPOOL_HOME": str(folder / f"home-{seed}")}
        command = [sys.executable, "-c", code, ["aws", "gcp"][seed % 2], str(seed)]
        done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True)
        print(seed, done.stdout.strip() or done.stderr[-3000:], file=sys.stderr)
        return done.returncode == 0

    with ThreadPoolExecutor(5) as threads:
        clean = sum(threads.map(crash, range(20)))
    return [Row("`up` and `down` interrupted at 20 seeded points", f"{clean} left nothing", "all", clean == 20)]


ROWS = {"startup": startup, "preview": preview, "throttled": throttled, "crashes": crashes}
