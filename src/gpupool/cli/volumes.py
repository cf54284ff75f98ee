"""`gpupool volume`, which lists, fills, reads and deletes a stack's volumes."""

from __future__ import annotations

import datetime
from pathlib import Path
from typing import Annotated

import typer

from gpupool.cli.common import Json, Local, StackArgument, Yes, confirm, print_json, print_table
from gpupool.cli.verbose import with_verbose_flag
from gpupool.util.terminal import say
from gpupool.util.units import count, show_bytes

app = typer.Typer(no_args_is_help=True, help="List, fill, read and delete volumes.", rich_markup_mode=None)
VolumePath = Annotated[str, typer.Argument(metavar="VOLUME[/PATH]")]


@app.command()
@with_verbose_flag
def ls(
    stack: StackArgument,
    path: Annotated[str | None, typer.Argument(metavar="[VOLUME[/PATH]]", help="Default: list the volumes.")] = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """List the stack's volumes, or the files in one."""
    from gpupool.stack.volume_access import VolumeAccess

    access = VolumeAccess(stack, local)
    if path is None:
        volumes = access.volumes.items()
        if as_json:
            print_json([{"name": name, **volume.model_dump()} for name, volume in volumes])
        else:
            print_table(["VOLUME", "PLACE"], ([name, volume.url] for name, volume in volumes))
        return
    with access.open(path) as files:
        listed = sorted(files.list().files.items())
    if as_json:
        print_json([{"name": name, "size": file.size, "modified": file.modified / 1e9} for name, file in listed])
        return
    print_table(
        ["SIZE", "MODIFIED", "NAME"],
        (
            [show_bytes(file.size), f"{datetime.datetime.fromtimestamp(file.modified / 1e9):%Y-%m-%d %H:%M}", name]
            for name, file in listed
        ),
    )


@app.command()
@with_verbose_flag
def put(
    stack: StackArgument,
    path: VolumePath,
    source: Annotated[Path, typer.Argument(metavar="LOCAL", help="A file, or a folder whose contents are copied.")],
    local: Local = False,
) -> None:
    """Copy a file or a folder into a volume. Run again, it sends only what has changed."""
    from gpupool.stack.volume_access import VolumeAccess

    with VolumeAccess(stack, local).open(path, for_writing=True) as files:
        sent = files.put(source.expanduser(), into_folder=path.endswith("/"))
    say(f"Sent {count(sent, 'file')} to {path}.")


@app.command()
@with_verbose_flag
def get(
    stack: StackArgument,
    path: VolumePath,
    target: Annotated[Path | None, typer.Argument(metavar="[LOCAL]", help="Default: the path's last part.")] = None,
    local: Local = False,
) -> None:
    """Copy a volume, or a file or a folder of it, here."""
    from gpupool.stack.volume_access import VolumeAccess

    with VolumeAccess(stack, local).open(path) as files:
        print(files.get(target.expanduser() if target else Path(Path(path.removeprefix("volume:")).name)))


@app.command()
@with_verbose_flag
def rm(stack: StackArgument, path: VolumePath, local: Local = False, yes: Yes = False) -> None:
    """Delete a volume, or a file or a folder of it. Nothing else ever deletes a volume."""
    from gpupool.stack.volume_access import VolumeAccess

    access = VolumeAccess(stack, local)
    with access.open(path) as files:
        listing = files.list()
        what = f"{count(len(listing.files), 'file')} ({show_bytes(listing.size)})"
        confirm(f"Delete {what} of {path}, in {access.url_of(path)}?", yes)
        files.remove(listing)
    say(f"Deleted {what} of {path}.")
    if access.remove_bucket_if_empty(path):
        say("That was the last of the volumes' bucket, which is deleted too.")
