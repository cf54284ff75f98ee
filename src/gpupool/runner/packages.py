"""The caller's editable and local packages, which travel as files."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import platform
import sys
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

# Each node gets the build of these that suits it.
TORCH_PACKAGES = ("torch", "torchvision", "torchaudio")


def site_folders() -> list[str]:
    return [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]


def origin_of(distribution: Distribution) -> dict[str, Any]:
    return json.loads(distribution.read_text("direct_url.json") or "{}")


def is_editable(distribution: Distribution) -> bool:
    return bool(origin_of(distribution).get("dir_info", {}).get("editable"))


def is_from_conda(distribution: Distribution) -> bool:
    return (distribution.read_text("INSTALLER") or "").strip() == "conda"


def is_local(distribution: Distribution) -> bool:
    """Whether its installed files travel. conda's packages name a folder too: the one that they were built in."""
    origin = origin_of(distribution)
    if not origin.get("url", "").startswith("file:") or is_from_conda(distribution):
        return False
    if "dir_info" in origin or not is_compiled(distribution):
        return True
    return distribution.name not in TORCH_PACKAGES and not archive_of(distribution) and runs_on_nodes(distribution)


def runs_on_nodes(distribution: Distribution) -> bool:
    return not is_compiled(distribution) or (sys.platform, platform.machine()) == ("linux", "x86_64")


def archive_of(distribution: Distribution) -> Path | None:
    """The local wheel or source archive that it came from, if that is still here and a node can install it."""
    origin = origin_of(distribution)
    if "archive_info" not in origin or not origin["url"].startswith("file:"):
        return None
    path = Path(unquote(urlsplit(origin["url"]).path))
    return path if path.is_file() and (path.suffix != ".whl" or runs_on_nodes(distribution)) else None


def is_compiled(distribution: Distribution) -> bool:
    return any(file.suffix in (".so", ".dylib") for file in distribution.files or ())


def importable(folder: Path) -> list[Path]:
    """The modules and packages directly in a folder."""
    return [path for path in folder.glob("*") if path.suffix == ".py" or (path / "__init__.py").is_file()]


def _sources(distribution: Distribution) -> list[Path]:
    files = distribution.files or []
    tops = {Path(str(distribution.locate_file(file.parts[0]))) for file in files if file.parts[0] != ".."}
    found = [path for path in tops if path.name.endswith(".dist-info")]
    if not is_editable(distribution):
        return [path for path in tops if path.name != "__pycache__"]
    for path in tops:
        if path.suffix == ".pth":
            lines = path.read_text().splitlines()
            found += [each for line in lines if line.startswith("/") for each in importable(Path(line))]
    # An editable install that works through an import hook names no folder.
    names = (distribution.read_text("top_level.txt") or distribution.name.replace("-", "_")).split()
    for spec in filter(None, (importlib.util.find_spec(name) for name in names if name.isidentifier())):
        found += map(Path, spec.submodule_search_locations or [str(spec.origin)])
    return found


@functools.lru_cache(2)
def local_packages(stamps: tuple[tuple[str, float], ...], only_editable: bool) -> list[Path]:
    folders = [path.parent for folder, _ in stamps for path in Path(folder).glob("*.dist-info/direct_url.json")]
    distributions = [each for each in map(Distribution.at, folders) if each.name != "gpupool" and is_local(each)]
    return [path for each in distributions if is_editable(each) or not only_editable for path in _sources(each)]


def site_stamps() -> tuple[tuple[str, float], ...]:
    """Changes when a package is installed or removed."""
    return tuple((folder, os.stat(folder).st_mtime) for folder in site_folders() if os.path.isdir(folder))
