"""What can be said about a job. It travels from the decorator to the runner as one value."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpupool.errors import SpecError, argument, suggest
from gpupool.units import NEVER, parse_duration


@dataclass(frozen=True)
class Options:
    gpus: int | None = None
    """Default: the whole pool for ranks and for Ray, and one for a function."""
    gpu_type: str | None = None
    nodes: int | None = None
    """Spread the GPUs over exactly this many nodes. Default: as few as hold them."""
    remote: bool | None = None
    stack: Any = None
    pool: str | None = None
    cloud: str | None = None
    region: str | None = None
    vm_type: str | None = None
    compute: Any = None
    keepalive: Any = "5m"
    image: Any = None
    software: str | None = None
    env: Mapping[str, object] = dataclasses.field(default_factory=dict)
    secrets: Sequence[str] = ()
    include: Sequence[str] = ()
    """Patterns for files to send though they are ignored."""
    timeout: Any = None
    retries: int = 0
    retry_on_error: bool = False
    torch: bool = True
    """False starts the ranks directly, with torchrun's variables but with no torch."""
    warm: bool = True
    """False imports nothing ahead."""
    mlflow: bool | None = None
    """Whether to make an MLflow run that every rank joins. Default: if the job's code imports mlflow."""

    def __post_init__(self) -> None:
        for name, least in [("gpus", 0), ("nodes", 1), ("retries", 0)]:
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < least):
                raise SpecError(f"{name}={value!r} should be a whole number, {least} or more.")
        if self.mlflow not in (None, True, False):
            raise SpecError(f"mlflow={self.mlflow!r} should be True or False.")
        for name in ("secrets", "include"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, [value])
        if not isinstance(self.env, Mapping) or isinstance(self.secrets, Mapping):
            raise SpecError("env maps names to values, and secrets lists names, as in secrets=['HF_TOKEN'].")
        for name in [*self.env, *self.secrets]:
            if not re.fullmatch(r"[A-Za-z_]\w*", str(name)) or "\0" in str(self.env.get(name)):
                shown = str(name).partition("=")[0]
                raise SpecError(f"{shown!r} cannot be set. Name variables with letters, digits and _ alone.")
        for name, parse in [("timeout", parse_duration), ("keepalive", parse_duration), ("gpu_type", _gpu)]:
            value = getattr(self, name)
            with argument(f"{name}={value!r}"):
                object.__setattr__(self, name, None if value is None else parse(value))
        if self.timeout == NEVER:
            object.__setattr__(self, "timeout", None)

    @property
    def makes_a_stack(self) -> bool:
        return bool(self.cloud or self.vm_type or self.compute)

    def but(self, **changes: Any) -> Options:
        known = [field.name for field in dataclasses.fields(self)]
        for name in changes.keys() - known:
            raise SpecError(f"{name} is not an option. {suggest(name, known)}")
        return dataclasses.replace(self, **changes)


def _gpu(spelling: str) -> str:
    from gpupool.catalog.gpus import canonical_gpu

    return canonical_gpu(spelling)
