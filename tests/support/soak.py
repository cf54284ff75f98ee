"""Mixed jobs from four clients, while clients, connections, agents and ranks are killed at random."""

import collections
import contextlib
import fcntl
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil

import gpupool as gp
from tests.provision import REPOSITORY
from tests.support.pools import client
from tests.support.processes import kill_under

KINDS = ["plain"] * 5 + ["spawns", "raises", "dies", "cancelled"]


def work(folder, number, kind):
    """Holds a lock for its slot, so that a slot given twice is seen."""
    node, rank = os.environ["GPUPOOL_NODE"], gp.runtime.get_global_rank()
    slot = os.environ["GPUPOOL_SLOTS"].split(",")[gp.runtime.get_local_rank()]
    with open(f"{folder}/slot-{node}-{slot}", "w") as lock, open(f"{folder}/ledger", "a", buffering=1) as ledger:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            ledger.write("twice\n")
        ledger.write(f"{number} {os.environ['GPUPOOL_JOB_ID']} {os.environ['GPUPOOL_ATTEMPT']} {rank}\n")
        if kind == "spawns":
            subprocess.Popen(["setsid", "sleep", "600"])
        time.sleep(600 if kind == "cancelled" else 0.1)
    assert kind != "raises" or rank
    if kind == "dies" and not rank:
        os.kill(os.getpid(), 9)
    return number


def plan(jobs, seed):
    dice = random.Random(seed)
    return [(dice.choice(KINDS), dice.choice([1, 1, 2, 3])) for _ in range(jobs)]


def submit_share(runner, folder, jobs, seed, share):
    """A client that was killed starts again, and goes on from what the pool says that it holds."""
    known = {job.record.name: job for job in runner.jobs()}
    for number, (kind, gpus) in list(enumerate(plan(jobs, seed)))[share::4]:
        work.__name__ = name = f"soak-{number}"
        remote = gp.distributed(gpus=gpus, torch=False, retries=100)(work)
        job = known.get(name) or remote.submit(folder, number, kind)
        if kind == "cancelled":
            job.cancel()
        elif number % 3 == 0:
            job.wait()


def run(machines, folder, jobs, seed):
    Path(folder).mkdir()
    dice, runner, kills = random.Random(seed), machines.runner(), 0

    def start(share):
        code = f"from tests.support import soak; soak.submit_share(runner, {str(folder)!r}, {jobs}, {seed}, {share})"
        env = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
        return client(machines.inventory(), code, env=env, stderr=subprocess.DEVNULL)

    def unfinished():
        with contextlib.suppress(gp.NodeError):
            runner.groups[0].refresh_members(pause=0)
            # Any node may have been a job's head.
            return any(each.poll() != 0 for each in clients) or not all(job.record.ended for job in runner.jobs())
        return True

    clients = [start(share) for share in range(4)]
    while unfinished():
        time.sleep(dice.uniform(0.5, 2.5))
        victim, index = dice.choice(["client", "client", "agent", "link", "processes"]), dice.randrange(12)
        with contextlib.suppress(psutil.Error):
            if victim == "client":
                clients[index % 4].kill()
            elif victim == "link" and machines.hosts:
                machines.hosts[index % machines.count].cut_connections()
            elif victim == "agent":
                machines.agent(index % machines.count).send_signal(dice.choice([signal.SIGKILL, signal.SIGTERM]))
            else:
                kill_under(machines.root(index % machines.count))
        kills += 1
        time.sleep(0.3)
        clients = [start(share) if each.poll() else each for share, each in enumerate(clients)]
    runner.wait_ready()
    return {**check(runner, machines, Path(folder), plan(jobs, seed)), "kills": kills}


def check(runner, machines, folder, planned):
    jobs = runner.jobs()
    assert sorted(job.record.name for job in jobs) == sorted(f"soak-{n}" for n in range(len(planned)))
    for job in jobs:
        number = int(job.record.name[5:])
        kind, gpus = planned[number]
        expected = {"raises": "failed", "dies": "failed", "cancelled": "cancelled"}.get(kind, "succeeded")
        assert job.record.state == expected, job.record
        assert expected != "succeeded" or job.result() == [number] * gpus
    ledger = (folder / "ledger").read_text().splitlines()
    assert "twice" not in ledger, "a slot was given twice"
    assert max(collections.Counter(ledger).values()) == 1, "an attempt ran twice"
    machines.wait_until_clear()
    return {"jobs": len(jobs), "retries": sum(job.record.attempt - 1 for job in jobs)}
