"""pip's requirements, gathered into lines that mean the same on another machine.

uv reads the lines. Here only what it cannot do on a node is done: included files are followed, the caller's paths are
marked for sending, and each of pip's options is spelled in one way, or refused.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from gpupool.errors import SpecError, hide_credentials
from gpupool.spec.locations import local_url, remote_requirement
from gpupool.spec.model import BadField
from gpupool.spec.pip_syntax import logical_lines, parse_options
from gpupool.spec.reading import read_at_most

MAX_BYTES = 8 << 20
MAX_FILES = 200
PROJECT_FILE = r"pyproject\.toml|uv\.lock|pylock(\.[^.]+)?\.toml"
ARCHIVE = r".*\.(whl|zip|tar(\.\w+)?|tgz)"
_FILE_NAME = (
    r"[^@]*\.(?i:txt|in|pip|toml|lock|cfg|json|yml|yaml)"
    r"|(.*/)?(setup\.py|Pipfile|Dockerfile|requirements([-_](dev|test))?)"
)
_CREDENTIAL = r"://(?!git@)(?!([\w-]+:)?\$\{\w+\}(:\$\{\w+\})?@)[^/\s]+@"
_USE_INSTEAD = {
    r"poetry\.lock|pdm\.lock|Pipfile(\.lock)?": "Export it to a requirements.txt or a pylock.toml, and name that",
    r"setup\.(py|cfg)": "Name its folder, as in `pip: [-e .]`",
    r".*\.ya?ml|pixi\..*": "If it is an environment.yml, give it as `conda`",
    r".*\.(toml|json|cfg|py)|Dockerfile": "Name a requirements.txt, pyproject.toml, uv.lock or pylock.toml",
}


def refuse_credential(text: str) -> None:
    """Raise ValueError if a URL in the text holds a login."""
    # Over SSH a user's name alone is none: the key stays on the machine.
    if re.search(_CREDENTIAL, re.sub(r"ssh://[\w.-]+@", "ssh://", text)):
        raise ValueError(
            "holds a credential, which would be stored. Write ${TOKEN} in its place and export that variable"
        )


def is_file_name(text: str) -> bool:
    """Whether the text is written like a file's name, which may be a package's too."""
    return bool(re.fullmatch(_FILE_NAME, text)) and "://" not in text and text.lower() != "ruamel.yaml"


def _shown(line: str) -> str:
    return repr(hide_credentials(line)[:100])


def _read(path: Path) -> str:
    try:
        raw = read_at_most(path, MAX_BYTES)
    except OSError as error:
        raise ValueError(f"names the file {path}, which cannot be read: {error.strerror}. Check the path") from None
    # pip takes UTF-16 too, which is what PowerShell makes of `pip freeze >`.
    return raw.decode(json.detect_encoding(raw), "replace")


def _expanded(text: str) -> str:
    for name in re.findall(r"\$\{(\w+)\}", text):
        if name not in os.environ:
            raise ValueError(f"refers to ${{{name}}}, which is not set. Export it")
        text = text.replace(f"${{{name}}}", os.environ[name])
    return text


class Requirements:
    """Collects an image's requirements. A mistake inside a file is a SpecError that names its line."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constraints: list[str] = []
        self.files: dict[str, str] = {}
        """The text of a pyproject.toml or a lock file, by its path."""
        self._reading: list[Path] = []
        self._files_read = 0

    def take_lines(self) -> list[str]:
        """Return the lines that were added since the last call."""
        lines = self.lines
        self.lines = []
        return lines

    def add_entries(self, entries: Iterable[object], folder: Path, *place: str | int) -> None:
        """Add the list at `place` in a definition. Each entry is a line as in a requirements.txt, or a file's name."""
        for index, entry in enumerate(entries):
            try:
                self._add_entry(os.fspath(entry) if isinstance(entry, os.PathLike) else str(entry), folder)
            except ValueError as problem:
                raise BadField(f"{_shown(str(entry))} {problem}", *place, index) from None

    def _add_entry(self, entry: str, folder: Path) -> None:
        if len(entry.strip().splitlines()) != 1:
            raise ValueError("must be one line. Give each package its own entry")
        entry = entry.strip()
        is_script = entry.endswith(".py") and os.path.isfile(folder / entry)
        if not entry.startswith("-") and (is_file_name(entry) or is_script):
            self.add_file(folder / os.path.expanduser(entry))
        else:
            self._add_line(re.sub(r"\s#.*", "", entry), folder, self.lines)

    def add_file(self, path: Path, into: list[str] | None = None) -> None:
        """Add a requirements file, a pyproject.toml or a lock file. Its lines go to `into`, by default `lines`."""
        if re.fullmatch(PROJECT_FILE, path.name):
            self._add_project(Path(os.path.abspath(path)))
            return
        for pattern, remedy in _USE_INSTEAD.items():
            if re.fullmatch(pattern, path.name, re.IGNORECASE):
                raise ValueError(f"names a file that holds no requirements that uv reads. {remedy}")
        if path.resolve() in self._reading:
            raise ValueError("includes a file that includes this one. Remove one of the two lines")
        self._files_read += 1
        if self._files_read > MAX_FILES:
            raise ValueError(f"brings the included files to over {MAX_FILES}. Include each once")
        text = _read(path)
        self._reading.append(path.resolve())
        for number, line in logical_lines(text):
            try:
                self._add_line(line, path.parent, self.lines if into is None else into)
            except ValueError as problem:
                raise SpecError(f"{path}:{number}: {_shown(line)} {problem}.") from None
        self._reading.pop()

    def _add_project(self, path: Path) -> None:
        from gpupool.spec.project import PythonProject

        if self.files:
            raise ValueError("is a second pyproject.toml or lock file. Keep one, and list the rest as `-e FOLDER`")
        files = [path]
        if path.name == "uv.lock":
            files.append(path.with_name("pyproject.toml"))
        for file in files:
            lines = _read(file).splitlines()
            for number, line in enumerate(lines, 1):
                try:
                    refuse_credential(line)
                except ValueError:
                    remedy = "Name the index, and export UV_INDEX_<NAME>_USERNAME and UV_INDEX_<NAME>_PASSWORD"
                    raise SpecError(f"{file}:{number}: holds a credential, which would be stored. {remedy}.") from None
            self.files[str(file)] = "\n".join(lines) + "\n"
        PythonProject(self.files).check()

    def _add_line(self, line: str, folder: Path, into: list[str]) -> None:
        refuse_credential(line)
        marker = ""
        if re.match("-e|--editable", line):
            # The options of `-e` end where its marker starts.
            line, marker = re.findall(r"(.*?)(\s*;\s.*)?$", line)[0]
        first_option = re.search(r"(^|\s)-", line)
        cut = first_option.start() if first_option else len(line)
        requirement = line[:cut].strip()
        options = parse_options(line[cut:])
        if requirement:
            if misplaced := [name for name, _ in options if name != "--hash"]:
                raise ValueError(f"has {misplaced[0]} after a requirement, where it has no effect. Give it a line")
            hashes = [f"--hash={value}" for _, value in options]
            into.append(" ".join([self._requirement(requirement, folder), *hashes]))
            return
        for name, value in options:
            if name == "--editable":
                into.append(self._editable(value + marker, folder))
            else:
                self._add_option(name, value, folder)

    def _add_option(self, name: str, value: str, folder: Path) -> None:
        if name == "--hash":
            raise ValueError("is a hash of no requirement. End the line before it with a backslash")
        if name in ("--requirement", "--constraint") and not re.match("https?://", value):
            path = folder / os.path.expanduser(_expanded(value))
            self.add_file(path, self.constraints if name == "--constraint" else None)
            return
        if name == "--index-strategy" and value not in ("first-index", "unsafe-first-match", "unsafe-best-match"):
            raise ValueError("is not a strategy of uv's. Write first-index, unsafe-first-match or unsafe-best-match")
        if name == "--index-url":
            self.lines[:] = [line for line in self.lines if not line.startswith("--index-url ")]
        if name == "--find-links" and not re.match(r"https?://|.*\$\{", value):
            value = local_url(value, [folder, Path.cwd()], is_package=False)
        values = value.split(",") if name.endswith("-binary") else [value]
        self.lines.extend(f"{name} {each.strip()}".strip() for each in values)

    def _editable(self, text: str, folder: Path) -> str:
        """Return the line for `-e TEXT`. A repository becomes a plain requirement: nobody edits a node's clone."""
        requirement = self._requirement(text, folder)
        if re.match(r"(\S+ @ )?file:", requirement):
            return "-e " + re.sub(r"^[\w.-]+ @ ", "", requirement)
        if "://" not in requirement:
            return self._editable(f"./{text}", folder)
        return requirement

    def _requirement(self, text: str, folder: Path) -> str:
        from packaging.requirements import InvalidRequirement, Requirement

        name, target, marker = re.findall(r"([\w.-]+(?:\[.*?\])?\s*@\s*)?(.*?)(\s*;\s.*|\s+;.*)?$", text)[0]
        if name:
            name = name.rstrip("@ ") + " @ "
        if marker:
            marker = " ; " + marker.strip(" ;")
        if is_file_name(target):
            raise ValueError("is a file's name, not a package's. Put -r before it to include it")
        if re.match(r"(?!file:)[\w+]+://", target):
            return remote_requirement(target, name) + marker
        if re.match(r"file:|[.~]|[^=<>;$]*/", target) or re.fullmatch(ARCHIVE, target):
            if "${" in target.replace("${PROJECT_ROOT}", ""):
                return text
            path, extras = re.findall(r"(.*?)(\[[\w\s,.-]*\])?(?:#egg=.*)?$", target)[0]
            return name + local_url(path, self._starts(folder), is_package=True) + extras.replace(" ", "") + marker
        # uv fills in variables only in URLs, where they keep credentials out of the image.
        if not name:
            text = _expanded(text)
        refuse_credential(text)
        try:
            Requirement(text)
        except InvalidRequirement:
            raise ValueError("is not a requirement. Write it like torch or numpy>=2,<3") from None
        return text

    def _starts(self, folder: Path) -> list[Path]:
        """Return the folders that a relative path may start from.

        pip starts where it is run: in the outermost file's folder or, for requirements/dev.txt, in its parent.
        """
        top = self._reading[0].parent if self._reading else folder.resolve()
        return [top, top.parent, Path.cwd()]
