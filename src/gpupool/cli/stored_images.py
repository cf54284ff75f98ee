"""The commands on the images in a cloud account: `gpupool image bake`, `ls` and `rm`."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.common import Json, Repeated, StackArgument, Yes, confirm, print_json, print_table
from gpupool.cli.sweep import ProjectOption
from gpupool.errors import CouldNotLook, SpecError, suggest
from gpupool.util.terminal import say
from gpupool.util.units import show_bytes, show_usd

if TYPE_CHECKING:
    from gpupool.placement import Placement, PoolPlacement
    from gpupool.stack.images.kept import KeptImage

CloudsOption = Annotated[Repeated, typer.Option("--cloud", help="Default: each that has credentials.")]
RegionsOption = Annotated[Repeated, typer.Option("--region", help="Default: all.")]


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


def bake(
    stack: StackArgument,
    pool: Annotated[str | None, typer.Argument(metavar="[POOL]", help="Default: each that has `bake: true`.")] = None,
) -> None:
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


def ls(
    cloud: CloudsOption = None, region: RegionsOption = None, project: ProjectOption = None, as_json: Json = False
) -> None:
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


def rm(
    names: Annotated[list[str], typer.Argument(metavar="IMAGE...", help="A name from `gpupool image ls`, or an id.")],
    cloud: CloudsOption = None,
    region: RegionsOption = None,
    project: ProjectOption = None,
    yes: Yes = False,
) -> None:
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
