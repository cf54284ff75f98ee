"""`gpupool events`, which shows what has happened to a stack's nodes and jobs."""

from __future__ import annotations

import datetime

import click

from gpupool.cli.common import (
    attach_for_results,
    json_flag,
    local_flag,
    optional_stack_argument,
    print_json,
    print_table,
)
from gpupool.cli.parsing import Command
from gpupool.errors import CouldNotLook, NodeError


@click.command(cls=Command)
@optional_stack_argument
@click.argument(
    "subject", required=False, metavar="[JOB_OR_NODE]", help="A job's name or id, or a node's name. Default: all."
)
@click.option("--last", type=click.IntRange(min=1), default=200, show_default=True, help="How many to show.")
@local_flag
@json_flag
def events(stack: str | None, subject: str | None, last: int, local: bool, as_json: bool) -> None:
    """Show what has happened to nodes and jobs, and why."""
    from gpupool.protocol.codec import encode
    from gpupool.runner.jobs.events import gather_events
    from gpupool.runner.jobs.finder import NoSuchJob
    from gpupool.util.log import ignoring

    runner = attach_for_results(stack, local)
    if subject and not any(subject in (*group.node_names, group.agents[0].node.name) for group in runner.groups):
        # The events of a job or a node outlast it.
        with ignoring(f"looking for a job called {subject}", NoSuchJob, NodeError):
            subject = runner.job(subject).id
    found = gather_events(runner.finder, subject, last)
    if as_json:
        print_json([encode(event) for event in found.events])
    else:
        rows = [[_time(event.at), event.subject, event.kind, event.detail] for event in found.events]
        print_table(["TIME", "SUBJECT", "EVENT", "DETAIL"], rows)
    if found.problems:
        raise CouldNotLook("\n".join(found.problems))


def _time(at: float) -> str:
    return f"{datetime.datetime.fromtimestamp(at):%m-%d %H:%M:%S}"
