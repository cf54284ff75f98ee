"""Renders an image as a Dockerfile, with only the steps that it asks for."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from gpupool.errors import SpecError, argument
from gpupool.images import container_environment, packages
from gpupool.images.compatibility import check_image
from gpupool.images.container_environment import PREFIX, PYTHONS
from gpupool.images.instructions import env, run
from gpupool.images.recipe import NodeGpus, image_recipe
from gpupool.images.sending import with_sent_paths
from gpupool.protocol.recipe import Recipe
from gpupool.spec import CudaSpec, ImageSpec
from gpupool.spec.model import BadField

# uv builds a package from source where it has no wheel.
_BUILD_TOOLS = ["build-essential", "git", "python3-dev", "python3-venv"]


def container_recipe(image: ImageSpec) -> Recipe:
    """Return an image's environment for a GPU and a driver of today, since where it will run is not known."""
    try:
        check_image(image, None, None)
    except BadField as problem:
        raise image.refusal(str(problem), *(["cuda"] if image.cuda else [])) from None
    with argument("In a container,"):
        recipe = with_sent_paths(image_recipe(image, NodeGpus(present=True)))
    if recipe.get("cuda") and not image.cuda:
        # More drivers run this than CUDA 13.
        recipe["cuda"] = "12.9"
    return recipe


def render_dockerfile(image: ImageSpec, base: str | None = None) -> str:
    """Render a Dockerfile that needs no file of gpupool's. `base` is the image to start from."""
    recipe = container_recipe(image)
    tools = _BUILD_TOOLS if container_environment.needs_uv(recipe) else []
    text = _render(image, base, tools, container_environment.plain_instructions(recipe))
    comment = container_environment.context_comment(recipe)
    return f"{comment}\n{text}" if comment else text


def build_context(image: ImageSpec, base: str | None = None) -> dict[str, str]:
    """Return the Dockerfile that gpupool itself builds and the files beside it, but for the caller's packages."""
    recipe = container_recipe(image)
    text = _render(image, base, _BUILD_TOOLS, container_environment.scripted_instructions(recipe))
    return {"Dockerfile": text, **container_environment.script_files(recipe)}


def _render(image: ImageSpec, base: str | None, tools: list[str], environment: Iterator[str]) -> str:
    """Join the stages. The environment is built in one of its own, so that `tools` and headers stay behind."""
    if base and not re.fullmatch(r"\w[\w.:/@-]*", base):
        raise SpecError(f"{base!r} is not a container image's name.")
    start = base or image.container or f"ubuntu:{image.release}"
    if image.container:
        lines = [f"FROM {start}", *_runtime_stage(image, start)]
    else:
        lines = [f"FROM {start} AS runtime", *_runtime_stage(image, start)]
        lines += ["", "FROM runtime AS build", *_build_packages(image, tools, start), *environment]
        lines += ["", "FROM runtime", *_final_stage(image)]
    if image.command:
        command = ["/bin/sh", "-c", image.command] if isinstance(image.command, str) else image.command
        lines.append(f"CMD {json.dumps(command)}")
    return "\n".join(lines) + "\n"


def _runtime_stage(image: ImageSpec, start: str) -> Iterator[str]:
    libraries = packages.runtime_packages(image.cuda)
    system = packages.apt_packages(image)
    if not (image.container or image.conda):
        # uv takes the system's Python where its version is the one asked for.
        system = ["python3", *system]
    if system or libraries or not image.container:
        if not _is_ubuntu(start):
            yield "USER root"
        yield _apt_install(["ca-certificates", *system])
    if image.cuda and libraries:
        yield from _nvidia_repository(image)
        yield _cuda_install(image.cuda, libraries, start)
    if image.cuda:
        home = f"/usr/local/cuda-{image.cuda.version}"
        yield f"ENV CUDA_HOME={home} PATH={home}/bin:$PATH"
    for name, value in image.env.items():
        yield env(name, value)


def _build_packages(image: ImageSpec, tools: list[str], start: str) -> Iterator[str]:
    if tools:
        yield _apt_install(tools)
    headers = packages.build_packages(image.cuda)
    if image.cuda and headers:
        if not packages.runtime_packages(image.cuda):
            yield from _nvidia_repository(image)
        yield _cuda_install(image.cuda, headers, start)


def _final_stage(image: ImageSpec) -> Iterator[str]:
    if not image.conda:
        yield f"COPY --from=build {PYTHONS} {PYTHONS}"
    yield f"COPY --from=build {PREFIX} {PREFIX}"
    yield f"ENV PATH={PREFIX}/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility"


def _is_ubuntu(start: str) -> bool:
    """Whether a base is plain Ubuntu, which runs as root and holds no package at a version."""
    return start.startswith("ubuntu:")


def _apt_install(arguments: list[str], *after: list[str]) -> str:
    install = ["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", "--no-install-recommends", *arguments]
    return run(["apt-get", "update"], install, *after, then="rm -rf /var/lib/apt/lists/*")


def _nvidia_repository(image: ImageSpec) -> Iterator[str]:
    yield f"ADD {packages.nvidia_repository(image)}/cuda-keyring_1.1-1_all.deb /tmp/cuda-keyring.deb"
    yield run(["dpkg", "-i", "/tmp/cuda-keyring.deb"], ["rm", "/tmp/cuda-keyring.deb"])


def _cuda_install(cuda: CudaSpec, names: list[str], start: str) -> str:
    """Install NVIDIA's packages. NCCL and cuDNN 8 name their CUDA only in their version, so they are held to it."""
    held = [name for name in names if name.startswith(("libnccl", "libcudnn8"))]
    if not held:
        return _apt_install(names)
    # NVIDIA skips some minor releases, and a build for an earlier one works.
    major, minor = cuda.version.split(".")
    minors = f"[0-{minor}]" if len(minor) == 1 else "*"
    arguments = [f"{name}=*+cuda{major}.{minors}" if name in held else name for name in names]
    if not _is_ubuntu(start):
        arguments = ["--allow-downgrades", "--allow-change-held-packages", *arguments]
    return _apt_install(arguments, ["apt-mark", "hold", *held])
