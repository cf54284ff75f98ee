"""Finds the caller's editable and local packages, which travel as files."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict
from urllib.parse import unquote, urlsplit

if TYPE_CHECKING:
    from importlib.metadata import Distribution

# Each node gets the build of these that suits it.
TORCH_PACKAGES = ("torch", "torchvision", "torchaudio")


class DirectUrl(TypedDict, total=False):
    """An installed package's direct_url.json. A package from an index has none."""

    url: str
    subdirectory: str
    archive_info: dict[str, object]
    dir_info: dict[str, bool]
    vcs_info: dict[str, str]


def site_folders() -> list[str]:
    """Return the entries of `sys.path` that packages are installed into."""
    return [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]


def origin_of(distribution: Distribution) -> DirectUrl:
    """Return where a package was installed from. It is empty for one from an index."""
    return json.loads(distribution.read_text("direct_url.json") or "{}")


def is_editable(distribution: Distribution) -> bool:
    """Whether a package was installed with `-e`."""
    return bool(origin_of(distribution).get("dir_info", {}).get("editable"))


def is_from_conda(distribution: Distribution) -> bool:
    """Whether conda installed a package."""
    return (distribution.read_text("INSTALLER") or "").strip() == "conda"


def is_local(distribution: Distribution) -> bool:
    """Whether a package's installed files travel with a job."""
    origin = origin_of(distribution)
    # conda's packages name a folder too: the one that they were built in.
    if not origin.get("url", "").startswith("file:") or is_from_conda(distribution):
        return False
    if "dir_info" in origin or not is_compiled(distribution):
        return True
    return distribution.name not in TORCH_PACKAGES and not archive_of(distribution) and runs_on_nodes(distribution)


def runs_on_nodes(distribution: Distribution) -> bool:
    """Whether a package's files, as they are here, work on x86-64 Linux."""
    return not is_compiled(distribution) or (sys.platform, platform.machine()) == ("linux", "x86_64")


def archive_of(distribution: Distribution) -> Path | None:
    """Return the local wheel or source archive of a package, if it is still here and a node can install it."""
    origin = origin_of(distribution)
    if "archive_info" not in origin or not origin["url"].startswith("file:"):
        return None
    path = Path(unquote(urlsplit(origin["url"]).path))
    return path if path.is_file() and (path.suffix != ".whl" or runs_on_nodes(distribution)) else None


def is_compiled(distribution: Distribution) -> bool:
    """Whether a package has native code."""
    return any(file.suffix in (".so", ".dylib") for file in distribution.files or ())


def importable(folder: Path) -> list[Path]:
    """Return the modules and packages directly in a folder."""
    return [path for path in folder.glob("*") if path.suffix == ".py" or (path / "__init__.py").is_file()]


def _sources(distribution: Distribution) -> list[Path]:
    """Return the top-level files and folders that make up a package. An editable one's are in its source tree."""
    files = distribution.files or []
    tops = {Path(str(distribution.locate_file(file.parts[0]))) for file in files if file.parts[0] != ".."}
    if not is_editable(distribution):
        return [path for path in tops if path.name != "__pycache__"]
    found = [path for path in tops if path.name.endswith(".dist-info")]
    for path in tops:
        if path.suffix == ".pth":
            for line in path.read_text().splitlines():
                if line.startswith("/"):
                    found += importable(Path(line))
    # An editable install that works through an import hook names no folder.
    names = (distribution.read_text("top_level.txt") or distribution.name.replace("-", "_")).split()
    for name in filter(str.isidentifier, names):
        if spec := importlib.util.find_spec(name):
            found += map(Path, spec.submodule_search_locations or [str(spec.origin)])
    return found


@functools.lru_cache(2)
def local_packages(stamps: tuple[tuple[str, float], ...], only_editable: bool) -> list[Path]:
    """Return the files and folders of the packages that travel. `stamps` come from `site_stamps`."""
    found = []
    for folder, _ in stamps:
        for record in Path(folder).glob("*.dist-info/direct_url.json"):
            if record.parent.name.startswith("gpupool-") or (
                only_editable and b'"editable"' not in record.read_bytes()
            ):
                continue
            # Only here, since it is slow to import, and most environments have no such package.
            from importlib.metadata import Distribution

            distribution = Distribution.at(record.parent)
            if is_local(distribution) and (is_editable(distribution) or not only_editable):
                found += _sources(distribution)
    return found


def site_stamps() -> tuple[tuple[str, float], ...]:
    """Return each site folder with its time, which changes when a package is installed or removed."""
    return tuple((folder, os.stat(folder).st_mtime) for folder in site_folders() if os.path.isdir(folder))
