"""The commands that look at all stacks: one lists them, and one removes what no stack holds."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING

import click

from gpupool.cli.common import Repeated, confirm, json_flag, print_json, print_table, yes_flag
from gpupool.cli.parsing import Command, as_list
from gpupool.errors import CouldNotLook
from gpupool.util.terminal import printable, say
from gpupool.util.units import count, show_bytes, show_duration, show_usd

if TYPE_CHECKING:
    from gpupool.stack.listing import StackOverview
    from gpupool.stack.tagged import TaggedStack

project_option = click.option("--project", help="For a cloud that has projects.")


def _row(stack: StackOverview) -> list[object]:
    unfetched = "unknown" if stack.unfetched is None else count(len(stack.unfetched), "job")
    if stack.bucket_bytes:
        unfetched += f"; bucket {show_bytes(stack.bucket_bytes)}, {show_usd(stack.bucket_usd_per_month)} a month"
    deadline = stack.deadline and f"in {show_duration(stack.deadline - time.time())}"
    prices = show_usd(stack.usd_per_hour), show_usd(stack.spent_usd)
    return [stack.stack, stack.id, stack.state, stack.nodes, *prices, deadline, unfetched, stack.project]


@click.command(cls=Command)
@click.option("--cloud", is_flag=True, help="Also ask the clouds, by tag.")
@project_option
@json_flag
def stacks(cloud: bool, project: str | None, as_json: bool) -> None:
    """List every stack that you have up, or that holds results, from any folder."""
    from gpupool.stack.listing import list_stacks

    listed, problems = list_stacks(cloud, project)
    if as_json:
        print_json([dataclasses.asdict(each) for each in listed])
    elif listed:
        headings = ["STACK", "ID", "STATE", "NODES", "AN HOUR", "SPENT", "DEADLINE", "UNFETCHED", "PROJECT"]
        print_table(headings, map(_row, listed))
    elif not problems:
        print("No stack is up." if cloud else "This machine knows of no stack. --cloud asks the clouds.")
    problems += [f"{each.stack}: {problem}" for each in listed for problem in each.problems]
    if problems:
        raise CouldNotLook("\n".join(problems))


def _describe(stack: TaggedStack, spared: str | None) -> dict[str, object]:
    found = [*map(str, stack.found)]
    return {"id": stack.id, "stack": stack.name, "usd_per_hour": stack.usd_per_hour, "spared": spared, "found": found}


@click.command(cls=Command)
@click.option("--cloud", multiple=True, callback=as_list, help="Default: each that has credentials.")
@click.option(
    "--region", multiple=True, callback=as_list, help="For a cloud that is searched region by region. Default: all."
)
@project_option
@click.option("--id", "stack_id", help="Only this stack, which you vouch is yours.")
@yes_flag
@json_flag
def sweep(
    cloud: Repeated, region: Repeated, project: str | None, stack_id: str | None, yes: bool, as_json: bool
) -> None:
    """Find what gpupool made, and remove what no stack, job or unfetched result needs. Volumes and images stay."""
    from gpupool.clouds.images import kept_notice
    from gpupool.placement.volumes import stack_key
    from gpupool.stack.images.kept import search_images
    from gpupool.stack.kept_volumes import describe_bucket, search_clouds
    from gpupool.stack.sweep import remove_left_over, why_spared
    from gpupool.stack.tagged import scan_clouds

    scan = scan_clouds(cloud or [], project, region)
    named = bool(stack_id)
    for unused in [each for each in scan.unused if each not in scan.problems]:
        say(unused)
    judged = [(each, why_spared(each, named)) for each in scan.stacks if stack_id in (None, each.id)]
    # Volumes carry no stack's id, so with --id they are those of that stack's name.
    kept, unseen = search_clouds(cloud or [], project)
    keys = {stack_key(stack.name) for stack, _ in judged}
    staying = [describe_bucket(each) for each in kept if not named or each.bucket.key in keys]
    if not named:
        images = search_images(cloud or [], project, region)
        if images.images:
            staying.append(kept_notice(map(str, images.images)))
        # It removes no image, so one that it cannot see is no failure.
        for problem in [] if scan.problems else images.problems:
            say(problem)
    if as_json:
        print_json([_describe(*each) for each in judged])
        for text in staying:
            say(text)
    else:
        for stack, spared in judged:
            heading = f"{stack.name} ({stack.id}), {show_usd(stack.usd_per_hour)} an hour: {spared or 'left over'}"
            print(printable(heading), *stack.found, sep="\n  ")
        for text in staying:
            print(text)
    doomed = [stack for stack, spared in judged if not spared]
    if doomed and (yes or not as_json):
        confirm(f"Remove the {count(sum(len(each.found) for each in doomed), 'thing')} left over?", yes)
        remove_left_over(doomed, named, whole=not scan.problems and not region)
    else:
        say("Nothing was removed.")
    scan.problems += unseen
    scan.require_complete()
