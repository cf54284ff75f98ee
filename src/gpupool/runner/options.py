"""A job's options: what a caller may write, and the checked value that travels from there to the runner.

To add an option, give it a line in `JobOptions` and a field in `Options`. The docstrings of the decorators, the API
reference and the flags of `gpupool run` are all made from that field.

Nodes import this module when they unpickle a decorated function, so it needs only the standard library.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar

from gpupool.errors import SpecError, argument, suggest
from gpupool.runner.data_notation import checked_data, data_from_flags
from gpupool.util.units import NEVER, parse_duration

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from gpupool.compute import Compute
    from gpupool.runner.jobs.job import Job
    from gpupool.runner.runner import Runner
    from gpupool.spec.arguments import DurationLike, ImageLike, PathLike
    from gpupool.stack.stack import Stack

F = TypeVar("F", bound=Callable[..., object])

LONGEST_NAME = 200


class JobOptions(TypedDict, total=False):
    """The type of the keyword arguments that describe a job. None stands for an option's default."""

    name: str | None
    gpus: int | None
    nodes: int | None
    gpu_type: str | None
    pool: str | None
    region: str | None
    stack: Stack | Runner | PathLike | None
    remote: bool | None
    cloud: str | None
    vm_type: str | None
    compute: Compute | None
    keepalive: DurationLike | None
    image: ImageLike | None
    software: ImageLike | None
    env: Mapping[str, object] | None
    secrets: Iterable[str] | str | None
    include: Iterable[PathLike] | PathLike | None
    data: Mapping[str, PathLike | Job[object]] | None
    shared: bool | None
    timeout: DurationLike | None
    hang_timeout: DurationLike | None
    retries: int | None
    retry_on_error: bool | None
    torch: bool | None
    warm: bool | None
    reuse: bool | None
    mlflow: bool | None
    pdb: bool | None


class Flag(NamedTuple):
    """How `gpupool run` spells an option."""

    spelling: str
    type: type
    """int, str, bool, or `list[str]` for a flag that may be repeated."""
    metavar: str | None = None
    help: str | None = None
    """Default: the option's own explanation."""
    convert: Callable[[Any], object] | None = None
    """Turns the flag's value into the option's."""


class OptionInfo(NamedTuple):
    """An option's default, explanation, check and flag."""

    default: object
    help: str
    check: Callable[[Any], object] | None
    """Returns the value to keep. It raises a ValueError that reads like "is not a duration"."""
    flag: Flag | None


def _option(default: object, help: str, check: Callable[[Any], object] | None = None, flag: Flag | None = None) -> Any:
    metadata = {"info": OptionInfo(default, help, check, flag)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def _at_least(least: int) -> Callable[[object], int]:
    def check(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ValueError(f"should be a whole number, {least} or more")
        return value

    return check


def _switch(value: object) -> bool:
    if value not in (True, False):
        raise ValueError("should be True or False")
    return bool(value)


def _name(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("should be one name, in quotes")
    return value


def _job_name(value: object) -> str:
    name = _name(value).strip()
    if not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise ValueError(f"should be 1 to {LONGEST_NAME} characters on one line")
    return name


def _gpu_type(value: str) -> str:
    from gpupool.catalog.gpus import canonical_gpu

    return canonical_gpu(value)


def _time_limit(value: object) -> float | None:
    seconds = parse_duration(value)
    return None if seconds == NEVER else seconds


def _paths(value: Iterable[PathLike] | PathLike) -> tuple[str, ...]:
    paths = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    try:
        return tuple(os.fspath(path) for path in paths)
    except TypeError:
        raise ValueError("should be a path or a pattern, or a list of them") from None


# The checks of `env` and `secrets` raise SpecError themselves, since the usual message would show the value.
_ENV_OR_SECRETS = "env maps names to values, and secrets lists names, as in secrets=['HF_TOKEN']."


def _check_variable(name: object, value: object = "") -> None:
    if not re.fullmatch(r"[A-Za-z_]\w*", str(name)) or "\0" in str(value):
        shown = str(name).partition("=")[0]
        raise SpecError(f"{shown!r} cannot be set. Name variables with letters, digits and _ alone.")


def _variables(value: object) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise SpecError(_ENV_OR_SECRETS)
    for name, content in value.items():
        _check_variable(name, content)
    return value


def _variable_names(value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise SpecError(_ENV_OR_SECRETS)
    names = (value,) if isinstance(value, str) else tuple(value)
    for name in names:
        _check_variable(name)
    return names


def _assignments(words: list[str]) -> dict[str, str]:
    variables = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise SpecError(f"--env {name} has no value. Write NAME=VALUE, or pass yours on with --secret.")
        variables[name] = value
    return variables


@dataclasses.dataclass(frozen=True)
class Options:
    """A job's options, checked and with their shorthands expanded. Durations are in seconds."""

    name: str | None = _option(
        None,
        "What to call the job. Any command takes it in place of the id. Default: its function's or program's name.",
        _job_name,
        Flag("--name", str, "NAME"),
    )
    gpus: int | None = _option(
        None,
        "How many GPUs the job gets; 0 takes a CPU. Default: the pool's free GPUs, or one for a function.",
        _at_least(0),
        Flag("--gpus", int),
    )
    nodes: int | None = _option(
        None,
        "Spread the GPUs over exactly this many nodes. Default: as few as hold them.",
        _at_least(1),
        Flag("--nodes", int),
    )
    gpu_type: str | None = _option(
        None, "Choose a pool with this type of GPU, such as h100.", _gpu_type, Flag("--gpu-type", str)
    )
    pool: str | None = _option(
        None,
        "A pool's name or reservation. Default: GPUPOOL_POOL_ID, else the first pool that fits.",
        _name,
        Flag("--pool", str),
    )
    region: str | None = _option(None, "Choose nodes in this region or city, such as us-east-2 or iad.", _name)
    stack: Stack | Runner | PathLike | None = _option(
        None, "A stack's name or path, a Stack or a Runner. Default: the enclosing `with`, else GPUPOOL_STACK."
    )
    remote: bool | None = _option(
        None, "True demands a stack, and False runs on this machine. Default: a stack if one is found.", _switch
    )
    cloud: str | None = _option(None, "Make a temporary stack on this cloud, unless `stack` is given.", _name)
    vm_type: str | None = _option(None, "Make a temporary stack of this machine type, such as g4dn.xlarge.", _name)
    compute: Compute | None = _option(None, "Make a temporary stack with the machines of this Compute.")
    keepalive: float = _option(
        300.0, "How long a temporary stack's idle nodes stay up, as in 90s or 1h. Default: 5m.", parse_duration
    )
    image: ImageLike | None = _option(
        None,
        "The environment: an ImageSpec or its fields, a file, or a saved name. Default: the pool's.",
        flag=Flag("--image", str, help="An image's file or name. Default: the pool's."),
    )
    software: ImageLike | None = _option(None, "Another name for `image`, for code that is ported from Coiled.")
    env: Mapping[str, object] = _option(
        {},
        "Environment variables to set. They are stored with the job, so use `secrets` for credentials.",
        _variables,
        Flag("--env", list[str], "NAME=VALUE", "Set a variable.", _assignments),
    )
    secrets: Sequence[str] = _option(
        (),
        "Names of your own variables to pass on. They stay in memory, and are masked in logs.",
        _variable_names,
        Flag("--secret", list[str], "NAME", "Pass a variable on, in memory only."),
    )
    include: Sequence[str] = _option(
        (), "Paths or patterns of files to send though git ignores them.", _paths, Flag("--include", list[str], "PATH")
    )
    data: Mapping[str, str] = _option(
        {},
        "Maps paths in the working folder to sources: volume:NAME, a Job or job:ID, s3:// or gs://, a local path.",
        checked_data,
        Flag(
            "--data",
            list[str],
            "PATH=SOURCE",
            "Put a volume:, job:, s3://, gs:// or local path there.",
            data_from_flags,
        ),
    )
    shared: bool | None = _option(
        None,
        "Give all nodes one working folder and one output folder. Default: if `storage_path()` needs that.",
        _switch,
        Flag("--shared/--no-shared", bool),
    )
    timeout: float | None = _option(
        None,
        "End the job this long after its ranks start, as in 90s or 2h. Default: never.",
        _time_limit,
        Flag("--timeout", str, "TIME"),
    )
    hang_timeout: float | None = _option(
        None,
        "End an attempt in which no rank finishes a collective, prints or writes a file this long. Default: only warn.",
        _time_limit,
        Flag("--hang-timeout", str, "TIME"),
    )
    retries: int | None = _option(
        None,
        "How often to rerun it after a lost node, bad GPU, hang or notice. Default: 0, or 3 if the pool sizes itself.",
        _at_least(0),
        Flag("--retries", int),
    )
    retry_on_error: bool = _option(
        False, "Use the retries after the job's own failure too.", _switch, Flag("--retry-on-error", bool)
    )
    torch: bool = _option(True, "False starts the ranks with torchrun's variables, but without torch.", _switch)
    warm: bool = _option(
        True,
        "False starts each rank in a new interpreter, with nothing imported ahead.",
        _switch,
        Flag("--cold", bool, help="Import nothing ahead of the script.", convert=lambda cold: not cold),
    )
    reuse: bool = _option(
        False, "Have `map` run all of a slot's items in one process, so that a cached model loads once.", _switch
    )
    mlflow: bool | None = _option(
        None,
        "Whether to make one MLflow run that all ranks join. Default: if the job's code imports mlflow.",
        _switch,
        Flag("--mlflow/--no-mlflow", bool),
    )
    pdb: bool = _option(
        False, "Open pdb where a rank raises, in the terminal that waits for the job.", _switch, Flag("--pdb", bool)
    )

    def __post_init__(self) -> None:
        for name, info in OPTIONS.items():
            value = getattr(self, name)
            if value is None:
                value = info.default
            elif info.check and value is not info.default:
                with argument(f"{name}={value!r}"):
                    value = info.check(value)
            object.__setattr__(self, name, value)

    def __setstate__(self, state: dict[str, object]) -> None:
        # A stored call or result lacks the options that were added after it was pickled.
        vars(self).update({name: info.default for name, info in OPTIONS.items()} | state)

    @property
    def makes_a_stack(self) -> bool:
        """Whether they describe machines, for a temporary stack."""
        return bool(self.cloud or self.vm_type or self.compute)

    def refuse_reuse(self) -> None:
        """Raise SpecError if `reuse` is set. It is for callers that run anything but a map of a plain function."""
        if self.reuse:
            raise SpecError(
                "reuse=True is only for the `map` of a @gp.function, since every other job gets new processes. "
                "Leave it out here, and write f.options(reuse=True).map(items) where you map."
            )

    def but(self, **changes: Unpack[JobOptions]) -> Options:
        """Return a copy with these options changed. An unknown name or a bad value raises SpecError."""
        for name in changes:
            if name not in OPTIONS:
                raise SpecError(f"{name} is not an option. {suggest(name, OPTIONS)}")
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]  # __post_init__ expands shorthands


OPTIONS: dict[str, OptionInfo] = {field.name: field.metadata["info"] for field in dataclasses.fields(Options)}
OPTIONS_HELP = "Keyword Args:\n" + "\n".join(f"    {name}: {info.help}" for name, info in OPTIONS.items())


def explains_options(function: F) -> F:
    """Decorate a function that takes `JobOptions`, so that its docstring ends with their explanations."""
    function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\n{OPTIONS_HELP}"
    return function


def with_gpus(gpus: int | None, options: JobOptions) -> Options:
    """Check the options of a function that also takes `gpus` as its first argument."""
    if gpus is None:
        return Options().but(**options)
    if "gpus" in options:
        raise SpecError(f"gpus is given twice, as {gpus!r} and as gpus={options['gpus']!r}. Keep one.")
    return Options(gpus=gpus).but(**options)
