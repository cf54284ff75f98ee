"""The caller's own code that lies outside the project."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

from gpupool.node.files import is_installed
from gpupool.runner.packages import importable, local_packages, site_stamps
from gpupool.runner.program import PACKAGE


@functools.lru_cache(4096)
def _stray(file: str, root: str) -> Path | None:
    file = os.path.abspath(file)
    if is_installed(file) or file.startswith(root + os.sep) or not file.endswith(".py"):
        return None
    return Path(file).parent if file.endswith("__init__.py") else Path(file)


def outside_code(root: Path, script: Path | None, same_environment: bool) -> dict[str, Path]:
    """Files and folders, by the name that each is imported or found under."""
    found = list(local_packages(site_stamps(), only_editable=same_environment))
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in ("__main__", "__mp_main__", "sitecustomize", "usercustomize"):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and (stray := _stray(file, str(root))):
                found.append(stray)
    if script and not script.is_relative_to(root) and not is_installed(str(script)):
        found += [script, *importable(script.parent)]
    return {path.name: path for path in found if path != PACKAGE}
