"""Commands on jobs."""

from __future__ import annotations

import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.common import (
    Json,
    Local,
    OptionalStack,
    StackArgument,
    attach,
    print_json,
    print_table,
)
from gpupool.errors import SpecError
from gpupool.util.terminal import say
from gpupool.util.units import show_duration, show_usd

if TYPE_CHECKING:
    from gpupool.protocol.records import JobRecord
    from gpupool.runner.jobs.job import Job

JobArgument = Annotated[str | None, typer.Argument(metavar="[JOB]", help="Default: the latest.")]


def _job(stack: str, job: str | None, local: bool) -> Job[object]:
    from gpupool.stack.attachment import attach_for_results

    runner = attach_for_results(stack, local, job)
    if job:
        return runner.job(job)
    search = runner.finder.search()
    if not (listed := runner.jobs_of(search)):
        search.require_complete()
        raise SpecError(f"The stack {runner.inventory.name} has no jobs. Start one with `gpupool run`.")
    if search.problems:
        say("\n".join([*search.problems, f"So {listed[-1].id} may not be the latest job."]))
    return listed[-1]


def jobs(stack: OptionalStack = None, local: Local = False, as_json: Json = False) -> None:
    """List the stack's jobs."""
    from gpupool.protocol.codec import encode
    from gpupool.stack.attachment import attach_for_results

    runner = attach_for_results(stack, local)
    search = runner.finder.search()
    records = [job.record for job in runner.jobs_of(search)]
    if not records:
        search.require_complete()
    if as_json:
        print_json([encode(record) for record in records])
    else:
        _print_jobs(records)
    search.require_complete()


def _print_jobs(records: list[JobRecord]) -> None:
    from gpupool.runner.jobs.summary import cost, seconds_run

    print_table(
        ["JOB", "NAME", "STATE", "POOL", "GPUS", "SUBMITTED", "TIME", "COST"],
        (
            [
                *(record.id, record.name, record.state, record.pool, record.gpus),
                f"{datetime.datetime.fromtimestamp(record.submitted):%m-%d %H:%M}",
                show_duration(seconds_run(record)),
                show_usd(cost(record)) if record.usd_per_hour else None,
            ]
            for record in records
        ),
    )


def logs(
    stack: StackArgument,
    job: JobArgument = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job is over.")] = False,
    rank: Annotated[int | None, typer.Option(help="Only this rank, byte for byte.")] = None,
    local: Local = False,
) -> None:
    """Print a job's log."""
    from gpupool.runner.jobs.summary import failure_text

    found = _job(stack, job, local)
    found.follow(rank, wait=follow)
    if found.record.error:
        say(failure_text(found.id, found.record.error))
        raise typer.Exit(int(follow))


def dump(
    stack: StackArgument,
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Default: the latest that is running.")] = None,
    local: Local = False,
) -> None:
    """Show where each rank of a running job is, with like ranks grouped."""
    runner = attach(stack, local)
    running = [runner.job(job)] if job else [each for each in runner.jobs() if each.record.state == "running"]
    if not running:
        raise SpecError(f"The stack {runner.inventory.name} is running no job. `gpupool jobs` lists them all.")
    print(running[-1].dump())


def cancel(
    stack: StackArgument, job: Annotated[list[str], typer.Argument(metavar="JOB...")], local: Local = False
) -> None:
    """End jobs, with every process that they started."""
    runner = attach(stack, local)
    for found in map(runner.job, job):
        found.cancel()
        print(f"{found.id} {found.record.state}")


def fetch(
    stack: StackArgument,
    job: JobArgument = None,
    to: Annotated[Path | None, typer.Option(help="Default: gpupool_runs/JOB.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep it current until the job is over.")] = False,
    local: Local = False,
) -> None:
    """Copy a job's output folder here."""
    folder, fetched = _job(stack, job, local).copy_output(to, follow)
    for line in fetched.lines():
        say(line)
    print(folder)
    raise typer.Exit(1 if fetched.unseen else 0)


def dismiss(
    stack: StackArgument, job: Annotated[list[str], typer.Argument(metavar="JOB...")], local: Local = False
) -> None:
    """Give up the results of jobs, so that nothing is kept for their sake."""
    for each in job:
        _job(stack, each, local).dismiss()
        print(f"{each} dismissed")


def report(
    stack: StackArgument,
    job: JobArgument = None,
    to: Annotated[Path | None, typer.Option(help="Default: gpupool_runs/JOB/report.html.")] = None,
    local: Local = False,
) -> None:
    """Write a page of a job's attempts, its use of its nodes, its log and its files."""
    print(_job(stack, job, local).report(to))
