"""How a node is to build a job's environment. A node names the environment by the digest of these very keys."""

from __future__ import annotations

from typing import TypedDict


class Sent(TypedDict):
    """A file or folder of the caller's that a build needs."""

    source: str
    """Its path on the caller's machine."""
    path: str
    """That path, relative to the recipe's root."""
    place: str
    """Its name in the job's snapshot."""
    editable: bool


class Recipe(TypedDict, total=False):
    """An environment as a node is asked for it. Jobs are stored with theirs, so a new key must be optional."""

    kind: str
    """given, container, pip or conda."""
    python: str
    image: str
    login: bool
    """The container is in a registry of the node's own cloud, which its role can log in to."""
    without_own_code: bool
    """It is a baked image's environment, from which the caller's own packages were taken out."""
    requirements: list[str]
    constraints: list[str]
    exact: bool
    """The requirements hold even where packages disagree with them."""
    files: dict[str, str]
    """The text of a pyproject.toml or a lock file."""
    root: str
    sent: list[Sent]
    indexes: dict[str, str]
    """The caller's index settings that hold no credential, as uv's variables."""
    scripts: dict[str, str]
    """The commands of packages that travel as files, and the function that each calls."""
    torch_build: str | None
    newest_cuda: int
    """The newest major version that the node's card and driver run."""
    channels: list[str]
    dependencies: list[str]
    cuda: str | None
    """The version that the conda solver is told that the driver has."""
