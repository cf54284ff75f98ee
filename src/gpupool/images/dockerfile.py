"""An image as a Dockerfile."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpupool.errors import SpecError, argument
from gpupool.images.compatibility import check_image
from gpupool.images.recipe import Card, image_recipe
from gpupool.images.sending import with_sent_paths
from gpupool.images.templating import NODE_SOURCES, render, system_values
from gpupool.node import installing
from gpupool.spec import ImageSpec
from gpupool.spec.model import BadField

PREFIX, WORK, SENT = "/opt/env", "/tmp", "/opt/env/sent"
# Linux limits one argument, and so one RUN, to 128 KiB. Quoting can make a text several times longer.
_RUN_BYTES = 48 << 10


def container_recipe(image: ImageSpec) -> installing.Recipe:
    """Where it will run is not known, so it is built for a GPU and a driver of today."""
    try:
        check_image(image, None, None)
    except BadField as problem:
        raise image.refusal(str(problem), *(["cuda"] if image.cuda else [])) from None
    with argument("In a container,"):
        recipe = with_sent_paths(image_recipe(image, Card(present=True)))
    if recipe.get("cuda") and not image.cuda:
        # More drivers run this than CUDA 13.
        recipe["cuda"] = "12.9"
    return recipe


def _in_pieces(lines: list[str]) -> Iterator[list[str]]:
    piece: list[str] = []
    size = 0
    for line in lines:
        if piece and size + len(line) > _RUN_BYTES:
            yield piece
            piece, size = [], 0
        piece.append(line)
        size += len(line) + 10
    yield piece


def render_dockerfile(image: ImageSpec, base: str | None = None) -> str:
    recipe = container_recipe(image)
    if base and not re.fullmatch(r"\w[\w.:/@-]*", base):
        raise SpecError(f"{base!r} is not a container image's name.")
    system = system_values(image)
    files = {f"{SENT}/{name}": text.splitlines() for name, text in recipe.get("files", {}).items()}
    files |= {f"{WORK}/{name}": lines for name, lines in installing.requirement_files(recipe).items()}
    return render(
        "Dockerfile",
        **system,
        image=image,
        base=base or image.container or f"ubuntu:{image.release}",
        functions=render("apt.sh", **system),
        python=recipe["python"],
        conda=installing.conda_order(recipe) if image.conda else None,
        rattler=installing.RATTLER,
        conda_script=(NODE_SOURCES / "conda.py").read_text(),
        retry_script=(NODE_SOURCES / "uv_retry.py").read_text(),
        context=recipe.get("root"),
        copies=[[sent["path"], f"{SENT}/{sent['path']}"] for sent in recipe.get("sent", [])],
        files={path: list(_in_pieces(lines)) for path, lines in files.items()},
        installs=installing.steps(recipe, PREFIX, WORK, SENT),
        command=["/bin/sh", "-c", image.command] if isinstance(image.command, str) else image.command,
    )
