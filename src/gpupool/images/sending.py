"""The caller's files that a recipe installs from."""

from __future__ import annotations

import os
import re
from urllib.parse import quote, unquote

from gpupool.node.host.environments.installing import SENT_URL
from gpupool.protocol.recipe import Recipe
from gpupool.spec.project import PythonProject

_SENT_PATH = re.escape(SENT_URL) + r"([^\s\[]+)"


def with_sent_paths(recipe: Recipe) -> Recipe:
    """List the caller's files and folders that it names, and make their paths relative to the folder of them all."""
    files = recipe.get("files", {})
    editable = PythonProject(files).local_paths() if files else {}
    for line in [*recipe["requirements"], *recipe.get("constraints", [])]:
        for path in re.findall(_SENT_PATH, line):
            editable[unquote(path)] = line.startswith("-e ")
    if not editable and not files:
        return recipe
    if missing := [path for path in editable if not os.path.exists(path)]:
        raise ValueError(
            f"the image installs from {missing[0]}, which is not on this machine. "
            "Give the image again from where its files are now: with `image=`, `--image` or `gpupool up`"
        )
    sources: dict[str, bool] = {}
    for path, is_editable in editable.items():
        if os.path.isdir(path) and not {"pyproject.toml", "setup.py"} & set(os.listdir(path)):
            # A folder of wheels goes file by file, since git often ignores them.
            sources |= {entry.path: False for entry in os.scandir(path) if entry.is_file()}
        else:
            sources[path] = is_editable
    root = os.path.commonpath([path if os.path.isdir(path) else os.path.dirname(path) for path in [*editable, *files]])

    def relative(lines: list[str]) -> list[str]:
        return [line.replace(SENT_URL + quote(root.rstrip("/")), SENT_URL) for line in lines]

    return {
        **recipe,
        "requirements": relative(recipe["requirements"]),
        "constraints": relative(recipe.get("constraints", [])),
        "files": {os.path.relpath(path, root): text for path, text in files.items()},
        "root": root,
        "sent": [
            {"source": path, "path": os.path.relpath(path, root), "place": f"build/{index}", "editable": sources[path]}
            for index, path in enumerate(sorted(sources))
        ],
    }
