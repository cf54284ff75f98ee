"""The launch plan: what a node's agent tells a job's supervisor, and the supervisor its ranks."""

from __future__ import annotations

import importlib
import json
import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpupool.protocol import codec
from gpupool.protocol.nodes import Device
from gpupool.protocol.parts import Done, Failed, RankStarted
from gpupool.protocol.request import Launcher, LoggingSetup
from gpupool.protocol.wire import Message

PROGRAM = str(Path(__file__).parents[3])
REPORT = 3
"""The number of a rank's pipe for reports, after those of its standard streams."""
STARTUP = str(Path(__file__).with_name("startup"))
READ_BY_RAYLET = ("CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "no_proxy", "NO_PROXY", "no_grpc_proxy")
"""Variables that cannot be handed to a Ray node once it runs."""


def python_command(executable: str, module: str, *arguments: str, function: str = "main") -> list[str]:
    """The command that calls a function of this package in a new interpreter. Its arguments are `sys.argv[2:]`."""
    code = f"import sys; sys.path[0] = sys.argv[1]; from gpupool.node.job.{module} import {function}; {function}()"
    return [executable, "-c", code, PROGRAM, *arguments]


def write_report(path: str, report: Message) -> None:
    """Write to a rank's pipe for reports."""
    with open(path, "wb") as pipe:
        pipe.write(b"\n" + codec.to_json(report) + b"\n")


@dataclass(frozen=True)
class RayShape:
    """All of a job that its Ray node is started with. A spare node fits a job whose shape is equal."""

    hosts: list[str]
    node_rank: int
    slots: int
    devices: list[Device]
    fraction: float
    node_cpus: int
    variables: dict[str, str]
    """The job's values of `READ_BY_RAYLET`. Ray's own variables come with the warm process."""


@dataclass(frozen=True)
class SparePlan(Message):
    """All that is needed to start one node of a Ray cluster that has no job yet."""

    op = "spare"
    shape: RayShape
    folder: str
    port: int
    token: str = field(repr=False)

    @property
    def log(self) -> Path:
        """The file that holds what is printed while it starts."""
        return Path(self.folder, "start.log")


@dataclass
class LaunchPlan(Message):
    """All that is needed to start one node's ranks of a job."""

    op = "launch"
    job: str
    launcher: Launcher
    command: list[str] | None
    """A command line. None runs the pickled call."""
    python: str | None
    cold: bool
    """Ranks start with nothing imported."""
    node_rank: int
    ranks: list[int]
    hosts: list[str]
    slots: int
    devices: list[Device]
    folder: str
    scratch: str
    cwd: str
    path: list[str]
    env: dict[str, str] = field(repr=False)
    token: str = field(repr=False)
    """A secret of this attempt, which only its nodes know."""
    fraction: float
    """How much of the node's slots the job has."""
    node_cpus: int
    script: str | None
    """The caller's main script, for a pickled call."""
    logging: LoggingSetup | None
    starts_ray_itself: bool
    """Its code calls `ray.init`."""
    rank_variables: dict[str, str] = field(default_factory=dict)
    """As in `NodeSettings`."""
    sigterm_is_notice: bool = False
    """A scheduler may send it to all of the node's processes at once, some seconds before it kills them."""
    trusts_network: bool = True
    port: int = 0

    def encode(self) -> str:
        """The plan as text for a new interpreter, without its secrets. That inherits the job's variables."""
        return codec.to_json(replace(self, env={}, token="")).decode()

    @classmethod
    def decode(cls, text: str) -> LaunchPlan:
        """Read what `encode` wrote."""
        return codec.decode(cls, json.loads(text))

    @property
    def local_ranks(self) -> int:
        """The number of ranks on this node."""
        return self.ranks[self.node_rank]

    @property
    def first_rank(self) -> int:
        """The global rank of this node's local rank 0."""
        return sum(self.ranks[: self.node_rank])

    @property
    def ray_shape(self) -> RayShape:
        """The shape of its Ray node, if it is a Ray job."""
        variables = {name: self.env[name] for name in READ_BY_RAYLET if name in self.env}
        return RayShape(self.hosts, self.node_rank, self.slots, self.devices, self.fraction, self.node_cpus, variables)

    @property
    def elastic_log(self) -> Path:
        """The file that holds what torch's elastic agent prints."""
        return Path(self.scratch, "elastic.log")

    @property
    def remarks_pipe(self) -> str:
        """The path of the pipe that `remark` writes to."""
        return f"{self.scratch}/remarks"

    def pipe(self, local: int, stream: int) -> str:
        """The path of a rank's pipe to the supervisor."""
        return f"{self.scratch}/{local}.{stream}"

    def rank_prefix(self, local: int) -> str:
        """The start of the paths of the files that a rank's `instruments` write."""
        return f"{self.scratch}/{local}"

    def report(self, local: int, report: RankStarted | Done | Failed) -> None:
        """Tell the supervisor that a rank has started, or how it ended."""
        write_report(self.pipe(local, REPORT), report)

    def remark(self, text: str) -> None:
        """Put a line of gpupool's own in the job's log, while torch or Ray is being started."""
        with open(self.remarks_pipe, "w", encoding="utf-8") as pipe:
            pipe.write(text)

    def enter(self) -> None:
        """Give this process the job's variables and folder."""
        os.environ.update(self.env)
        os.chdir(self.cwd)
        os.environ["PWD"] = self.cwd

    def expose_code(self) -> None:
        """Make the user's modules importable, here and in child processes. Only a rank or a shell does this."""
        sys.path[:1] = self.path
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*self.path, STARTUP, os.environ.get("PYTHONPATH")]))
        importlib.invalidate_caches()
        # The last entry is gpupool's own.
        for folder in filter(os.path.isdir, self.path[:-1]):
            _unload_hidden_modules(folder)


def _unload_hidden_modules(folder: str) -> None:
    """Let the modules in `folder` hide preloaded ones of their names, as they would in a new interpreter."""
    names = {entry.removesuffix(".py") for entry in os.listdir(folder)}
    for name in names & sys.modules.keys():
        if name in sys.stdlib_module_names or name in ("gpupool", "__main__"):
            continue
        if os.path.isfile(f"{folder}/{name}.py") or os.path.isfile(f"{folder}/{name}/__init__.py"):
            for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[loaded]
