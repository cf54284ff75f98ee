"""Fills the templates of a node's user-data. Every value passes a filter that keeps it text where it lands."""

from __future__ import annotations

import functools
import shlex
from pathlib import Path

import jinja2

NODE_SOURCES = Path(__file__).parents[1] / "node"


def _printf(lines: list[str]) -> str:
    """Make a shell command, over continued lines, that prints these lines."""
    return " \\\n    ".join(["printf '%s\\n'", *map(shlex.quote, lines)])


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gpupool.images"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"sh": shlex.quote, "words": shlex.join, "printf": _printf}
    return templates


def render(template: str, **values: object) -> str:
    """Fill one of the templates, named without its `.j2`."""
    return _templates().get_template(f"{template}.j2").render(values)
