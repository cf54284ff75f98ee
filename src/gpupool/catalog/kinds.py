"""Every kind of pool, by name. Code asks a kind for a fact, and never compares its name."""

from __future__ import annotations

import re
from typing import Literal

from gpupool.catalog import aws, gcp, local, slurm, ssh
from gpupool.catalog.traits import CloudKind, PoolKind
from gpupool.errors import SpecError, suggest

__all__ = [
    "CLOUDS", "DEFAULT_CLOUD", "HOSTS", "KINDS", "LOCAL", "CloudKind", "KindName", "PoolKind", "cloud_of",
    "cloud_of_bucket", "cloud_selling", "kind_of", "kinds_taking",
]  # fmt: skip

KindName = Literal["local", "ssh", "slurm", "aws", "gcp"]
"""The names in `KINDS`, for type checkers and the JSON Schema."""
KINDS: dict[str, PoolKind] = {kind.name: kind for kind in (local.KIND, ssh.KIND, slurm.KIND, aws.KIND, gcp.KIND)}
CLOUDS: dict[str, CloudKind] = {name: kind for name, kind in KINDS.items() if isinstance(kind, CloudKind)}
LOCAL: KindName = "local"
"""The kind of a pool that names none, and of every rehearsal."""
HOSTS: KindName = "ssh"
"""The kind whose nodes are reached with the user's own SSH settings."""
DEFAULT_CLOUD: KindName = "aws"
"""The cloud whose machines are listed when none is named."""


def kind_of(name: str) -> PoolKind:
    """The kind of pool that has this name."""
    if name not in KINDS:
        raise SpecError(f"{name!r} is not a kind of pool. {suggest(name, KINDS)}")
    return KINDS[name]


def cloud_of(name: str) -> CloudKind:
    """The cloud that has this name."""
    if name not in CLOUDS:
        raise SpecError(f"{name!r} is not a cloud with a catalog. {suggest(name, CLOUDS)}")
    return CLOUDS[name]


def cloud_of_bucket(url: str) -> CloudKind | None:
    """The cloud whose buckets have URLs like this. None for a folder, or another scheme."""
    return next((cloud for cloud in CLOUDS.values() if url.startswith(f"{cloud.bucket_scheme}://")), None)


def cloud_selling(machine_type: str) -> CloudKind | None:
    """The cloud that names its machine types this way."""
    return next((cloud for cloud in CLOUDS.values() if re.fullmatch(cloud.machine_type_pattern, machine_type)), None)


def kinds_taking(key: str) -> list[str]:
    """The names of the kinds whose definitions take a key."""
    return [name for name, kind in KINDS.items() if key in kind.keys] or list(KINDS)
