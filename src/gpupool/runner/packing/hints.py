"""Explains a job's failure that comes from a file which did not travel."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path

from gpupool.errors import SpecError
from gpupool.runner.packing.project import project_files, project_root
from gpupool.util.files import is_installed

log = logging.getLogger(__name__)

_MISSES_A_FILE = re.compile(
    r"no such|not ?found|not (exist|a valid|a local|a dir)|(n't|not|unable to) (exist|find|open|load|read|access)",
    re.IGNORECASE,
)
_QUOTED_OR_BARE = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s'":,()<>\[\]]+)""")
_JOBS_COPY = re.compile(r"^/.*/(?:work/[0-9a-f]+|runs/[^/]+/work|run/work)/project/")


def _paths_that_exist_here(said: str, root: Path) -> dict[str, Path]:
    """Return the words of complaints about missing files that name a file of the caller's, each with that file."""
    present = {}
    for line in said.splitlines():
        if line.startswith(" ") or not _MISSES_A_FILE.search(line):
            continue
        for groups in _QUOTED_OR_BARE.findall(line):
            name = "".join(groups).rstrip(".")
            path = os.path.abspath(_JOBS_COPY.sub(lambda _: f"{root}/", name))
            if name and os.path.exists(path) and not is_installed(path):
                present[name] = Path(path)
    return present


def missing_file_hint(said: str) -> str:
    """Return a sentence on the first path in an error's text that exists here but is not sent. It may be empty."""
    root = project_root()
    present = _paths_that_exist_here(said, root)
    try:
        sent = project_files(root) if present else {}
    except SpecError as error:
        log.debug("Giving no hint, since the project cannot be listed: %s", error)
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
