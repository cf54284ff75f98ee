"""The commands on the images in a cloud account: `gpupool image bake`, `ls` and `rm`."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING

import click

from gpupool.cli.common import Repeated, confirm, json_flag, print_json, print_table, stack_argument, yes_flag
from gpupool.cli.parsing import Command, as_list
from gpupool.cli.sweep import project_option
from gpupool.errors import CouldNotLook, SpecError, suggest
from gpupool.util.terminal import say
from gpupool.util.units import show_bytes, show_usd

if TYPE_CHECKING:
    from gpupool.placement import Placement, PoolPlacement
    from gpupool.stack.images.kept import KeptImage

clouds_option = click.option("--cloud", multiple=True, callback=as_list, help="Default: each that has credentials.")
regions_option = click.option("--region", multiple=True, callback=as_list, help="Default: all.")


def cloud_pools(stack: str, name: str | None) -> tuple[Placement, list[PoolPlacement]]:
    """A definition's placement, and its pool of this name or else all that are on a cloud."""
    from gpupool.stack.stack import Stack

    placement = Stack(stack).placement
    names = [pool.name for pool in placement.pools]
    if name is not None and name not in names:
        raise SpecError(f"The stack {stack} has no pool {name!r}. {suggest(name, names)}")
    pools = [pool for pool in placement.pools if pool.machines and name in (None, pool.name)]
    if not pools:
        which = f"Pool {name} is not" if name else f"No pool of {stack} is"
        raise SpecError(f"{which} on a cloud, and only a cloud account keeps images. Name one that is.")
    return placement, pools


@click.command(cls=Command)
@stack_argument
@click.argument("pool", required=False, help="Default: each that has `bake: true`.")
def bake(stack: str, pool: str | None) -> None:
    """Make the machine image now, in the pool's regions."""
    from gpupool.stack.images.baking import images_of

    placement, pools = cloud_pools(stack, pool)
    baking = [each for each in pools if each.spec.bake]
    if not baking:
        raise SpecError(f"Pool {pools[0].name} would not boot from the image. Give it `bake: true`.")
    for image in [image for each in baking for image in images_of(placement, each)]:
        made = image.ensure()
        print(f"Pool {image.blueprint.pool_name}: {made.name} is ready in {image.region}.", flush=True)


def _row(image: KeptImage) -> list[object]:
    stored = image.stored
    size = None if stored.size is None else show_bytes(stored.size)
    made = stored.created and time.strftime("%Y-%m-%d", time.localtime(stored.created))
    users = "unknown" if image.users is None else ", ".join(image.users) or None
    place = [stored.cloud, stored.region or "all"]
    contents = stored.description or stored.id
    return [stored.name, *place, stored.state, size, show_usd(stored.usd_per_month), made, users, contents]


@click.command(cls=Command)
@clouds_option
@regions_option
@project_option
@json_flag
def ls(cloud: Repeated, region: Repeated, project: str | None, as_json: bool) -> None:
    """List the baked images and pushed containers in your accounts, with their prices and users."""
    from gpupool.stack.images.kept import search_images

    search = search_images(cloud or [], project, region)
    if as_json:
        print_json(
            [
                {**dataclasses.asdict(each.stored), "usd_per_month": each.stored.usd_per_month, "users": each.users}
                for each in search.images
            ]
        )
    elif search.images:
        headings = ["IMAGE", "CLOUD", "REGION", "STATE", "SIZE", "A MONTH", "MADE", "USED BY", "CONTENTS"]
        print_table(headings, map(_row, search.images))
    elif not search.problems:
        print("There is no image.")
    if search.problems:
        raise CouldNotLook("\n".join(search.problems))


@click.command(cls=Command)
@click.argument(
    "names",
    nargs=-1,
    callback=as_list,
    required=True,
    metavar="IMAGE...",
    help="A name from `gpupool image ls`, or an id.",
)
@clouds_option
@regions_option
@project_option
@yes_flag
def rm(names: list[str], cloud: Repeated, region: Repeated, project: str | None, yes: bool) -> None:
    """Delete images, in every region that has a copy. One that a pool has a node on is refused."""
    from gpupool.stack.images import kept

    search = kept.search_images(cloud or [], project, region)
    doomed = [image for name in dict.fromkeys(names) for image in search.named(name)]
    kept.refuse_if_used(doomed, search.problems)
    confirm("\n  ".join(["Delete these?", *map(str, doomed)]) + "\n", yes)
    if not yes:
        # The user may have taken long to agree.
        search = kept.search_images(cloud or [], project, region)
        ids = {image.stored.id for image in doomed}
        kept.refuse_if_used([image for image in search.images if image.stored.id in ids], search.problems)
    for image in doomed:
        kept.remove(image.stored)
        say(f"Deleted {image.stored}.")
    if search.problems:
        raise CouldNotLook("\n".join(["There may be more copies.", *search.problems]))
