"""Runs the engine on one stack."""

from __future__ import annotations

import functools
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpupool.clouds.contract import Landing
from gpupool.clouds.retirement import LET_HOSTS_GO
from gpupool.errors import ProvisionError, SpecError
from gpupool.node.files import read_json
from gpupool.stack import backend
from gpupool.stack.install import find_engine
from gpupool.stack.outcome import Outcome
from gpupool.stack.project import HANDOVER, Project
from gpupool.stack.state import State
from gpupool.terminal import say


class Engine:
    def __init__(self, project: Project, stack: str) -> None:
        self.project, self.stack = project, stack
        self.on_start: Callable[[int], None] = lambda pid: None
        self.lets_hosts_go = False
        """Whether an update may drop a host that it cannot reach."""

    @functools.cached_property
    def env(self) -> dict[str, str]:
        return backend.engine_environment(self.project, self.stack)

    def _start(self, arguments: Sequence[str], variables: dict[str, str], **streams: Any) -> subprocess.Popen[str]:
        backend.prepare(self.project, self.stack, self.env)
        return subprocess.Popen(
            [find_engine(), *arguments, "--non-interactive", "--color=never", f"--stack={self.stack}"],
            cwd=self.project.folder,
            env={**self.env, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            errors="replace",
            **streams,
        )

    def call(self, *arguments: str) -> str:
        for _ in range(3):
            with self._start(arguments, {}, stderr=subprocess.PIPE) as process:
                output, errors = process.communicate()
            # A reader can meet a file that another engine is in the middle of writing.
            if not errors.strip().endswith(": EOF"):
                break
        if process.returncode:
            said = errors.strip().removeprefix("error: ")
            remedy = " Set PULUMI_CONFIG_PASSPHRASE to the stack's." if "incorrect passphrase" in said else ""
            raise ProvisionError(f"Pulumi failed: {said}{remedy}")
        return output

    def state(self, secrets: bool = False) -> State | None:
        """None if there is no such stack."""
        try:
            exported = json.loads(self.call("stack", "export", *["--show-secrets"] * secrets))
            return State(exported["deployment"] or {})
        except ProvisionError as error:
            if "no stack named" not in str(error):
                raise
            return None

    def create(self) -> None:
        self.call("stack", "init", "--no-select")

    def run(self, *arguments: str, handover: dict[str, Any] | None = None) -> Outcome:
        """An update. At Ctrl-C the engine finishes the steps that it has begun, so that it loses none."""
        outcome = Outcome()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "given.json").write_text(json.dumps(handover))
            variables = {"PULUMI_ENABLE_STREAMING_JSON_PREVIEW": "true", **({HANDOVER: folder} if handover else {})}
            variables[LET_HOSTS_GO] = "1" if self.lets_hosts_go else ""
            apart = {"stderr": subprocess.STDOUT, "start_new_session": True}
            with self._start([*arguments, "--json"], variables, **apart) as process:
                try:
                    self.on_start(process.pid)
                    for line in process.stdout or ():
                        outcome.take(line, progress=arguments[0] != "preview")
                except KeyboardInterrupt:
                    _wind_down(process)
                    raise
            if refusal := read_json(Path(folder, "refusal.json")):
                raise (SpecError if refusal["spec"] else ProvisionError)(refusal["text"])
            outcome.landings = {
                group: Landing(**each) for group, each in read_json(Path(folder, "landings.json"), {}).items()
            }
        outcome.ok = process.returncode == 0
        return outcome


def _wind_down(process: subprocess.Popen[str]) -> None:
    say("Letting the engine finish its current steps. Ctrl-C again stops it now; the next up or down tidies up.")
    try:
        process.send_signal(signal.SIGINT)
        process.communicate()
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGKILL)
