"""`gpupool check`."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from gpupool.cli.common import attach, json_flag, local_flag, optional_stack_argument, print_json, print_table
from gpupool.cli.parsing import Command
from gpupool.errors import SpecError, suggest
from gpupool.util.terminal import printable, say

if TYPE_CHECKING:
    from gpupool.doctor.check import PoolCheck
    from gpupool.runner.nodes.group import NodeGroup
    from gpupool.runner.runner import Runner


@click.command(cls=Command)
@optional_stack_argument
@click.option("--pool", help="Default: every pool.")
@click.option("--nodes", type=click.IntRange(min=1), help="How many of a pool's. Default: those that are up.")
@local_flag
@json_flag
def check(stack: str | None, pool: str | None, nodes: int | None, local: bool, as_json: bool) -> None:
    """Time each GPU and the network between them, and name the outliers."""
    from gpupool.protocol.codec import encode

    runner = attach(stack, local)
    names = list(dict.fromkeys(group.pool.name for group in runner.groups))
    if pool is not None and pool not in names:
        raise SpecError(f"This stack has no pool {pool!r}. {suggest(pool, names)}")
    checks = []
    for group in runner.groups:
        if pool in (None, group.pool.name):
            checks.append(_check(runner, group, nodes))
            if not as_json:
                _print_check(checks[-1])
    if as_json:
        print_json([encode(each) for each in checks])
    sys.exit(int(any(each.problems for each in checks)))


def _check(runner: Runner, group: NodeGroup, nodes: int | None) -> PoolCheck:
    from gpupool.doctor.check import finish_check, start_check

    job = start_check(runner, group, nodes)
    say(f"Checking pool {group.pool.name}, as job {job.id}. It takes its turn in the queue.")
    try:
        found = finish_check(job, group.pool)
    except KeyboardInterrupt:
        job.cancel()
        raise
    left_out = [f"Node {each.name} was left out: it {each.unavailable}." for each in group.members if each.unavailable]
    return replace(found, problems=[*found.problems, *left_out])


def _print_check(found: PoolCheck) -> None:
    from gpupool.doctor.check import show_flops, show_speed

    print_table(
        ["NODE", "RANKS", "DEVICE", "MATRIX PRODUCT", "ALL-REDUCE INSIDE", "WITH ANOTHER NODE", "TRANSPORT"],
        (
            [
                *(node.node, node.ranks, node.model, show_flops(node.flops)),
                *(speed and show_speed(speed) for speed in (node.inside, node.to_another)),
                node.transport or None,
            ]
            for node in found.nodes
        ),
    )
    print(f"\nPool {found.pool}: {found}.", *map(printable, found.problems or ["Nothing stands out."]), sep="\n")
