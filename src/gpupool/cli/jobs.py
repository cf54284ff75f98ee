"""Commands on jobs."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpupool.cli.common import (
    Repeated,
    attach,
    attach_for_results,
    local_flag,
    stack_argument,
)
from gpupool.cli.listing import is_called, name_pattern_option
from gpupool.cli.parsing import Command, as_list
from gpupool.errors import SpecError
from gpupool.util.terminal import say

if TYPE_CHECKING:
    from gpupool.runner.jobs.job import Job
    from gpupool.runner.runner import Runner

_NAMED = "A name, an id, or the end of an id."
job_argument = click.argument("job", required=False, help=f"{_NAMED} Default: your latest.")
jobs_argument = click.argument("job", nargs=-1, callback=as_list, required=True, metavar="JOB...", help=_NAMED)


def _job(stack: str, job: str | None, local: bool) -> Job[object]:

    runner = attach_for_results(stack, local, job)
    if job:
        return runner.job(job)
    search = runner.finder.search()
    if not (listed := runner.jobs_of(search)):
        search.require_complete()
        raise SpecError(f"The stack {runner.inventory.name} has no jobs. Start one with `gpupool run`.")
    latest = _own_latest(listed)
    if search.problems:
        say("\n".join([*search.problems, f"So {latest.id} may not be the latest job."]))
    return latest


def _job_to_end(runner: Runner, text: str) -> Job[object]:
    from gpupool.runner.jobs.job import Job

    return Job(runner.finder, runner.finder.find(text, to_end=True))


def _own_latest(oldest_first: list[Job[object]]) -> Job[object]:
    """The user's latest of these jobs, or with none anyone's."""
    from gpupool.runner.jobs.naming import is_own

    return next((job for job in reversed(oldest_first) if is_own(job.record)), oldest_first[-1])


@click.command(cls=Command)
@stack_argument
@job_argument
@click.option("--follow", "-f", is_flag=True, help="Until the job is over.")
@click.option("--rank", type=int, help="Only this rank, byte for byte.")
@local_flag
def logs(stack: str, job: str | None, follow: bool, rank: int | None, local: bool) -> None:
    """Print a job's log."""
    from gpupool.runner.jobs.summary import failure_text

    found = _job(stack, job, local)
    found.follow(rank, wait=follow)
    if found.record.error:
        say(failure_text(found.record, found.record.error))
        sys.exit(int(follow))


@click.command(cls=Command)
@stack_argument
@click.argument("job", required=False, help=f"{_NAMED} Default: your latest that runs.")
@local_flag
def dump(stack: str, job: str | None, local: bool) -> None:
    """Show where each rank of a running job is, with like ranks grouped."""
    runner = attach(stack, local)
    running = [runner.job(job)] if job else [each for each in runner.jobs() if each.record.state == "running"]
    if not running:
        raise SpecError(f"The stack {runner.inventory.name} is running no job. `gpupool jobs` lists them all.")
    print(_own_latest(running).dump())


@click.command(cls=Command)
@stack_argument
@click.argument("job", nargs=-1, callback=as_list, metavar="[JOB]...", help=_NAMED)
@click.option("--all", "all_jobs", is_flag=True, help="All of yours that are queued or running.")
@name_pattern_option
@click.option("--everyone", is_flag=True, help="With --all: other people's too.")
@local_flag
def cancel(stack: str, job: Repeated, all_jobs: bool, name: str | None, everyone: bool, local: bool) -> None:
    """End jobs, with every process that they started."""
    from gpupool.runner.jobs.naming import is_own, titles_of

    if bool(job) == all_jobs:
        raise SpecError("Name the jobs to cancel, or pass --all for all of yours. Do one of the two.")
    if job and (name or everyone):
        raise SpecError("--name and --everyone go with --all. To cancel one job, give its name in place of its id.")
    runner = attach(stack, local)
    if job:
        _cancel([_job_to_end(runner, each) for each in job])
        return
    search = runner.finder.search()
    active = [each for each in runner.jobs_of(search) if each.is_active and is_called(each.record, name)]
    chosen = [each for each in active if everyone or is_own(each.record)]
    _cancel(chosen)
    if others := [each.record for each in active if not (everyone or is_own(each.record))]:
        say(f"Other people's jobs go on: {titles_of(others)}. --everyone ends those too.")
    search.require_complete()
    if not active:
        say(f"No job{f' called {name}' if name else ''} is queued or running.")


def _cancel(jobs: list[Job[object]]) -> None:
    # The queued ones first, from the back, so that none starts in the place of another.
    for job in sorted(jobs, key=lambda job: (job.record.state == "running", -job.record.submitted)):
        job.tracker.cancel()
    for job in jobs:
        job.cancel()
        print(f"{job.id} {job.record.state}")


@click.command(cls=Command)
@stack_argument
@job_argument
@click.option("--to", type=Path, help="Default: gpupool_runs/JOB.")
@click.option("--follow", "-f", is_flag=True, help="Keep it current until the job is over.")
@local_flag
def fetch(stack: str, job: str | None, to: Path | None, follow: bool, local: bool) -> None:
    """Copy a job's output folder here."""
    folder, fetched = _job(stack, job, local).copy_output(to, follow)
    for line in fetched.lines():
        say(line)
    print(folder)
    sys.exit(1 if fetched.unseen else 0)


@click.command(cls=Command)
@stack_argument
@jobs_argument
@local_flag
def dismiss(stack: str, job: list[str], local: bool) -> None:
    """Give up the results of jobs, so that nothing is kept for their sake."""

    for found in [_job_to_end(attach_for_results(stack, local, each), each) for each in job]:
        found.dismiss()
        print(f"{found.id} dismissed")


@click.command(cls=Command)
@stack_argument
@job_argument
@click.option("--to", type=Path, help="Default: gpupool_runs/JOB/report.html.")
@local_flag
def report(stack: str, job: str | None, to: Path | None, local: bool) -> None:
    """Write a page of a job's attempts, its use of its nodes, its log and its files."""
    print(_job(stack, job, local).report(to))
