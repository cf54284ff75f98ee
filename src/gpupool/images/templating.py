"""Fills the templates. Every value passes a filter that keeps it text where it lands."""

from __future__ import annotations

import functools
import json
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2

from gpupool.errors import SpecError
from gpupool.images.packages import build_packages, runtime_packages
from gpupool.spec import ImageSpec

NODE_SOURCES = Path(__file__).parents[1] / "node"
NVIDIA_REPOSITORY = "https://developer.download.nvidia.com/compute/cuda/repos"


def _env_value(text: str) -> str:
    if len(f"{text}.".splitlines()) > 1:
        raise SpecError(f"A Dockerfile cannot hold the line break in {text!r}. Pass it to the job with env=.")
    return '"' + re.sub(r'([\\"$])', r"\\\1", text) + '"'


def _printf(text: str | list[str]) -> str:
    """A shell command, over continued lines, that prints this text."""
    lines = text.strip().split("\n") if isinstance(text, str) else text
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
    templates.filters |= {"sh": shlex.quote, "words": shlex.join, "env": _env_value, "printf": _printf}
    templates.filters["json"] = functools.partial(json.dumps, ensure_ascii=False)
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.j2").render(values)


def system_values(image: ImageSpec) -> dict[str, Any]:
    mirror = image.cuda and image.cuda.repository
    return {
        "repository": mirror or f"{NVIDIA_REPOSITORY}/ubuntu{image.release.replace('.', '')}/x86_64",
        "cuda": image.cuda and image.cuda.version,
        "runtime": runtime_packages(image.cuda),
        "build": build_packages(image.cuda),
        "apt": image.apt + ["build-essential"] * bool(image.cuda and "nvcc" in image.cuda.libraries),
    }
