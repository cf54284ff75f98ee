"""`gpupool status`, once or live."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

import click

from gpupool.cli.common import attach, json_flag, local_flag, optional_stack_argument, print_json, table_lines
from gpupool.cli.parsing import Command
from gpupool.errors import CouldNotLook, SpecError
from gpupool.util.terminal import printable
from gpupool.util.units import show_bytes, show_duration, show_usd

if TYPE_CHECKING:
    from gpupool.protocol.records import JobRecord
    from gpupool.protocol.scaling import AllocationStatus
    from gpupool.runner.runner import Runner
    from gpupool.stack.status import NodeStatus, StackStatus

MOST_JOBS = 20
WATCH_SECONDS = 2
# A cloud is slow to list all that a stack has, and limits how often it is asked.
COSTS_SECONDS = 30
# What fits a terminal of 80 columns comes first, since `--watch` cuts the rest off.
_NODE_HEADINGS = ["NODE", "STATE", "GPU", "GPU MEMORY", "CPU", "IDLE", "MACHINE", "ZONE", "HOST"]


@click.command(cls=Command)
@optional_stack_argument
@click.option("--watch", "-w", is_flag=True, help="Keep it current on one screen, until Ctrl-C.")
@local_flag
@json_flag
def status(stack: str | None, watch: bool, local: bool, as_json: bool) -> None:
    """Show the nodes, their use, the jobs, the spend so far and the time left."""
    from gpupool.protocol.codec import encode
    from gpupool.stack.accounts import Accounts
    from gpupool.stack.status import stack_status

    if watch and (as_json or not sys.stdout.isatty()):
        raise SpecError("--watch draws on a terminal. For a program or a file, run `gpupool status --json` in a loop.")
    runner = attach(stack, local)
    if watch:
        _watch(runner)
        return
    now = stack_status(runner, Accounts.of(runner.inventory))
    if as_json:
        print_json(encode(now))
    else:
        print(as_text(now))
    if now.problems:
        raise CouldNotLook("\n".join(now.problems))


def as_text(now: StackStatus) -> str:
    """What the command prints without `--watch`."""
    sections = [_node_lines(now), _remarks(now), _shortened(_job_lines(now), MOST_JOBS + 1), _totals(now)]
    return "\n".join(_joined(sections))


def _watch(runner: Runner) -> None:
    from rich.live import Live
    from rich.text import Text

    from gpupool.stack.accounts import Accounts
    from gpupool.stack.status import look_at_costs, stack_status
    from gpupool.util.log import ignoring

    accounts = Accounts.of(runner.inventory)
    with ignoring("watching a stack", KeyboardInterrupt), Live(screen=True, auto_refresh=False) as live:
        live.update(Text(f"Asking the nodes of {runner.inventory.name} ..."), refresh=True)
        costs, costs_at = look_at_costs(runner, accounts), time.monotonic()
        while True:
            if time.monotonic() - costs_at > COSTS_SECONDS:
                costs, costs_at = look_at_costs(runner, accounts), time.monotonic()
            lines = _screen(stack_status(runner, accounts, costs), live.console.height)
            live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)
            time.sleep(WATCH_SECONDS)


def _screen(now: StackStatus, height: int) -> list[str]:
    """The lines of `--watch`, no more than `height`. The totals come first, and the rest share what is left."""
    top = [f"Stack {now.stack} at {time.strftime('%H:%M:%S')}. Ctrl-C leaves.", *_totals(now)]
    problems = [printable(" ".join(problem.splitlines())) for problem in now.problems]
    sections = [section for section in (_node_lines(now), _job_lines(now), [*problems, *_remarks(now)]) if section]
    room = height - len(top) - len(sections)
    # The shortest first, so that it leaves what it does not need to the others.
    for place, index in enumerate(sorted(range(len(sections)), key=lambda index: len(sections[index]))):
        sections[index] = _shortened(sections[index], max(room // (len(sections) - place), 2))
        room -= len(sections[index])
    return _joined([top, *sections])[:height]


def _shortened(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"... and {len(lines) - most + 1} more"]


def _joined(sections: list[list[str]]) -> list[str]:
    """The sections that have lines, with an empty one between them."""
    return [line for section in sections if section for line in ["", *section]][1:]


def _percent(value: float | None) -> str | None:
    return None if value is None else f"{value:.0f}%"


def _node_row(node: NodeStatus) -> list[str | None]:
    memory = None
    if node.gpu_memory is not None:
        memory = f"{show_bytes(node.gpu_memory)} of {show_bytes(node.gpu_memory_total or 0)}"
    idle_seconds = node.idle_seconds or 0
    idle = show_duration(idle_seconds) if node.state == "up" and idle_seconds > 5 else None
    use = [_percent(node.gpu_use), memory, _percent(node.cpu), idle]
    return [node.name, node.state, *use, node.machine_type, node.zone, node.host]


def _node_lines(now: StackStatus) -> list[str]:
    return table_lines(_NODE_HEADINGS, map(_node_row, now.nodes))


def _job_row(job: JobRecord) -> list[object]:
    from gpupool.runner.jobs.summary import note_on, seconds_run

    return [job.id, job.name, job.state, job.login, job.gpus, show_duration(round(seconds_run(job))), note_on(job)]


def _job_lines(now: StackStatus) -> list[str]:
    running_first = sorted(now.jobs, key=lambda job: job.state != "running")
    headings = ["JOB", "NAME", "STATE", "USER", "GPUS", "TIME", "NOTE"]
    return table_lines(headings, map(_job_row, running_first)) if now.jobs else []


def _allocation_line(allocation: AllocationStatus) -> str | None:
    subject = f"{allocation.title}, for {', '.join(allocation.hosts)},"
    if allocation.reason:
        wait = (allocation.starts_at or 0) - time.time()
        outlook = f" It is expected to start in {show_duration(wait)}." if wait > 0 else ""
        return f"{subject} waits: {allocation.reason}.{outlook}"
    return None if allocation.seconds_left is None else f"{subject} has {show_duration(allocation.seconds_left)} left."


def _remarks(now: StackStatus) -> list[str]:
    from gpupool.runner.jobs.summary import warnings_of

    lines = [line for line in map(_allocation_line, now.allocations) if line]
    lines += [f"Pool {pool} got no nodes. {' '.join(why.splitlines())}" for pool, why in now.refusals.items()]
    for node in now.nodes:
        lines += [node.problem] if node.state == "drained" and node.problem else []
        lines += [f"On node {node.name}, {note}." for note in node.gpu_notes]
    lines += [f"Job {job.id}: {warning}" for job in now.jobs for warning in warnings_of(job)]
    return list(map(printable, lines))


def _totals(now: StackStatus) -> list[str]:
    states = [job.state.value for job in now.jobs]
    of_those_seen = ", on the nodes that answered" if now.problems else ""
    lines = [f"Jobs: {states.count('running')} running, {states.count('queued')} queued{of_those_seen}."]
    if now.ended:
        lines[0] += f" Over: {', '.join(f'{number} {state}' for state, number in now.ended.items())}."
    if now.spent_usd == 0:
        lines.append("Spent so far: nothing.")
    else:
        rate = f" It costs {show_usd(now.usd_per_hour)} an hour now." if now.usd_per_hour else ""
        lines.append(f"Spent so far: {show_usd(now.spent_usd)}, at list prices.{rate}")
    if now.seconds_left is not None:
        lines.append(f"Time left: {show_duration(now.seconds_left)}.")
    elif any(node.state == "up" for node in now.nodes):
        lines.append("Time left: no limit.")
    for each in now.billing_without_a_node:
        lines.append(f"Billing with no node: {each.what}, {show_usd(each.usd_per_hour)} an hour.")
    return lines
