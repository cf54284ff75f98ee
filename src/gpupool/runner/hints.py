"""Explains a job's failure that comes from a file which did not travel."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gpupool.errors import SpecError
from gpupool.node.files import is_installed
from gpupool.runner.project import project_files, project_root

_MISSES_A_FILE = re.compile(
    r"no such|not ?found|not (exist|a valid|a local|a dir)|(n't|not|unable to) (exist|find|open|load|read|access)",
    re.IGNORECASE,
)
_QUOTED_OR_BARE = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s'":,()<>\[\]]+)""")
_JOBS_COPY = re.compile(r"^/.*/work/[0-9a-f]+/project/")


def missing_file_hint(said: str) -> str:
    """A sentence on the first path in `said` that exists here and is not sent with a job, or nothing."""
    lines = [line for line in said.splitlines() if _MISSES_A_FILE.search(line) and not line.startswith(" ")]
    names = ["".join(groups).rstrip(".") for line in lines for groups in _QUOTED_OR_BARE.findall(line)]
    root = project_root()
    paths = {name: Path(os.path.abspath(_JOBS_COPY.sub(lambda _: f"{root}/", name))) for name in names if name}
    present = {name: path for name, path in paths.items() if os.path.exists(path) and not is_installed(str(path))}
    try:
        sent = project_files(root) if present else {}
    except SpecError:
        return ""
    for name, path in present.items():
        inner = os.path.relpath(path, root)
        if os.path.isabs(name) and not _JOBS_COPY.match(name):
            if os.access(path, os.X_OK) and path.is_file():
                continue  # the program that complains
            return f"{name} exists here, but a job gets only the project. Keep it there, and use a relative path."
        if not path.is_relative_to(root):
            return f"{name} exists here, but a job gets only the project, {root}. Move it there."
        if inner != "." and not any(each == inner or each.startswith(f"{inner}/") for each in sent):
            shown = os.path.relpath(path)
            return f"{shown} exists here, but it is ignored, so it was not sent. Name it in include= or --include."
    return ""
