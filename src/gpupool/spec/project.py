"""Reads what a plan must know from a pyproject.toml, a uv.lock or a pylock.toml. uv installs from the file itself."""

from __future__ import annotations

import collections
import functools
import os
import sys
from pathlib import Path
from typing import Any

from gpupool.errors import SpecError
from gpupool.node.host.environments.installing import main_file

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TomlTable = dict[str, Any]


@functools.lru_cache(8)
def parse_toml(text: str, path: str) -> TomlTable:
    """Parse TOML. `path` names the file in the error."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SpecError(f"{path}: is not valid TOML: {error}. Mend it.") from None


class PythonProject:
    """A project file or a lock file, from an image's `files`. Beside a uv.lock those hold its pyproject.toml too."""

    def __init__(self, files: dict[str, str]) -> None:
        self.path = Path(main_file(files))
        tables = {path: parse_toml(text, path) for path, text in files.items()}
        self._table = tables[str(self.path)]
        self.is_lock = self.path.name != "pyproject.toml"
        self._locked: list[TomlTable] = self._table.get("package") or self._table.get("packages") or []

    def check(self) -> None:
        """Raise SpecError unless the file is what its name says."""
        if self.is_lock:
            if not {"version", "lock-version"} & self._table.keys():
                raise SpecError(f"{self.path}: is not a lock file. Make it again with `uv lock` or `uv export`.")
        elif not {"project", "build-system"} & self._table.keys():
            raise SpecError(f"{self.path}: has no [project] table, so it lists no dependencies. Add one.")

    @property
    def requires_python(self) -> str:
        """The Python versions that it allows, as a specifier. It is empty if any will do."""
        table = self._table if self.is_lock else self._table.get("project", {})
        return table.get("requires-python", "")

    @property
    def requirements(self) -> list[str]:
        """Its own dependencies, or each locked package that has one version for all platforms."""
        if not self.is_lock:
            return self._table.get("project", {}).get("dependencies", [])
        versions = collections.Counter(package["name"] for package in self._locked)
        single = [package for package in self._locked if "version" in package and versions[package["name"]] == 1]
        return [f"{package['name']}=={package['version']}" for package in single]

    def chooses_source_of(self, package: str) -> bool:
        """Whether it says where a package comes from, so that gpupool must not choose an index for it."""
        return self.is_lock or package in self._settings.get("sources", {})

    @property
    def _settings(self) -> TomlTable:
        return self._table.get("tool", {}).get("uv", {})

    def local_paths(self) -> dict[str, bool]:
        """Return the caller's files and folders that it installs from, and whether each is editable."""
        found = self._locked_paths() if self.is_lock else self._declared_paths()
        return {
            os.path.normpath(self.path.parent / path): editable
            for path, editable in found.items()
            if not os.path.isabs(path) or os.path.exists(path)
        }

    def _declared_paths(self) -> dict[str, bool]:
        found = {}
        project = self._table.get("project")
        # Only the build backend knows such dependencies, and it needs the whole folder.
        if project is None or "dependencies" in project.get("dynamic", []) or "workspace" in self._settings:
            found["."] = True
        for sources in self._settings.get("sources", {}).values():
            for source in sources if isinstance(sources, list) else [sources]:
                if "path" in source:
                    found[source["path"]] = source.get("editable", False)
        for place in self._settings.get("find-links", []):
            if "://" not in place and not os.path.isabs(place):
                found[place] = False
        return found

    def _locked_paths(self) -> dict[str, bool]:
        found = {}
        for package in self._locked:
            source = package.get("source", {})
            for kind in ("editable", "virtual", "directory", "path"):
                if kind in source and (kind, source[kind]) != ("virtual", "."):
                    found[source[kind]] = kind in ("editable", "virtual")
            if "directory" in package:
                found[package["directory"]["path"]] = package["directory"].get("editable", False)
            for archive in [package.get("archive", {}), package.get("sdist", {}), *package.get("wheels", [])]:
                path = os.path.join(source.get("registry", ""), archive.get("path", "/"))
                if not os.path.isabs(path):
                    found[path] = False
        return found
