"""Commands on whole stacks."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from gpupool.cli.common import attach, confirm, json_flag, keep_logins, local_flag, print_json, stack_argument, yes_flag
from gpupool.cli.parsing import Command
from gpupool.util.terminal import printable, say
from gpupool.util.units import count, show_duration

if TYPE_CHECKING:
    from gpupool.runner.runner import Runner

T = TypeVar("T")
force_flag = click.option("--force", is_flag=True, help="End the nodes that go, even if they are at work or silent.")
everyone_flag = click.option("--everyone", is_flag=True, help="Let --force end other people's jobs too.")


def _asking_about_others(work: Callable[[bool], T], everyone: bool, yes: bool) -> T:
    """Do work that may be told to spare nobody. `--yes` does not answer for other people."""
    from gpupool.stack.colleagues import OthersWork

    try:
        return work(everyone)
    except OthersWork as others:
        if yes:
            raise
        confirm(f"{printable(others.problem)}\nGo on all the same?", False, flag="--everyone")
        return work(True)


@click.command(cls=Command)
def init() -> None:
    """Write Pulumi.yaml, stacks/ and images/ into this folder."""
    from gpupool.stack.engine import project

    for path in project.init(Path.cwd()):
        print(f"Wrote {os.path.relpath(path)}")
    print("Try: gpupool up local")


@click.command(cls=Command)
@stack_argument
@click.option("--offline", is_flag=True, help="No diff: needs no engine and no account.")
@local_flag
@json_flag
def plan(stack: str, offline: bool, local: bool, as_json: bool) -> None:
    """Show the machines, their cost, and what up would change."""
    from gpupool.stack.stack import Stack

    chosen = Stack(stack, local=local)
    if not offline and (colleague := chosen.brought_up_by):
        say(f"{colleague} has brought {chosen.name} up on these hosts, so `up` would join that and change nothing.")
        offline = True
    planned = chosen.plan(offline)
    if as_json:
        print_json(planned.to_data())
    else:
        print(planned)


@click.command(cls=Command)
@stack_argument
@yes_flag
@local_flag
@force_flag
@everyone_flag
@click.option("--wait", metavar="TIME", help="Keep trying for stock this long.")
def up(stack: str, yes: bool, local: bool, force: bool, everyone: bool, wait: str | None) -> None:
    """Plan, ask, apply, and wait until the nodes can take a job."""
    from gpupool.stack.rescue import Busy
    from gpupool.stack.stack import Stack

    keep_logins()
    chosen = Stack(stack, local=local)
    if colleague := chosen.brought_up_by:
        print(f"{chosen.name} is up already: {colleague} has brought it up on these hosts.")
        print("Your jobs join its queue. It stays as they defined it, since only they have its state.")
        return
    planned = chosen.plan()
    print(planned, flush=True)
    confirm("Apply this?", yes or not planned.changes)

    def apply(force: bool) -> Runner:
        return _asking_about_others(lambda everyone: chosen.up(wait, force, planned, everyone), everyone, yes)

    try:
        runner = apply(force)
    except Busy as busy:
        if yes:
            raise
        confirm(f"{busy}\nEnd them?", False)
        runner = apply(True)
    pools = runner.inventory.pools
    up_to = "up to " if any(pool.scaling for pool in pools) else ""
    print(f"{chosen.name} is up, with {up_to}{count(sum(pool.size for pool in pools), 'node')}.")


@click.command(cls=Command)
@stack_argument
@yes_flag
@local_flag
@force_flag
@click.option("--discard", is_flag=True, help="As --force, and give up unfetched results.")
@everyone_flag
def down(stack: str, yes: bool, local: bool, force: bool, discard: bool, everyone: bool) -> None:
    """Bring home what was not fetched, and remove the stack. Its volumes stay."""
    from gpupool.stack import known, teardown
    from gpupool.stack.rescue import consent_of
    from gpupool.stack.stack import Stack

    keep_logins()
    chosen = Stack(stack, local=local)
    by_id = known.is_id(stack) and not chosen.reference.definition
    name = stack if by_id else chosen.name
    confirm(f"Destroy the stack {name}{', with its unfetched results' if discard else ''}?", yes)
    if by_id:
        _asking_about_others(functools.partial(teardown.down_by_id, stack, consent_of(force, discard)), everyone, yes)
    else:
        _asking_about_others(functools.partial(chosen.destroy, force, discard), everyone, yes)
    print(f"{name} is down.")


@click.command(cls=Command)
@stack_argument
@click.argument("duration", help="As in 2h.")
@local_flag
def extend(stack: str, duration: str, local: bool) -> None:
    """Move the deadline later, replacing no node."""
    deadline = attach(stack, local).extend(duration)
    print(f"The nodes now end in {show_duration(deadline - time.time())}.")


# Its `-v` and `--help` are the engine's own. `gpupool -v pulumi` gives gpupool's.
@click.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
@click.pass_context
def pulumi(context: click.Context) -> None:
    """Run the engine itself, on the same state."""
    from gpupool.stack.engine import backend
    from gpupool.stack.engine.install import find_engine
    from gpupool.stack.engine.project import find_project

    arguments = context.args
    flagged = [value for flag, value in zip(arguments, arguments[1:], strict=False) if flag in ("-s", "--stack")]
    flagged += [each.removeprefix("--stack=") for each in arguments if each.startswith("--stack=")]
    project = find_project(flagged[0] if flagged else "", Path.cwd())
    stack = flagged[0] if flagged else project.selected_stack()
    env = backend.engine_environment(project, stack)
    backend.prepare(project, stack, env)
    where = [] if Path.cwd().is_relative_to(project.folder) else ["--cwd", str(project.folder)]
    sys.stdout.flush()
    os.execve(find_engine(), ["pulumi", *where, *arguments], env)
