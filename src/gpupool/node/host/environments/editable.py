"""Imports an editable package from the job's own copy of the code, so that an edit needs no new environment.

The package was installed from the copy that the first job brought. What its build made there, such as a compiled
module, is still found. A .pth file in the environment loads this module, which needs only Python.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import ModuleType

CODE_FOLDER = "GPUPOOL_CODE_DIR"


def _moved(path: str, old: str, new: str) -> str | None:
    """The same path under another folder, if there is something."""
    if not f"{path}/".startswith(f"{old}/"):
        return None
    moved = new + path[len(old) :]
    return moved if os.path.exists(moved) else None


class EditableFinder:
    """An import hook that turns what was found in the installed copy to the job's own."""

    def __init__(self, places: dict[str, str]) -> None:
        self._places = places
        """Each folder that was installed, and its name in the job's code."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Ask the other finders, and move their answer to the job's code."""
        code = os.environ.get(CODE_FOLDER)
        if not code:
            return None
        # Only the later ones: an earlier one may be asking this one in turn.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        answers = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, answers), None)
        if spec is None:
            return None
        for built, place in self._places.items():
            spec = _from_both(spec, built, os.path.join(code, place))
        return spec


def _from_both(spec: ModuleSpec, built: str, live: str) -> ModuleSpec:
    """The spec with its source in the `live` folder, and for a package with both folders to search."""
    folders = list(spec.submodule_search_locations or ())
    both: list[str] = []
    for folder in folders:
        both += filter(None, [_moved(folder, built, live), folder, _moved(folder, live, built)])
    source = _moved(spec.origin, built, live) if spec.origin and spec.origin.endswith(".py") else None
    if source:
        spec = spec_from_file_location(spec.name, source) or spec
    if (source and folders) or both != folders:
        spec.submodule_search_locations = list(dict.fromkeys(both))
    return spec


def install(places: dict[str, str]) -> None:
    """Put the hook in front of the others, once."""
    if not any(isinstance(finder, EditableFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, EditableFinder(places))
