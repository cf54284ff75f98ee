"""The command line. A command imports what it needs when it runs, since importing is most of a short one's time."""

from __future__ import annotations

import gc
import io
import sys

import click

import gpupool
from gpupool.cli.parsing import Group
from gpupool.util.proxy import exempt_loopback
from gpupool.util.terminal import say

# In the order of `--help`.
_COMMANDS = [
    *("stacks.init", "stacks.plan", "stacks.up", "status.status", "events.events", "stacks.extend", "stacks.down"),
    *("sweep.stacks", "run.run", "run.rerun", "listing.jobs", "jobs.logs", "jobs.dump", "jobs.cancel", "jobs.fetch"),
    *("jobs.dismiss", "jobs.report", "shell.shell", "nodes.ssh", "nodes.ssh_config", "nodes.forward", "nodes.notebook"),
    *("catalog.gpus", "catalog.schema", "doctor.doctor", "check.check", "sweep.sweep", "stacks.pulumi"),
    *("images.image", "volumes.volume"),
]
_HELP = "GPU clusters as code. STACK is a definition's path, the name of one under stacks/, or an id."
_with_version = click.version_option(gpupool.__version__, message="gpupool %(version)s", help="Show the version.")
app = _with_version(Group("gpupool", _HELP, _COMMANDS))


def _log_failure() -> None:
    # Imported here, as `--help` is to be quick.
    from gpupool.util.log import ROOT

    ROOT.info("The command failed.", exc_info=True)


def main() -> None:
    """Run the command that the arguments name, and turn gpupool's errors into a line and an exit code."""
    exempt_loopback()
    # Imports make no garbage, and looking for it among them takes a tenth of a short command's time.
    gc.set_threshold(50_000)
    # What it prints holds users' text, and is often a file: a Dockerfile, a log, JSON. None may depend on the locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        app(prog_name="gpupool")
    except gpupool.GpuPoolError as error:
        _log_failure()
        say(str(error))
        sys.exit(2 if isinstance(error, gpupool.SpecError) else 1)
    except OSError as error:
        if not error.filename:
            raise
        _log_failure()
        say(f"Cannot use {error.filename}: {error.strerror}. Mend that, or choose another path.")
        sys.exit(1)
    finally:
        gc.freeze()  # collecting garbage at the exit takes a fifth of a short command's time
