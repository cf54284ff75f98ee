"""Saves environments under a name."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING

from gpupool.errors import SpecError
from gpupool.spec.image import SOFTWARE_NAME, ImageSpec, software_path
from gpupool.util.home import write_private

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from gpupool.spec.arguments import ImageArguments


def create_software_environment(name: str, **image: Unpack[ImageArguments]) -> ImageSpec:
    """Save an environment that `image=` and `software=` accept by name. Nodes build it on first use.

    Args:
        name: Letters, digits, dots and hyphens. An environment of that name is replaced.
        image: The fields of an `ImageSpec`. One of `pip`, `conda` and `container` is needed.
    """
    if not re.fullmatch(SOFTWARE_NAME, name):
        raise SpecError(f"{name!r} cannot name an environment. Use letters, digits, dots and hyphens.")
    spec = ImageSpec(**image)
    if not spec.names_environment:
        raise SpecError(f"The environment {name} is empty. Pass pip=, conda= or container=.")
    write_private(software_path(name), json.dumps({"version": 1, **spec.to_data()}, indent=2, ensure_ascii=False))
    return spec
