"""The syntax of pip's requirement files: continued lines, comments and options."""

from __future__ import annotations

import argparse
import functools
import re
import shlex
from collections.abc import Iterator
from typing import NoReturn

_SWITCHES = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")
_WITH_VALUE = {
    "--index-url": ["-i", "--pypi-url"],
    "--extra-index-url": [],
    "--find-links": ["-f"],
    "--trusted-host": [],
    "--no-binary": [],
    "--only-binary": [],
    "--index-strategy": [],
    "--requirement": ["-r"],
    "--constraint": ["-c"],
    "--editable": ["-e"],
    "--hash": [],
}


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line's number and text, with its continuations joined and its comment removed."""
    start = 1
    pieces: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        pieces.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := "".join(pieces).strip():
                yield start, joined
            start = number + 1
            pieces = []


class _OptionParser(argparse.ArgumentParser):
    """An argument parser that raises ValueError in place of ending the process."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"is not a line that pip takes: {message}. Mend it")


@functools.cache
def _parser() -> _OptionParser:
    parser = _OptionParser(add_help=False)
    for name in _SWITCHES:
        parser.add_argument(name, dest=name, action="append_const", const="")
    for name, aliases in _WITH_VALUE.items():
        parser.add_argument(name, *aliases, dest=name, action="append")
    return parser


@functools.lru_cache(4096)
def parse_options(text: str) -> list[tuple[str, str]]:
    """Return the options in a line, each as its long name and its value."""
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError("has a quote that is not closed. Close it") from None
    parsed, unknown = _parser().parse_known_args(words)
    if unknown and unknown[0] == "--no-build-isolation":
        raise ValueError("needs no --no-build-isolation: a package is built with the others in view. Remove it")
    if unknown:
        raise ValueError(f"has {unknown[0]}, which uv cannot honour in a requirement. Remove it")
    return [(name, value) for name, values in vars(parsed).items() for value in values or ()]
