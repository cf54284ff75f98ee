"""Runs seeds, each with a network, mounts and processes of its own, which all go when it ends."""

import json
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tests.chaos.plan import draw
from tests.provision import REPOSITORY
from tests.support.commands import run

UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
# The shell stays as process 1, and reaps the orphans of killed agents and clients.
INIT = ["sh", "-c", '"$@"; exit $?', "init"]


@dataclass
class Outcome:
    seed: int
    seconds: float
    violations: list
    """Pairs of a kind and its evidence."""
    files: int
    """How many saved files were verified."""
    story: str

    @property
    def kinds(self):
        return sorted({kind for kind, _ in self.violations})

    def summary(self):
        verdict = f"FAILED: {', '.join(self.kinds)}" if self.violations else "passed"
        return f"Seed {self.seed} {verdict} ({self.seconds:.0f} s, {self.files} saved files)"

    def report(self):
        evidence = [f"{kind}: {text}" for kind, text in self.violations]
        rerun = f"Rerun it with: CHAOS_SEEDS={self.seed} make bench ROWS=chaos"
        return "\n".join([self.summary(), *evidence, rerun, str(draw(self.seed)), self.story])


class Seeds:
    """Keeps what all seeds share in `folder`. Threads may run several at once."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._lock = threading.Lock()
        (self.folder / "stage").mkdir(parents=True)
        run("gcc", "-shared", "-fPIC", "-o", self.folder / "clock.so", Path(__file__).with_name("clock.c"))

    def _start(self, *arguments):
        command = [*UNSHARE, *INIT, sys.executable, "-m", "tests.chaos", self.folder, *arguments]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, cwd=REPOSITORY, text=True, errors="replace", **streams)

    def run(self, seed):
        if not draw(seed).on_cloud:
            self._save_ssh_stack()
        began = time.monotonic()
        done = self._start(str(seed))
        seconds = time.monotonic() - began
        if done.returncode:
            return Outcome(seed, seconds, [("harness error", done.stdout[-5000:])], 0, "")
        return Outcome(seed, seconds, **json.loads((self.folder / f"{seed}.json").read_text()))

    def _save_ssh_stack(self):
        with self._lock:
            if not (self.folder / "saved").exists():
                done = self._start()
                assert done.returncode == 0, done.stdout
