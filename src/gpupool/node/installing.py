"""The files and the uv commands that install a recipe's Python packages, on a node and in a Dockerfile."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypedDict

SENT = "GPUPOOL_SENT"
"""The variable that holds the folder, as in a URL, in which a build finds the caller's files."""
SENT_URL = f"file://${{{SENT}}}"
RATTLER = "py-rattler>=0.30"
# uv ignores these in a file, or does not know them, so they go on its command line.
_FLAGS = {
    "--pre": "--prerelease=allow",
    "--trusted-host": "--allow-insecure-host",
    "--require-hashes": "--require-hashes",
    "--index-strategy": "--index-strategy",
    "--prefer-binary": "--prefer-binary",
}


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


@dataclass
class Step:
    folder: str
    arguments: list[str]
    """uv's. `uv_retry.py` runs them, and stands in for the one that uv lacks: --prefer-binary."""


def conda_order(recipe: Recipe) -> str:
    """The argument of `conda.py`."""
    return json.dumps({"channels": recipe["channels"], "dependencies": recipe["dependencies"], "cuda": recipe["cuda"]})


def main_file(files: Iterable[str]) -> str:
    """The lock file if there is one, else the pyproject.toml."""
    return min(files, key=lambda path: path.endswith("pyproject.toml"))


def requirement_files(recipe: Recipe) -> dict[str, list[str]]:
    """The lines of each file that the steps read from their working folder."""
    lines = [line for line in recipe["requirements"] if line.split()[0] not in _FLAGS]
    files = {}
    if recipe.get("constraints"):
        files["constraints.txt"] = recipe["constraints"]
        lines.append("--constraint constraints.txt")
    if recipe.get("exact"):
        files["overrides.txt"] = [line for line in lines if not line.startswith("-")]
    return {**files, "requirements.txt": lines} if lines else {}


def steps(recipe: Recipe, prefix: str, work: str, sent: str) -> list[Step]:
    """`prefix` is the environment, `work` holds the requirement files, and `sent` the caller's files."""
    common = ["--python", f"{prefix}/bin/python", "--compile-bytecode"]
    install = ["pip", "install", *common]
    listed = ["-r", f"{work}/requirements.txt"] if requirement_files(recipe) else []
    if listed and recipe.get("exact"):
        # A relative name, because uv splits this one at spaces.
        listed += ["--override", "overrides.txt"]
    flags = _flags(recipe)
    if not recipe.get("files"):
        return [Step(work, [*install, *listed, *flags])] if listed else []
    folder, name = posixpath.split(f"{sent}/{main_file(recipe['files'])}")
    if name == "pyproject.toml":
        return [Step(folder, [*install, "-r", name, *listed, *flags])]
    if name == "uv.lock":
        locked = Step(folder, ["sync", "--frozen", "--inexact", *common])
    else:
        locked = Step(folder, [*install, "-r", name])
    return [locked, Step(work, [*install, *listed, *flags])] if listed else [locked]


def _flags(recipe: Recipe) -> list[str]:
    flags = []
    for line in recipe["requirements"]:
        option, *value = line.split(maxsplit=1)
        if option in _FLAGS:
            flags.append("=".join([_FLAGS[option], *value]))
    packages = [line for line in recipe["requirements"] if not line.startswith("--")]
    # As with pip, a file of hashes lets in no package that has none.
    if packages and all(" --hash=" in line for line in packages) and not recipe.get("files"):
        flags.append("--require-hashes")
    flags = list(dict.fromkeys(flags))
    if backend := recipe.get("torch_build"):
        flags += ["--torch-backend", backend]
    return flags
