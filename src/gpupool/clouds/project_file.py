"""Reads and edits a project's Pulumi.yaml."""

from __future__ import annotations

import functools
import io
from dataclasses import dataclass
from pathlib import Path

from gpupool.errors import SpecError
from gpupool.util.files import write_whole


@dataclass(frozen=True)
class ProjectFile:
    """The settings that gpupool needs to know. One that is not set is empty."""

    name: str
    main: str
    backend: str
    toolchain: str


def read_project_file(folder: Path) -> ProjectFile:
    """The settings of the Pulumi project in a folder."""
    path = folder / "Pulumi.yaml"
    return _parse(path, path.read_bytes())


@functools.lru_cache(32)
def _parse(path: Path, _content: bytes) -> ProjectFile:
    """Parse the file, once for each content, because every call on a pool looks for its project."""
    from gpupool.spec.document import Document

    document = Document(path)

    def setting(*place: str) -> str:
        value = document.data
        for depth, key in enumerate(place):
            if not isinstance(value, dict | None):
                raise SpecError(f"{document.where(place[:depth])}: should be a mapping, with `{key}:` in it.")
            value = (value or {}).get(key)
        if not isinstance(value, str | None):
            raise SpecError(f"{document.where(place)}: {'.'.join(place)} should be plain text.")
        return value or ""

    name = setting("name")
    # The runtime may be a bare name.
    has_options = isinstance((document.data or {}).get("runtime"), dict)
    toolchain = setting("runtime", "options", "toolchain") if has_options else ""
    return ProjectFile(name, setting("main"), setting("backend", "url"), toolchain)


def set_toolchain(folder: Path) -> None:
    """Write `toolchain: pip` into the runtime's options. Comments, line endings and all other settings stay."""
    from ruamel.yaml import YAML

    path = (folder / "Pulumi.yaml").resolve()
    before = path.read_bytes()
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    # The library keeps a comment's CRLF, but writes LF everywhere else.
    settings = yaml.load(before.replace(b"\r\n", b"\n"))
    if not isinstance(settings.get("runtime"), dict):
        settings["runtime"] = {"name": "python"}
    settings["runtime"]["options"] = settings["runtime"].get("options") or {}
    settings["runtime"]["options"]["toolchain"] = "pip"
    after = io.BytesIO()
    yaml.dump(settings, after)
    line_ending = b"\r\n" if b"\r\n" in before else b"\n"
    write_whole(path, [after.getvalue().replace(b"\n", line_ending)], path.stat().st_mode & 0o777)
