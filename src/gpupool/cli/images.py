"""`gpupool image`: renders an image, and builds and pushes its container. `stored_images` has the other commands."""

from __future__ import annotations

import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpupool.cli import stored_images
from gpupool.cli.common import stack_argument
from gpupool.cli.parsing import Command, Group
from gpupool.errors import GpuPoolError, argument
from gpupool.util.names import label
from gpupool.util.terminal import say

if TYPE_CHECKING:
    from gpupool.spec import ImageSpec

log = logging.getLogger(__name__)

image_argument = click.argument("image", help="An image's file or saved name, or a file that pip or conda takes.")
base_option = click.option("--base", help="The image to start from. Default: Ubuntu's.")
engine_option = click.option("--engine", help="docker or podman. Default: the first on PATH.")


def _load(image: str) -> ImageSpec:
    from gpupool.spec import find_image

    with argument(f"{image!r}"):
        return find_image(image)


def _copy_packages(image: ImageSpec, context: Path) -> None:
    """Copy the local packages that it installs, with the files that a job's snapshot would have."""
    from gpupool.images.container_environment import SENT_IN_CONTEXT
    from gpupool.images.dockerfile import container_recipe
    from gpupool.runner.packing.project import folder_files

    for sent in container_recipe(image).get("sent", []):
        source = Path(sent["source"])
        names = list(folder_files(source)) if source.is_dir() else [""]
        for name in names:
            target = context / SENT_IN_CONTEXT / sent["path"] / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, target)


@click.command(cls=Command)
@image_argument
@base_option
@click.option("--cloud-init", metavar="MACHINE_TYPE", help="A VM's user-data instead.")
def render(image: str, base: str | None, cloud_init: str | None) -> None:
    """Print the Dockerfile."""
    from gpupool.images.dockerfile import render_dockerfile
    from gpupool.images.user_data import render_setup
    from gpupool.node.cloud_config import Watch, cloud_config

    if not cloud_init:
        print(render_dockerfile(_load(image), base), end="")
        return
    from gpupool.compute import choose_cloud
    from gpupool.placement import place
    from gpupool.spec import ClusterSpec, PoolSpec

    pool = PoolSpec(cloud=choose_cloud(None, cloud_init), machine_type=cloud_init, image=_load(image))
    setup = render_setup(pool.image, place(ClusterSpec(pools={"main": pool})).pools[0].machines[0])
    print(cloud_config(setup, Watch(pool.cloud).to_json(), ["CLIENT KEY"], ("HOST KEY", "HOST KEY")), end="")


def _find_engine(engine: str | None) -> str:
    program = next(filter(shutil.which, [engine] if engine else ["docker", "podman"]), None)
    if not program:
        raise GpuPoolError(f"There is no {engine or 'docker or podman'} on PATH. Install it.")
    return program


def _build(spec: ImageSpec, files: dict[str, str], tag: str, program: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _copy_packages(spec, Path(folder))
        for name, text in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # A package's own copy may be read-only.
            path.write_text(text, encoding="utf-8")
        log.info("Building %s with %s", tag, program)
        # Standard output is for the result alone, so that a script can take it.
        if subprocess.call([program, "build", "--network=host", *options, f"--tag={tag}", folder], stdout=sys.stderr):
            raise GpuPoolError(f"{program} could not build {tag}. Its output above says why.")


@click.command(cls=Command)
@image_argument
@click.option("--tag", "-t", help="Default: gpupool- and the image's name.")
@base_option
@engine_option
def build(image: str, tag: str | None, base: str | None, engine: str | None) -> None:
    """Build the container with docker or podman."""
    from gpupool.images.dockerfile import build_context

    spec = _load(image)
    tag = tag or f"gpupool-{label(Path(image).stem)}"
    _build(spec, build_context(spec, base), tag, _find_engine(engine))
    print(tag)


@click.command(cls=Command)
@image_argument
@stack_argument
@click.option("--pool", help="Whose account and region. Default: the first on a cloud.")
@base_option
@engine_option
def push(image: str, stack: str, pool: str | None, base: str | None, engine: str | None) -> None:
    """Build the container, put it in the account's own registry, and print its name there."""
    from gpupool.images.dockerfile import build_context
    from gpupool.stack.images.pushing import Destination

    spec = _load(image)
    files = build_context(spec, base)
    program = _find_engine(engine)
    name = label(Path(image).stem)
    # Before the build, so that missing credentials do not cost one.
    destination = Destination(stored_images.cloud_pools(stack, pool)[1][0], name)
    # Nodes are x86, whatever this machine is.
    _build(spec, files, f"gpupool-{name}", program, "--platform=linux/amd64")
    print(destination.push(program, f"gpupool-{name}"))
    say(
        "Give a pool that as its image's `container`, and run `gpupool up`: its nodes then pull it with their own role."
    )


image = Group(
    "image",
    "Render, build, push and bake images, and list and remove those in your accounts.",
    ["images.render", "images.build", "images.push", "stored_images.bake", "stored_images.ls", "stored_images.rm"],
)
