"""Fits Pulumi's Automation API to gpupool. All that relies on how the SDK works inside is here.

Each override says what the SDK cannot do. They hold from the oldest SDK that pyproject.toml allows.
"""

from __future__ import annotations

import json
import subprocess
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

from pulumi import automation
from pulumi.automation._stack import StackInitMode
from pulumi.automation.errors import create_command_error

from gpupool.stack.engine.install import OLDEST_ENGINE

RunEngine = Callable[[list[str], Mapping[str, str]], subprocess.CompletedProcess[str]]
"""Runs the engine with these arguments and further variables."""


def open_stack(name: str, folder: str, run: RunEngine, flags: Sequence[str] = ()) -> automation.Stack:
    """Make the SDK's handle on a stack, which runs nothing yet.

    `flags` are for what the oldest SDK has no parameter for, and go on each command of this handle.
    """
    workspace = _Workspace(work_dir=folder, pulumi_command=_Command(run, flags))
    # `Stack.select` would make the base class.
    return _Stack(name, workspace, StackInitMode.SELECT)


def select(stack: automation.Stack) -> None:
    """Make a stack the project's selected one, which opening it does not."""
    automation.LocalWorkspace.select_stack(stack.workspace, stack.name)  # type: ignore[arg-type]


def stderr_of(error: automation.CommandError) -> str:
    """Return what a failed command wrote to standard error. The SDK keeps it only inside its message."""
    return str(error).rpartition("\n stderr: ")[2]


class _Command(automation.PulumiCommand):
    """Runs the SDK's command lines through gpupool's `EngineProcess`.

    The SDK's own cannot give the engine a session, tell its process id, pass Ctrl-C on, or unset a variable.
    """

    def __init__(self, run: RunEngine, flags: Sequence[str]) -> None:
        # The base would run `pulumi version`, which takes as long as most commands.
        self._run_engine = run
        self._flags = flags

    def run(
        self, args: list[str], cwd: str, additional_env: Mapping[str, str], *_: object, **__: object
    ) -> automation.CommandResult:
        """Run one command, and raise the SDK's own error if it fails."""
        try:
            done = self._run_engine([*args, *self._flags], additional_env)
        finally:
            _end_event_log(args)
        result = automation.CommandResult(done.stdout, done.stderr, done.returncode)
        if done.returncode:
            raise create_command_error(result)
        return result


def _end_event_log(arguments: list[str]) -> None:
    """Write the event that ends the SDK's reader. An engine that fails early or is killed writes none.

    The SDK would then wait 5 s, and the oldest leaves a thread that keeps Python from exiting.
    """
    if "--event-log" in arguments:
        with open(arguments[arguments.index("--event-log") + 1], "a", encoding="utf-8") as events:
            print(json.dumps({"cancelEvent": {}}), file=events)


class _Workspace(automation.LocalWorkspace):
    """A workspace that runs no command unasked."""

    @property
    def pulumi_version(self) -> str:  # type: ignore[override]
        """The version whose features the SDK may use. With this one, every engine sends its events through a file."""
        return OLDEST_ENGINE

    def select_stack(self, stack_name: str) -> None:
        """Do nothing. The SDK selects each stack that it opens, which would change the user's default stack."""


class _Stack(automation.Stack):
    """A stack whose updates run the engine once.

    After each the SDK runs it up to three more times, for outputs and a summary that gpupool does not read.
    """

    def outputs(self) -> automation.OutputMap:
        """Return none. gpupool reads the state, which has the inventory after a failed update too."""
        return {}

    def info(self, show_secrets: bool = True) -> automation.UpdateSummary:
        """Return a blank summary, since the SDK insists on one. gpupool reads the events."""
        return automation.UpdateSummary("", datetime.min, "", {}, {}, "")
