"""What a node's agent tells a job's supervisor, and the supervisor its ranks."""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpupool.node.logging_setup import LoggingSetup
    from gpupool.node.wire import Message

PROGRAM = str(Path(__file__).parents[3])
LAUNCH_PROTOCOL = 3
"""A client and the nodes must agree on it to start a job. Following and fetching jobs work across it."""
REPORT = 3
STACK_SIGNAL = signal.SIGVTALRM


def python_command(executable: str, module: str, *arguments: str, function: str = "main") -> list[str]:
    """Calls a function of this package in a new interpreter. Its arguments are `sys.argv[2:]`."""
    code = f"import sys; sys.path[0] = sys.argv[1]; from gpupool.node.job.{module} import {function}; {function}()"
    return [executable, "-c", code, PROGRAM, *arguments]


def was_killed(report: Message) -> bool:
    """Whether a rank's report says that a signal ended it, or the program that it ran."""
    return report.get("exit_code", 0) > 128


@dataclass
class Plan:
    job: str
    launcher: str
    """`elastic`, `ray` or `plain`."""
    target: list[str] | None
    """A command line. None runs the pickled call."""
    python: str | None
    cold: bool
    """Ranks start with nothing imported."""
    node_rank: int
    ranks: list[int]
    hosts: list[str]
    slots: int
    devices: list[int | str]
    tracks_in_output: bool
    folder: str
    scratch: str
    cwd: str
    path: list[str]
    env: dict[str, str]
    token: str
    """A secret of this attempt, which only its nodes know."""
    fraction: float
    """How much of the node's slots the job has."""
    script: str | None
    """The caller's main script, for a pickled call."""
    logging: LoggingSetup | None
    starts_ray_itself: bool
    """Its code calls `ray.init`."""
    port: int = 0

    @property
    def local_ranks(self) -> int:
        return self.ranks[self.node_rank]

    @property
    def first_rank(self) -> int:
        return sum(self.ranks[: self.node_rank])

    def pipe(self, local: int, stream: int) -> str:
        return f"{self.scratch}/{local}.{stream}"

    def stack_file(self, local: int) -> Path:
        return Path(self.scratch, f"{local}.stack")

    def report(self, local: int, report: dict[str, Any]) -> None:
        with open(self.pipe(local, REPORT), "w") as pipe:
            pipe.write(f"\n{json.dumps(report)}\n")

    def enter(self) -> None:
        """Give this process the job's variables and folder."""
        os.environ.update(self.env)
        os.chdir(self.cwd)
        os.environ["PWD"] = self.cwd

    def expose_code(self) -> None:
        """Make the user's modules importable, here and in child processes. Only a rank does this."""
        sys.path[:1] = self.path
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*self.path, os.environ.get("PYTHONPATH")]))
        importlib.invalidate_caches()
        # A module of the project hides a preloaded one of its name, as it would in a new interpreter.
        for folder in filter(os.path.isdir, self.path[:-1]):
            for name in {entry.removesuffix(".py") for entry in os.listdir(folder)} & sys.modules.keys():
                hides = os.path.isfile(f"{folder}/{name}.py") or os.path.isfile(f"{folder}/{name}/__init__.py")
                if hides and name not in sys.stdlib_module_names and name not in ("gpupool", "__main__"):
                    for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                        del sys.modules[loaded]
