"""Commands on whole stacks."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.common import Json, Local, OptionalStack, StackArgument, Yes, attach, confirm, print_json, print_table
from gpupool.errors import CouldNotLook
from gpupool.util.terminal import printable
from gpupool.util.units import count, show_bytes, show_duration, show_usd

if TYPE_CHECKING:
    from gpupool.protocol.scaling import AllocationStatus
    from gpupool.stack.status import NodeStatus, StackStatus

Force = Annotated[bool, typer.Option("--force", help="End the nodes that go, even if they are at work or silent.")]


def init() -> None:
    """Write Pulumi.yaml, stacks/ and images/ into this folder."""
    from gpupool.stack.engine import project

    for path in project.init(Path.cwd()):
        print(f"Wrote {os.path.relpath(path)}")
    print("Try: gpupool up local")


def plan(
    stack: StackArgument,
    offline: Annotated[bool, typer.Option("--offline", help="No diff: needs no engine and no account.")] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Show the machines, their cost, and what up would change."""
    from gpupool.stack.stack import Stack

    planned = Stack(stack, local=local).plan(offline)
    if as_json:
        print_json(planned.to_data())
    else:
        print(planned)


def up(
    stack: StackArgument,
    yes: Yes = False,
    local: Local = False,
    force: Force = False,
    wait: Annotated[str | None, typer.Option(metavar="TIME", help="Keep trying for stock this long.")] = None,
) -> None:
    """Plan, ask, apply, and wait until the nodes can take a job."""
    from gpupool.stack.rescue import Busy
    from gpupool.stack.stack import Stack

    chosen = Stack(stack, local=local)
    planned = chosen.plan()
    print(planned, flush=True)
    confirm("Apply this?", yes or not planned.changes)
    try:
        runner = chosen.up(wait, force, planned)
    except Busy as busy:
        if yes:
            raise
        confirm(f"{busy}\nEnd them?", False)
        runner = chosen.up(wait, True, planned)
    pools = runner.inventory.pools
    up_to = "up to " if any(pool.scaling for pool in pools) else ""
    print(f"{chosen.name} is up, with {up_to}{count(sum(pool.size for pool in pools), 'node')}.")


def down(
    stack: StackArgument,
    yes: Yes = False,
    local: Local = False,
    force: Force = False,
    discard: Annotated[bool, typer.Option("--discard", help="As --force, and give up unfetched results.")] = False,
) -> None:
    """Bring home what was not fetched, and remove the stack. Its volumes stay."""
    from gpupool.stack import known, teardown
    from gpupool.stack.rescue import consent_of
    from gpupool.stack.stack import Stack

    chosen = Stack(stack, local=local)
    by_id = known.is_id(stack) and not chosen.reference.definition
    name = stack if by_id else chosen.name
    confirm(f"Destroy the stack {name}{', with its unfetched results' if discard else ''}?", yes)
    if by_id:
        teardown.down_by_id(stack, consent_of(force, discard))
    else:
        chosen.destroy(force, discard)
    print(f"{name} is down.")


def _percent(value: float | None) -> str | None:
    return None if value is None else f"{value:.0f}%"


def _node_row(node: NodeStatus) -> list[str | None]:
    memory = None if node.gpu_memory is None else show_bytes(node.gpu_memory)
    idle_seconds = node.idle_seconds or 0
    idle = show_duration(idle_seconds) if node.state == "up" and idle_seconds > 5 else None
    described = [node.name, node.state, node.machine_type, node.zone, node.host]
    return [*described, _percent(node.gpu_use), memory, _percent(node.cpu), idle]


def status(stack: OptionalStack = None, local: Local = False, as_json: Json = False) -> None:
    """Show the nodes, their use, the spend so far and the time left."""
    from gpupool.protocol.codec import encode
    from gpupool.stack.accounts import Accounts
    from gpupool.stack.status import stack_status

    runner = attach(stack, local)
    now = stack_status(runner, Accounts.of(runner.inventory))
    if as_json:
        print_json(encode(now))
    else:
        _print_status(now)
    if now.problems:
        raise CouldNotLook("\n".join(now.problems))


def _allocation_line(allocation: AllocationStatus) -> str | None:
    subject = f"{allocation.title}, for {', '.join(allocation.hosts)},"
    if allocation.reason:
        wait = (allocation.starts_at or 0) - time.time()
        outlook = f" It is expected to start in {show_duration(wait)}." if wait > 0 else ""
        return f"{subject} waits: {allocation.reason}.{outlook}"
    return None if allocation.seconds_left is None else f"{subject} has {show_duration(allocation.seconds_left)} left."


def _print_status(now: StackStatus) -> None:
    from gpupool.runner.jobs.summary import warnings_of

    print_table(
        ["NODE", "STATE", "MACHINE", "ZONE", "HOST", "GPU", "GPU MEMORY", "CPU", "IDLE"], map(_node_row, now.nodes)
    )
    lines = [line for line in map(_allocation_line, now.allocations) if line]
    lines += [f"Pool {pool} got no nodes. {' '.join(why.splitlines())}" for pool, why in now.refusals.items()]
    for node in now.nodes:
        lines += [node.problem] if node.state == "drained" and node.problem else []
        lines += [f"On node {node.name}, {note}." for note in node.gpu_notes]
    lines += [f"Job {job.id}: {warning}" for job in now.jobs for warning in warnings_of(job)]
    if lines:
        print("", *map(printable, lines), sep="\n")
    states = [job.state.value for job in now.jobs]
    of_those_seen = ", on the nodes that answered" if now.problems else ""
    print(f"\nJobs: {states.count('running')} running, {states.count('queued')} queued{of_those_seen}.")
    if now.spent_usd != 0:
        print(f"Spent so far: {show_usd(now.spent_usd)}, at list prices.")
    if now.seconds_left is not None:
        print(f"Time left: {show_duration(now.seconds_left)}.")
    elif any(node.state == "up" for node in now.nodes):
        print("Time left: no limit.")
    for each in now.billing_without_a_node:
        print(f"Billing with no node: {each.what}, {show_usd(each.usd_per_hour)} an hour.")


def extend(
    stack: StackArgument, duration: Annotated[str, typer.Argument(help="As in 2h.")], local: Local = False
) -> None:
    """Move the deadline later, replacing no node."""
    deadline = attach(stack, local).extend(duration)
    print(f"The nodes now end in {show_duration(deadline - time.time())}.")


def pulumi(context: typer.Context) -> None:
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
