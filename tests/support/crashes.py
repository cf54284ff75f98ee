"""Kills `up` or `down` at a chosen request to the cloud, then has the user run one of them again."""

import itertools
import json
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.clouds import definition
from tests.support.commands import run
from tests.support.processes import on_each

# No host boots here, so the nodes cannot be asked what they hold.
COMMANDS = {"up": "apply()", "down": "destroy(force=True)"}
# About how many requests that change something each makes.
CHANGES = {("aws", "up"): 18, ("aws", "down"): 14, ("gcp", "up"): 12, ("gcp", "down"): 10}
_CHANGING = re.compile(
    r":(Create|Run|Authorize|Attach|Detach|Delete|Terminate|Put|Add|Remove|PUT|DELETE)|\.(insert|create|delete|set)"
)


def command(verb):
    return [sys.executable, "-c", f"import gpupool as gp; gp.Stack('lab.yaml').{COMMANDS[verb]}"]


def interrupt(cloud, verb, point, how):
    """The request itself is served, so that the cloud knows something that the state does not."""
    process = subprocess.Popen(command(verb), stderr=subprocess.DEVNULL)
    counter, struck = itertools.count(1), []

    def strike(request):
        if _CHANGING.search(request.action) and next(counter) == point:
            family = psutil.Process(process.pid).children(recursive=True) if how == "kill all" else []
            process.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
            struck.append(request.action)
            on_each(family, psutil.Process.kill)

    cloud.on_request = strike
    process.wait()
    cloud.on_request = None
    assert struck, f"{verb} made fewer than {point} changes"
    return struck[0]


def crash_and_recover(cloud, seed, verb=None, then=None, how=None):
    dice = random.Random(seed)
    verb, then = verb or dice.choice(["up", "down"]), then or dice.choice(["up", "down"])
    how = how or dice.choice(["kill all", "kill all", "kill gpupool", "ctrl-c"])
    Path("lab.yaml").write_text(json.dumps(definition(cloud, nodes=2).to_data()))
    if verb == "down":
        run(*command("up"))
    action = interrupt(cloud, verb, dice.randint(1, CHANGES[cloud.name, verb]), how)
    if then == "up":
        run(*command("up"))
        assert len(cloud.instances()) == 2
    run(*command("down"))
    assert cloud.leftovers() == [], (verb, action, how, then)
    return f"{how} during {verb} at {action}, then {then}"
