"""Commands for those who want the container itself."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.errors import GpuPoolError, argument

if TYPE_CHECKING:
    from gpupool.spec import ImageSpec

app = typer.Typer(help="Render or build an image.", no_args_is_help=True, rich_markup_mode=None)
Image = Annotated[str, typer.Argument(metavar="IMAGE", help="A file, or a saved environment's name.")]
Base = Annotated[str | None, typer.Option(help="The image to start from. Default: Ubuntu's.")]


def _load(image: str) -> ImageSpec:
    from gpupool.spec import find_image

    with argument(f"{image!r}"):
        return find_image(image)


@app.command()
def render(
    image: Image,
    base: Base = None,
    cloud_init: Annotated[str | None, typer.Option(metavar="MACHINE_TYPE", help="A VM's user-data instead.")] = None,
) -> None:
    """Print the Dockerfile."""
    from gpupool.images.dockerfile import render_dockerfile
    from gpupool.images.user_data import Watch, render_cloud_init, render_setup

    if not cloud_init:
        return print(render_dockerfile(_load(image), base), end="")
    from gpupool.compute import choose_cloud
    from gpupool.placement import place
    from gpupool.spec import ClusterSpec, PoolSpec

    pool = PoolSpec(cloud=choose_cloud(None, cloud_init), machine_type=cloud_init, image=_load(image))
    setup = render_setup(pool.image, place(ClusterSpec(pools={"main": pool})).pools[0].machines[0])
    print(render_cloud_init(setup, Watch(pool.cloud), "CLIENT KEY", ("HOST KEY", "HOST KEY")), end="")


@app.command()
def build(
    image: Image,
    tag: Annotated[str | None, typer.Option("--tag", "-t", help="Default: gpupool- and the image's name.")] = None,
    base: Base = None,
    engine: Annotated[str | None, typer.Option(help="docker or podman. Default: the first on PATH.")] = None,
) -> None:
    """Build the container with docker or podman."""
    from gpupool.images.dockerfile import render_dockerfile
    from gpupool.names import label

    dockerfile, tag = render_dockerfile(_load(image), base), tag or f"gpupool-{label(Path(image).stem)}"
    if not (program := next(filter(shutil.which, [engine] if engine else ["docker", "podman"]), None)):
        raise GpuPoolError(f"There is no {engine or 'docker or podman'} on PATH. Install it.")
    with tempfile.TemporaryDirectory() as context:
        Path(context, "Dockerfile").write_text(dockerfile, encoding="utf-8")
        if subprocess.call([program, "build", "--network=host", f"--tag={tag}", context]):
            raise GpuPoolError(f"{program} could not build {image}. Its output above says why.")
    print(tag)
