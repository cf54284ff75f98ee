"""An image as a Dockerfile."""

from __future__ import annotations

import json
import re
import sys

from gpupool.errors import SpecError
from gpupool.images.compatibility import check_image, torch_backend
from gpupool.images.templating import NODE_SOURCES, render, system_values
from gpupool.spec import ImageSpec
from gpupool.spec.model import BadField


def render_dockerfile(image: ImageSpec, base: str | None = None) -> str:
    try:
        check_image(image, None, None)
    except BadField as problem:
        raise image.refusal(str(problem), "cuda") from None
    if base and not re.fullmatch(r"\w[\w.:/@-]*", base):
        raise SpecError(f"{base!r} is not a container image's name.")
    python, system = image.python or "{}.{}".format(*sys.version_info), system_values(image)
    conda = image.conda and {
        "channels": image.conda.channels,
        "dependencies": image.conda.with_python(python),
        "cuda": None if image.gpu_enabled is False else system["cuda"] or "12.9",
    }
    return render(
        "Dockerfile",
        **system,
        image=image,
        base=base or image.container or f"ubuntu:{image.release}",
        functions=render("apt.sh", **system),
        python=python,
        conda=conda and json.dumps(conda),
        conda_script=(NODE_SOURCES / "conda.py").read_text(),
        torch_build=torch_backend(image.requirements, None, None, system["cuda"], image.gpu_enabled is not False),
        command=["/bin/sh", "-c", image.command] if isinstance(image.command, str) else image.command,
    )
