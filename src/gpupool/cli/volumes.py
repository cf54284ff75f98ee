"""`gpupool volume`, which lists, fills, reads and deletes a stack's volumes."""

from __future__ import annotations

import dataclasses
import datetime
from pathlib import Path

import click

from gpupool.cli.common import confirm, json_flag, local_flag, print_json, print_table, stack_argument, yes_flag
from gpupool.cli.parsing import Command, Group
from gpupool.util.terminal import say
from gpupool.util.units import count, show_bytes

volume = Group(
    "volume", "List, fill, read and delete volumes.", ["volumes.ls", "volumes.put", "volumes.get", "volumes.rm"]
)
volume_path_argument = click.argument("path", metavar="VOLUME[/PATH]")


@click.command(cls=Command)
@stack_argument
@click.argument("path", required=False, metavar="[VOLUME[/PATH]]", help="Default: list the volumes.")
@local_flag
@json_flag
def ls(stack: str, path: str | None, local: bool, as_json: bool) -> None:
    """List the stack's volumes, or the files in one."""
    from gpupool.stack.volume_access import VolumeAccess

    access = VolumeAccess(stack, local)
    if path is None:
        volumes = access.volumes.items()
        if as_json:
            print_json([{"name": name, **dataclasses.asdict(each)} for name, each in volumes])
        else:
            print_table(["VOLUME", "PLACE"], ([name, each.url] for name, each in volumes))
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


@click.command(cls=Command)
@stack_argument
@volume_path_argument
@click.argument("source", type=Path, metavar="LOCAL", help="A file, or a folder whose contents are copied.")
@local_flag
def put(stack: str, path: str, source: Path, local: bool) -> None:
    """Copy a file or a folder into a volume. Run again, it sends only what has changed."""
    from gpupool.stack.volume_access import VolumeAccess

    with VolumeAccess(stack, local).open(path, for_writing=True) as files:
        sent = files.put(source.expanduser(), into_folder=path.endswith("/"))
    say(f"Sent {count(sent, 'file')} to {path}.")


@click.command(cls=Command)
@stack_argument
@volume_path_argument
@click.argument("target", type=Path, required=False, metavar="[LOCAL]", help="Default: the path's last part.")
@local_flag
def get(stack: str, path: str, target: Path | None, local: bool) -> None:
    """Copy a volume, or a file or a folder of it, here."""
    from gpupool.stack.volume_access import VolumeAccess

    with VolumeAccess(stack, local).open(path) as files:
        print(files.get(target.expanduser() if target else Path(Path(path.removeprefix("volume:")).name)))


@click.command(cls=Command)
@stack_argument
@volume_path_argument
@local_flag
@yes_flag
def rm(stack: str, path: str, local: bool, yes: bool) -> None:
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
