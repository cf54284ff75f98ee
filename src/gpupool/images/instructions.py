"""Writes single instructions of a Dockerfile. Whatever text they are given stays text."""

from __future__ import annotations

import json
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence

from gpupool.errors import SpecError

_WIDTH = 110
# Linux limits one argument, and so one RUN, to 128 KiB. Quoting can make a text several times longer.
_RUN_BYTES = 48 << 10


def _one_line(text: str, remedy: str) -> str:
    if len(f"{text}.".splitlines()) > 1:
        raise SpecError(f"A Dockerfile cannot hold the line break in {text!r}. {remedy}")
    return text


def _wrapped(command: Sequence[str]) -> str:
    """Quote a command's words, and continue it on further lines where it is long."""
    lines = [""]
    for word in command:
        quoted = shlex.quote(_one_line(word, "Remove it."))
        if lines[-1] and len(lines[-1]) + len(quoted) > _WIDTH:
            lines.append("")
        lines[-1] = f"{lines[-1]} {quoted}".lstrip()
    return " \\\n    ".join(lines)


def run(*commands: Sequence[str], then: str | None = None) -> str:
    """Make a RUN of these commands, each a list of words. `then` is a last one, as the shell should read it."""
    parts = [_wrapped(command) for command in commands]
    if then:
        parts.append(then)
    on_one_line = " && ".join(parts)
    return "RUN " + (on_one_line if len(on_one_line) <= _WIDTH else " \\\n && ".join(parts))


def env(name: str, value: str) -> str:
    """Make an ENV whose value is taken as it is."""
    escaped = re.sub(r'([\\"$])', r"\\\1", _one_line(value, "Pass it to the job with env=."))
    return f'ENV {name}="{escaped}"'


def copy(source: str, target: str) -> str:
    """Make a COPY from the build's context."""
    if re.fullmatch(r"[\w.][\w./-]*", source + target):
        return f"COPY {source} {target}"
    return f"COPY {json.dumps([source, target])}"


def write_file(path: str, lines: Sequence[str]) -> Iterator[str]:
    """Make the RUNs that write a text file. A here-document would be plainer, but Debian 12's podman has none."""
    _one_line(path, "Rename the folder.")
    folder = posixpath.dirname(path)
    if folder != "/tmp":
        yield run(["mkdir", "-p", folder])
    for index, piece in enumerate(_in_pieces(lines)):
        words = " \\\n    ".join(["printf '%s\\n'", *map(shlex.quote, piece)])
        yield f"RUN {words} {'>>' if index else '>'} {shlex.quote(path)}"


def _in_pieces(lines: Sequence[str]) -> Iterator[list[str]]:
    piece: list[str] = []
    size = 0
    for line in lines:
        if piece and size + len(line) > _RUN_BYTES:
            yield piece
            piece = []
            size = 0
        piece.append(line)
        size += len(line) + 10
    yield piece
