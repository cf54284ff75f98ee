"""Runs the named rows, or all, each in a process and a folder of its own. Exits 1 if a target is missed."""

import importlib
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import benchmarks
from tests.support.isolation import hear_ctrl_c, leave_network, use_scratch_settings
from tests.support.processes import kill_under

VERDICTS = {True: "met", False: "MISSED", None: ""}


def declared(table):
    """The modules' `ROWS`, or their `INSTALLS`, which fetch what only some rows need. Both are by the row's name."""
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name != "__main__"]
    modules = [importlib.import_module(f"benchmarks.{name}") for name in names]
    return {name: work for module in modules for name, work in getattr(module, table, {}).items()}


def run_here(measure):
    with tempfile.TemporaryDirectory(prefix="gpupool-bench-") as scratch:
        leave_network()
        hear_ctrl_c()
        use_scratch_settings(scratch)
        folder = Path(scratch, "project")
        folder.mkdir()
        os.chdir(folder)
        try:
            rows = measure(folder)
        finally:
            kill_under(scratch)
    for row in rows:
        print(f"| {row.work} | {row.figure} | {row.target} | {VERDICTS[row.met]} |", flush=True)
    return any(row.met is False for row in rows)


def run_apart(name):
    """What its jobs say is shown only if the row fails."""
    with tempfile.TemporaryFile("w+", errors="replace") as said:
        if code := subprocess.call([sys.executable, "-m", "benchmarks", name], stderr=said):
            said.seek(0)
            print(*said.readlines()[-40:], sep="", end="", file=sys.stderr)
    return abs(code)


def main(names):
    rows = declared("ROWS")
    if unknown := [name for name in names if name not in rows]:
        return f"No row is called {', '.join(unknown)}. There are: {', '.join(rows)}."
    if len(names) == 1:
        if install := declared("INSTALLS").get(names[0]):
            install()
        return int(run_here(rows[names[0]]))
    print("| Work | Measured | Target | |\n|---|---|---|---|", flush=True)
    return max([run_apart(name) for name in names or rows])


sys.exit(main(sys.argv[1:]))
