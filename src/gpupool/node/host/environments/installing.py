"""The files and the uv commands that install a recipe's Python packages, on a node and in a Dockerfile."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass

from gpupool.protocol.recipe import Recipe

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


@dataclass
class UvCommand:
    """One run of uv, and the folder to run it in."""

    folder: str
    arguments: list[str]
    """uv's. `uv_retry.py` runs them, and stands in for the one that uv lacks: --prefer-binary."""


def conda_order(recipe: Recipe) -> str:
    """What `conda.py` takes as its argument: the recipe's conda part, as JSON."""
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


def steps(recipe: Recipe, prefix: str, work: str, sent: str, precompile: bool = True) -> list[UvCommand]:
    """The uv commands that install a recipe's Python packages, in order.

    `prefix` is the environment, `work` holds the requirement files, and `sent` the caller's files.
    """
    common = ["--python", f"{prefix}/bin/python"]
    if precompile:
        common.append("--compile-bytecode")
    install = ["pip", "install", *common]
    listed = ["-r", f"{work}/requirements.txt"] if requirement_files(recipe) else []
    if listed and recipe.get("exact"):
        # A relative name, because uv splits this one at spaces.
        listed += ["--override", "overrides.txt"]
    flags = _flags(recipe)
    if not recipe.get("files"):
        return [UvCommand(work, [*install, *listed, *flags])] if listed else []
    folder, name = posixpath.split(f"{sent}/{main_file(recipe['files'])}")
    if name == "pyproject.toml":
        return [UvCommand(folder, [*install, "-r", name, *listed, *flags])]
    if name == "uv.lock":
        locked = UvCommand(folder, ["sync", "--frozen", "--inexact", *common])
    else:
        locked = UvCommand(folder, [*install, "-r", name])
    return [locked, UvCommand(work, [*install, *listed, *flags])] if listed else [locked]


def removing_the_rest(step: UvCommand) -> UvCommand:
    """The same command, changed so that it also uninstalls every package that it does not need."""
    arguments = [each for each in step.arguments if each != "--inexact"]
    # `uv sync` does that unless it is told otherwise.
    return UvCommand(step.folder, arguments if arguments[0] == "sync" else [*arguments, "--exact"])


def _flags(recipe: Recipe) -> list[str]:
    """What goes on uv's command line, since a requirements file cannot say it."""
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
