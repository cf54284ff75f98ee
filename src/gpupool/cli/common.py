"""Arguments and output that several commands share."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from gpupool.errors import GpuPoolError
from gpupool.util.terminal import printable

if TYPE_CHECKING:
    from gpupool.runner.runner import Runner

STACK_HELP = "A definition's path, or its name under stacks/."
stack_argument = click.argument("stack", help=STACK_HELP)
optional_stack_argument = click.argument(
    "stack", required=False, help="Default: GPUPOOL_STACK, or the last one brought up."
)
local_flag = click.option("--local", is_flag=True, help="The rehearsal on this machine.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_flag = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
pool_option = click.option("--pool", help="Default: the first that fits.")
Repeated = list[str] | None


def attach(stack: str | None, local: bool) -> Runner:
    """A runner on a stack that is up."""
    from gpupool.stack import attachment

    keep_logins()
    return attachment.attach(stack, local)


def attach_for_results(stack: str | None, local: bool, job: str | None = None) -> Runner:
    """The same, or a runner on what a stack that is gone has left."""
    from gpupool.stack import attachment

    keep_logins()
    return attachment.attach_for_results(stack, local, job)


def keep_logins() -> None:
    """Use the connections that the last command has left open, and leave this one's for the next."""
    from gpupool.runner.nodes.client import AgentClient

    AgentClient.keeps_logins = True


def print_json(data: object) -> None:
    """Print plain data, for `--json`."""
    print(json.dumps(data, indent=2))


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Plain columns that are never wrapped or cut, so that ids can be copied and searched for."""
    lines = [list(headings)]
    for row in rows:
        lines.append(["-" if cell is None else printable(str(cell)) for cell in row])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in lines]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print such columns."""
    print(*table_lines(headings, rows), sep="\n")


def confirm(question: str, yes: bool, flag: str = "--yes") -> None:
    """Raise unless the user says yes, or has with the flag."""
    if yes:
        return
    print(f"{question} [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise GpuPoolError(f"Nothing was changed. Answer yes, or pass {flag}.")
