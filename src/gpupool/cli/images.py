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
Image = Annotated[
    str, typer.Argument(metavar="IMAGE", help="An image's file or saved name, or a file that pip or conda takes.")
]
Base = Annotated[str | None, typer.Option(help="The image to start from. Default: Ubuntu's.")]


def _load(image: str) -> ImageSpec:
    from gpupool.spec import find_image

    with argument(f"{image!r}"):
        return find_image(image)


def _fill_context(image: ImageSpec, context: Path) -> None:
    """Copy the local packages that it installs, with the files that a job's snapshot would have."""
    from gpupool.images.dockerfile import container_recipe
    from gpupool.runner.project import folder_files

    context.mkdir()
    for sent in container_recipe(image).get("sent", []):
        source = Path(sent["source"])
        names = list(folder_files(source)) if source.is_dir() else [""]
        for name in names:
            target = context / sent["path"] / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, target)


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

    spec = _load(image)
    dockerfile, tag = render_dockerfile(spec, base), tag or f"gpupool-{label(Path(image).stem)}"
    if not (program := next(filter(shutil.which, [engine] if engine else ["docker", "podman"]), None)):
        raise GpuPoolError(f"There is no {engine or 'docker or podman'} on PATH. Install it.")
    with tempfile.TemporaryDirectory() as folder:
        context, file = Path(folder, "context"), Path(folder, "Dockerfile")
        file.write_text(dockerfile, encoding="utf-8")
        _fill_context(spec, context)
        if subprocess.call([program, "build", "--network=host", f"--tag={tag}", f"--file={file}", context]):
            raise GpuPoolError(f"{program} could not build {image}. Its output above says why.")
    print(tag)
