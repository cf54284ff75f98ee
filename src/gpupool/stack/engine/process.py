"""Starts the engine's process, and ends it gently at Ctrl-C."""

from __future__ import annotations

import logging
import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gpupool.errors import ProvisionError
from gpupool.stack.engine import backend
from gpupool.stack.engine.install import find_engine
from gpupool.stack.engine.project import PulumiProject
from gpupool.util.terminal import say

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineProcess:
    """Runs the engine in a project's folder, with gpupool's environment for one stack."""

    project: PulumiProject
    stack: str
    env: Mapping[str, str]

    def run(self, arguments: Sequence[str], variables: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
        """Run a short command, which changes no resource."""
        for _ in range(3):
            with self._start(arguments, variables, own_session=False) as process:
                output, errors = process.communicate()
            # A reader can meet a file that another engine is in the middle of writing.
            if not errors.strip().endswith(": EOF"):
                break
            log.debug("The engine met a half-written file: %s", errors.strip())
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)

    def run_update(
        self, arguments: Sequence[str], variables: Mapping[str, str], on_start: Callable[[int], None]
    ) -> subprocess.CompletedProcess[str]:
        """Run an update. At Ctrl-C the engine finishes the steps that it has begun, so that it loses none.

        It gets a session of its own. So the terminal's Ctrl-C reaches no plugin, and after a crash the process id that
        `on_start` was given finds all that is left.
        """
        with self._start(arguments, variables, own_session=True) as process:
            try:
                on_start(process.pid)
                output, errors = process.communicate()
            except KeyboardInterrupt:
                _wind_down(process)
                raise
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)

    def _start(
        self, arguments: Sequence[str], variables: Mapping[str, str], own_session: bool
    ) -> subprocess.Popen[str]:
        backend.prepare(self.project, self.stack, self.env)
        log.debug("Running pulumi %s in %s", shlex.join(arguments), self.project.folder)
        return subprocess.Popen(
            [find_engine(), *arguments, "--non-interactive", "--color=never"],
            cwd=self.project.folder,
            env={**self.env, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=own_session,
        )


def engine_failure(errors: str) -> ProvisionError:
    """Make the error for a command that failed, from what it wrote to standard error."""
    said = errors.strip().removeprefix("error: ")
    remedy = " Set PULUMI_CONFIG_PASSPHRASE to the stack's." if "incorrect passphrase" in said else ""
    return ProvisionError(f"Pulumi failed: {said}{remedy}")


def _wind_down(process: subprocess.Popen[str]) -> None:
    say("Letting the engine finish its current steps. Ctrl-C again stops it now; the next up or down tidies up.")
    try:
        process.send_signal(signal.SIGINT)
        process.communicate()
    except KeyboardInterrupt:
        log.warning("Killing the engine, process %d, at the second Ctrl-C", process.pid)
        os.killpg(process.pid, signal.SIGKILL)
