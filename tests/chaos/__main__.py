"""One seed, as seeds.py starts it: `python -m tests.chaos FOLDER SEED`, in namespaces of its own.

It works in FOLDER/stage, on a disk that only it sees, and writes FOLDER/SEED.json. With no seed, it brings up the SSH
stack that every SSH seed starts from. That state holds the stage's paths, which is why all seeds use the same ones.
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
import traceback
from pathlib import Path

import gpupool as gp
from tests.chaos import checks, plan, train
from tests.chaos.clients import Clients
from tests.chaos.pools import Cloud, Hosts, Range, mount_small_disk, write_definition
from tests.chaos.scenario import Scenario
from tests.chaos.witness import Witness
from tests.support.commands import run
from tests.support.isolation import use_scratch_settings

SAVED = ("home", "project", "pulumi")
OUTPUT_LINES = 25


def enter_stage(folder):
    stage = folder / "stage"
    # The mount below must never be the caller's.
    assert os.getppid() == 1, "Run seeds with `make bench ROWS=chaos`, which gives each its namespaces."
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", stage)
    run("ip", "link", "set", "lo", "up")
    use_scratch_settings(stage)
    (stage / "tmp").mkdir()
    os.environ["TMPDIR"] = str(stage / "tmp")
    # A job would take the repository along as the user's code.
    sys.path.remove(os.getcwd())
    return stage


def save_ssh_stack(folder):
    stage = enter_stage(folder)
    Hosts(stage / "hosts", folder / "clock.so")
    write_definition(stage / "project", Hosts.pool)
    os.chdir(stage / "project")
    gp.Stack("lab").apply()
    for name in SAVED:
        shutil.copytree(stage / name, folder / "saved" / name)


@contextlib.contextmanager
def ssh_pool(folder, stage, drawn):
    for name in SAVED:
        shutil.copytree(folder / "saved" / name, stage / name)
    os.chdir(stage / "project")
    yield Hosts(stage / "hosts", folder / "clock.so")


def use_tolerant_image(image, copy):
    """Let release 0.1.0 run on emulated hosts too. It fails on their broken apt repository, and asks nvidia-smi."""
    shutil.copytree(image, copy)
    (copy / "etc/apt/sources.list.d/broken.list").unlink()
    answer = '  "nvidia-smi --query-gpu=index,"*) seq -f "%g, GPU-0, Emulated, 8.9, 580.65.06" 0 $((GPUS - 1)) ;;\n'
    stand_in, refusal = copy / "stand-in", "  nvidia-smi*)"
    stand_in.write_text(stand_in.read_text().replace(refusal, answer + refusal))
    run("mount", "--bind", copy, image)


@contextlib.contextmanager
def cloud_pool(folder, stage, drawn):
    from tests.emulators.gcp import Gcp
    from tests.support.fleet import BOOT, GATEWAY, Fleet

    use_tolerant_image(BOOT.parent, stage / "image")
    kind = Range if drawn.is_range else Cloud
    write_definition(stage / "project", kind.pool(drawn.nodes))
    os.chdir(stage / "project")
    with Gcp("0.0.0.0") as cloud, Fleet(cloud, stage / "hosts", plan.SLOTS_PER_NODE) as fleet:
        os.environ.update(cloud.env)
        pool = kind(cloud, fleet, GATEWAY)
        gp.Stack("lab").apply()
        pool.take_over(gp.attach("lab").nodes, folder / "clock.so")
        yield pool
        assert not cloud.violations, cloud.violations


def story(scenario):
    """The steps and the clients' outputs in order, what became of each rank and job, and the agents' logs."""
    entries = [*scenario.steps]
    for client in scenario.clients.all:
        lines = [line for line, _ in itertools.groupby(client.output.splitlines())][-OUTPUT_LINES:]
        entries.append((client.began, "\n        ".join([f"{client.title} -> {client.code}", *lines])))
    start = min(entries)[0]
    lines = [f"{moment - start:6.1f}s {text}" for moment, text in sorted(entries)]
    lines += map(str, scenario.witness.ranks)
    for job, records in checks.records_seen(scenario).items():
        states = dict.fromkeys(f"{each['state']}{'' if each['ended'] else '...'}" for each in records)
        lines.append(f"{job} on {records[-1]['head']} was seen as {', '.join(states)}; {records[-1]['error']}"[:400])
    for folder in scenario.pool.node_folders():
        path = folder / "agent.log"
        with contextlib.suppress(OSError):
            if text := path.read_text(errors="replace"):
                lines.append(f"{path}:\n{text[-3000:]}")
    return "\n".join(lines)


def run_seed(folder, seed):
    drawn, stage = plan.draw(seed), enter_stage(folder)
    with (cloud_pool if drawn.on_cloud else ssh_pool)(folder, stage, drawn) as pool:
        shutil.copy(train.__file__, "train.py")
        mount_small_disk(checks.RUNS)
        witness = Witness(pool.witness_host)
        clients = Clients(stage / "clients", witness.server_address)
        scenario = Scenario(drawn, pool, clients, witness)
        try:
            if drawn.init:
                scenario.finish(init := clients.command("init"))
                assert init.code == 0, init.output
            clients.attach()
            scenario.run()
            violations = checks.violations(scenario)
        except Exception:
            violations = [*scenario.violations, ("harness error", traceback.format_exc())]
        outcome = {"violations": violations, "files": len(checks.saved_files()), "story": story(scenario)}
    (folder / f"{seed}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        run_seed(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        save_ssh_stack(Path(sys.argv[1]))
