"""A job's request: all that its nodes need to know of it. The head stores it as `request.json`."""

from __future__ import annotations

from dataclasses import field
from typing import Literal

from gpupool.protocol.codec import StrEnum, stored_as
from gpupool.protocol.recipe import Recipe
from gpupool.protocol.stored import Place
from gpupool.util.frozen import frozen

REQUEST_FORMAT = 1


class JobKind(StrEnum):
    """How many processes run the user's code, and how they are joined."""

    DISTRIBUTED = "distributed"
    """One rank for each slot."""
    RAY = "ray"
    """One driver, on a Ray cluster of its own."""
    FUNCTION = "function"
    """One process."""
    SERVICE = "service"
    """One process that serves until it is cancelled."""
    WORKERS = "workers"
    """One such process on each node."""

    @property
    def is_service(self) -> bool:
        """Whether it has no result, and does not keep its pool from going idle."""
        return self in (JobKind.SERVICE, JobKind.WORKERS)

    @property
    def is_one_process(self) -> bool:
        """Whether it runs on one node, whatever the pool has."""
        return self in (JobKind.FUNCTION, JobKind.SERVICE)


class Launcher(StrEnum):
    """What starts a job's ranks on a node."""

    ELASTIC = "elastic"
    RAY = "ray"
    PLAIN = "plain"
    """The supervisor itself."""


class SlotKind(StrEnum):
    """What the queue hands out. A node has a slot for each of its GPUs, and one for each CPU."""

    GPU = "gpu"
    CPU = "cpu"


@frozen()
class Shape:
    """The slots that a job takes."""

    slot: SlotKind
    count: int
    nodes: int | None
    """None is as few as hold them."""


@frozen()
class ConsoleHandler:
    """A logging handler of the caller's, as one that writes to the rank's log."""

    stdout: bool
    level: int
    format: str | None
    date_format: str | None
    style: Literal["%", "{", "$"]


@frozen()
class LoggerSetup:
    """One of the caller's loggers."""

    level: int
    propagate: bool
    consoles: list[ConsoleHandler]


@frozen()
class LoggingSetup:
    """The caller's logging levels and formats, for a function's ranks."""

    loggers: dict[str, LoggerSetup]
    """By name. The root's is empty."""
    disabled_up_to: int
    level_names: list[tuple[int, str]]


class SourceKind(StrEnum):
    """How a source of data is read."""

    FILES = "files"
    """Plain objects, which the job only reads."""
    VOLUME = "volume"
    """Plain objects, to which the job's changes go back."""
    PATH = "path"
    """A volume's folder that every node sees, and uses as it is."""
    JOB = "job"
    """Another job's output."""
    UPLOAD = "upload"
    """A folder of the caller's, which a listing in the store names."""


@frozen()
class DataSource:
    """What a job finds at one path of its working folder."""

    path: str
    label: str
    """The source as the user wrote it."""
    kind: SourceKind
    place: Place
    name: str = ""
    """The file or the folder in the source. Empty is all of it."""
    job: str | None = None
    listing: str | None = None
    """The key of an upload's listing."""

    @property
    def is_callers_folder(self) -> bool:
        """Whether it is a folder of the caller's that a node on the same machine reads where it lies."""
        return self.kind is SourceKind.FILES and not (self.place.scheme or self.label.startswith("volume:"))

    @property
    def pinned_label(self) -> str:
        """The label, with a job's id in place of a name that may come to mean another job."""
        return f"job:{self.job}/{self.name}".rstrip("/") if self.job else self.label


@frozen(kw_only=True)
class JobPolicy:
    """The job options that reach the nodes as they are. Each has the name that it has in `Options`."""

    timeout: float | None = None
    hang_timeout: float | None = None
    retries: int = 0
    retry_on_error: bool = False
    shared: bool | None = None
    pdb: bool = False


@frozen(kw_only=True)
class JobRequest(JobPolicy):
    """What to run, where, and in which environment. It holds no secret. A new field needs a default."""

    format: int = REQUEST_FORMAT
    name: str
    """Of its function or its program. The job's own is in its record."""
    kind: JobKind
    launcher: Launcher

    slot: SlotKind
    count: int
    nodes: int | None

    command: list[str] | None = field(metadata=stored_as("target"))
    """None runs the pickled call in the job's folder."""
    python: str | None
    """The version that pickled the call."""
    script: str | None = None
    """The caller's main script, or the one that the command names."""
    snapshot: str | None
    """The digest of the job's files. With none it runs in place: in the caller's own folder, on the same machine."""
    project: str = ""
    """Jobs with the same value reuse each other's working folders."""
    cwd: str
    path: list[str]
    """The start of `sys.path`. These, `cwd` and `script` are names in the snapshot, if there is one."""

    data: list[DataSource] = field(default_factory=list)
    """Their paths start at `cwd`."""

    environment: Recipe
    env: dict[str, str]
    node_env: dict[str, dict[str, str]] = field(default_factory=dict)
    """Further variables for each node, by its name."""
    preload: list[str]
    """The libraries that the warm process imports. With none, each rank is a new interpreter."""
    logging: LoggingSetup | None = None
    starts_ray_itself: bool = False
    """Its code calls `ray.init`."""
    has_terminal: bool = False
    """Its caller waits for it at a terminal, so it may stop in the debugger."""

    has_secrets: bool = False
    has_build_secrets: bool = True
    """A stored request that does not say may have had some."""
    secrets_key: str | None = None
    """Where its head has put both kinds in a cloud's secret store."""
    masked: list[str] = field(default_factory=list)
    """The names of the secrets to take out of its log and errors."""

    @property
    def shape(self) -> Shape:
        """The slots that it takes."""
        return Shape(self.slot, self.count, self.nodes)

    @property
    def runs_in_place(self) -> bool:
        """Whether it runs in its caller's own folder. Such a job may use the GPUs that its caller is using."""
        return not self.snapshot

    @property
    def awaited_jobs(self) -> list[str]:
        """The jobs whose output it reads."""
        return [source.job for source in self.data if source.job]

    def ranks_for(self, slots: int) -> int:
        """How many ranks run on that many of its slots."""
        return slots if self.kind is JobKind.DISTRIBUTED else 1


@frozen()
class JobSecrets:
    """A job's variables that are written to no disk and no bucket."""

    job: dict[str, str] = field(repr=False)
    """For its ranks."""
    build: dict[str, str] | None = field(repr=False)
    """For building its environment. None if there were some, and a restart has lost them."""
    buckets: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)
    """The caller's keys for its data's buckets, by scheme. Only nodes on the caller's own machine get any."""
