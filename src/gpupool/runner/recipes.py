"""The environment that a job runs in, as a recipe for the node."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpupool.errors import SpecError, argument
from gpupool.inventory import Pool
from gpupool.node.wire import Message
from gpupool.options import Options
from gpupool.terminal import say_once

if TYPE_CHECKING:
    from gpupool.spec import ImageSpec

PYTHON = "{}.{}".format(*sys.version_info)
# pip's names for index settings, and uv's.
_INDEX_SETTINGS = {"PIP_INDEX_URL": "UV_INDEX_URL", "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL"}


def image_of(options: Options, stored: dict[str, Any] | None = None) -> ImageSpec | None:
    if not (given := options.image or options.software or stored):
        return None
    from gpupool.spec import ImageSpec, find_image

    with argument(f"The image {given!r}"):
        image = find_image(given)
    return image if isinstance(image, ImageSpec) else ImageSpec(**image)


def stated_python(image: ImageSpec) -> str | None:
    pins = [re.match(r"python\s*=+\s*(3\.\d+)", entry) for entry in (image.conda.dependencies if image.conda else [])]
    return image.python or next((pin[1] for pin in pins if pin), None)


def check_python(image: ImageSpec | None) -> None:
    """A pickled function runs only under the minor version that it was pickled by."""
    if image and (python := stated_python(image)) and python.split(".")[:2] != PYTHON.split("."):
        raise SpecError(
            f"The image has Python {python}, and a function from this Python {PYTHON} cannot run there. "
            "Leave out the image's python, or run a script with `gpupool run`."
        )


def recipe_for(pool: Pool, image: ImageSpec | None, facts: Message) -> Message:
    named = image and image.names_environment
    if not named and (pool.python or (pool.cloud == "local" and not (image and image.python))):
        return {"kind": "given", "python": pool.python or sys.executable}
    if image and image.container:
        return {"kind": "container", "image": image.container}
    from gpupool.images.compatibility import torch_backend

    python = (image and stated_python(image)) or PYTHON
    recipe = _named(image, python) if image and image.names_environment else _mirrored(python)
    gpu = bool(facts["devices"]) if not image or image.gpu_enabled is None else image.gpu_enabled
    system_cuda = image.cuda.version if image and image.cuda else None
    with argument(f"On pool {pool.name},"):
        backend = torch_backend(recipe["requirements"], facts["capability"], facts["driver"], system_cuda, gpu)
    recipe |= {"python": python, "torch_build": backend}
    if recipe["kind"] == "conda":
        older = (facts["driver"] or 580) < 580 or (facts["capability"] or 10) < 7.5
        recipe["cuda"] = (system_cuda or ("12.9" if older else "13.0")) if gpu else None
    return recipe


def _named(image: ImageSpec, python: str) -> Message:
    if image.conda:
        listed = {"channels": image.conda.channels, "dependencies": image.conda.with_python(python)}
        return {"kind": "conda", "requirements": image.requirements, **listed}
    return {"kind": "pip", "requirements": image.requirements}


def _mirrored(python: str) -> Message:
    from gpupool.runner.mirror import read_mirror
    from gpupool.runner.packages import site_stamps

    mirror = read_mirror(site_stamps())
    for note in mirror.notes:
        say_once(note)
    recipe = {"kind": "pip", "requirements": mirror.requirements, "exact": True}
    if mirror.channels:
        recipe |= {"kind": "conda", "channels": mirror.channels, "dependencies": [*mirror.conda, f"python={python}"]}
    return recipe


def sent_paths(recipe: Message) -> dict[str, Path]:
    """The caller's files and folders that the build needs, by their place in the snapshot."""
    return {each["place"]: Path(each["source"]) for each in recipe.get("sent", []) if each["place"] != "project"}


def build_secrets(recipe: Message) -> dict[str, str]:
    """The caller's index settings, and the variables that the recipe refers to. They may hold credentials."""
    if "requirements" not in recipe:
        return {}
    secrets = {uv: os.environ[pip] for pip, uv in _INDEX_SETTINGS.items() if pip in os.environ}
    secrets |= {name: value for name, value in os.environ.items() if re.match("UV_(DEFAULT_|EXTRA_)?INDEX", name)}
    for name in re.findall(r"\$\{(\w+)\}", " ".join([*recipe["requirements"], *recipe.get("channels", [])])):
        if name not in os.environ:
            raise SpecError(f"The image refers to ${{{name}}}, which is not set. Export it.")
        secrets[name] = os.environ[name]
    return secrets
