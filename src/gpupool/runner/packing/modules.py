"""Finds the caller's own modules that the project's files may not hold: ignored ones, and those from elsewhere."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from gpupool.runner.packing.packages import importable, local_packages, site_stamps
from gpupool.util.files import is_installed

_NOT_THE_JOBS = ("__main__", "__mp_main__", "sitecustomize", "usercustomize", "gpupool")


def own_folders() -> list[str]:
    """Return the entries of `sys.path` that hold the user's code."""
    return list(dict.fromkeys(os.path.abspath(entry) for entry in sys.path if not is_installed(entry)))


def import_places(root: Path) -> dict[str, Path]:
    """Return the project's folders and the zip archives on `sys.path`, by their place in a snapshot."""
    places = {}
    for index, path in enumerate(map(Path, own_folders())):
        if path.is_relative_to(root):
            places[f"project/{path.relative_to(root)}"] = path
        elif path.is_file() and not path.is_relative_to(sys.base_prefix):
            places[f"archives/{index}-{path.name}"] = path
    return places


@functools.lru_cache(1 << 14)
def _place(name: str, file: str, root: Path) -> tuple[str, Path] | None:
    """Return where a module goes in a snapshot, and the file or folder that goes there.

    A package from outside the project travels whole. Of a namespace package, only the parts that are used do.
    """
    path = Path(os.path.abspath(file))
    parts = name.split(".")
    if is_installed(str(path)) or parts[0] in _NOT_THE_JOBS or not path.is_file():
        return None
    # The end of the path that the module's name accounts for.
    length = len(parts) + 1 if path.stem == "__init__" else len(parts)
    inner = path.parts[-length:]
    if [part.partition(".")[0] for part in inner[: len(parts)]] != parts:
        inner = (f"{name}{path.suffix}",) if len(parts) == 1 else ()  # it was loaded under a name of its own
    if path.is_relative_to(root):
        packages = [folder for folder in path.parents[: max(len(inner) - 1, 0)] if folder.is_relative_to(root)]
        whole = next((folder for folder in reversed(packages) if folder.is_symlink()), path)
        return f"project/{whole.relative_to(root)}", whole
    for depth in range(1, len(inner)):
        folder = path.parents[len(inner) - 1 - depth]
        if (folder / "__init__.py").is_file():
            return "/".join(["extra", *inner[:depth]]), folder
    return ("/".join(["extra", *inner]), path) if inner else None


def _loaded_files() -> Iterator[tuple[str, str]]:
    """Yield the name and file of each loaded module that is top-level, or directly in a namespace package."""
    modules = dict(sys.modules)
    namespaces = {""}
    for name in modules:
        if name.rpartition(".")[0] in namespaces:
            file = getattr(modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str):
                yield name, file
            else:
                namespaces.add(name)


def module_places(root: Path, used: dict[str, Path], script: Path | None, same_environment: bool) -> dict[str, Path]:
    """Return the modules to send, by their place in a snapshot. `used` are those that the job's code imports."""
    whole = list(local_packages(site_stamps(), only_editable=same_environment))
    if script and not script.is_relative_to(root) and not is_installed(str(script)):
        whole += [script, *importable(script.parent)]
    places = {f"extra/{path.name}": path for path in whole if path.name != "gpupool"}
    places |= {place: path for place, path in import_places(root).items() if path.is_file()}
    # Code can also import by a name that it computes, so whatever the caller has loaded from elsewhere goes too.
    for name, file in _loaded_files():
        place = _place(name, file, root)
        if place and place[0].startswith("extra/"):
            places[place[0]] = place[1]
    for name, path in used.items():
        if place := _place(name, str(path), root):
            places[place[0]] = place[1]
    return places
