"""Commands on jobs."""

from __future__ import annotations

import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpupool.cli.common import (
    Json,
    Local,
    OptionalStack,
    PoolOption,
    Repeated,
    StackArgument,
    attach,
    print_json,
    print_table,
)
from gpupool.errors import SpecError
from gpupool.terminal import say
from gpupool.units import show_duration, show_usd

if TYPE_CHECKING:
    from gpupool.node.folders import Record
    from gpupool.runner import Job

JobArgument = Annotated[str | None, typer.Argument(metavar="[JOB]", help="Default: the latest.")]


def _job(stack: str, job: str | None, local: bool) -> Job[Any]:
    from gpupool.stack.attachment import attach_for_results

    runner = attach_for_results(stack, local, job)
    if job:
        return runner.job(job)
    search = runner.directory.search()
    if not (listed := runner.jobs_of(search)):
        search.require_complete()
        raise SpecError(f"The stack {runner.inventory.name} has no jobs. Start one with `gpupool run`.")
    if search.problems:
        say("\n".join([*search.problems, f"So {listed[-1].id} may not be the latest job."]))
    return listed[-1]


def run(
    stack: StackArgument,
    command: Annotated[
        list[str], typer.Argument(metavar="-- SCRIPT [ARGS]", help="A script, -m MODULE, or a program.")
    ],
    gpus: Annotated[int | None, typer.Option(help="Default: all of the pool.")] = None,
    nodes: Annotated[int | None, typer.Option(help="Default: as few as hold the GPUs.")] = None,
    gpu_type: Annotated[str | None, typer.Option(help="Chooses the pool.")] = None,
    pool: PoolOption = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run it once, as a Ray driver.")] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id and return.")] = False,
    image: Annotated[str | None, typer.Option(help="An image's file or name.")] = None,
    env: Annotated[Repeated, typer.Option(metavar="NAME=VALUE", help="Set a variable.")] = None,
    secret: Annotated[Repeated, typer.Option(metavar="NAME", help="Pass a variable on, in memory only.")] = None,
    include: Annotated[Repeated, typer.Option(metavar="PATH", help="Send an ignored file too.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="End it after this long.")] = None,
    retries: Annotated[int, typer.Option(help="Reruns after a lost node or a spot notice.")] = 0,
    retry_on_error: Annotated[bool, typer.Option("--retry-on-error", help="Also after its own failure.")] = False,
    cold: Annotated[bool, typer.Option("--cold", help="Import nothing ahead of the script.")] = False,
    mlflow: Annotated[
        bool | None,
        typer.Option("--mlflow/--no-mlflow", help="One run for all ranks. Default: if the code imports it."),
    ] = None,
    local: Local = False,
) -> None:
    """Run a script with one rank a GPU, as torchrun would."""
    from gpupool.launcher import run_command
    from gpupool.options import Options

    if bare := [each for each in env or [] if "=" not in each]:
        raise SpecError(f"--env {bare[0]} has no value. Write NAME=VALUE, or pass yours on with --secret.")
    if command == ["-m"]:
        raise SpecError("-m needs a module's name.")
    options = Options(
        gpus=gpus,
        nodes=nodes,
        gpu_type=gpu_type,
        pool=pool,
        image=image,
        timeout=timeout,
        env=dict(each.split("=", 1) for each in env or []),
        secrets=secret or [],
        include=include or [],
        retries=retries,
        retry_on_error=retry_on_error,
        warm=not cold,
        mlflow=mlflow,
        remote=True,
        stack=attach(stack, local),
    )
    if not detach:
        raise typer.Exit(run_command(command, ray, options))
    print(options.stack.submit_command(command, ray, options, detached=True).id)


def jobs(stack: OptionalStack = None, local: Local = False, as_json: Json = False) -> None:
    """List the stack's jobs."""
    from gpupool.stack.attachment import attach_for_results

    runner = attach_for_results(stack, local)
    search = runner.directory.search()
    records = [job.record for job in runner.jobs_of(search)]
    if not records:
        search.require_complete()
    if as_json:
        print_json(records)
    else:
        _print_jobs(records)
    search.require_complete()


def _print_jobs(records: list[Record]) -> None:
    from gpupool.runner.summary import cost, seconds_run

    print_table(
        ["JOB", "NAME", "STATE", "POOL", "GPUS", "SUBMITTED", "TIME", "COST"],
        (
            [
                *(record[key] for key in ("id", "name", "state", "pool", "gpus")),
                f"{datetime.datetime.fromtimestamp(record['submitted']):%m-%d %H:%M}",
                show_duration(seconds_run(record)),
                show_usd(cost(record)) if record["usd_per_hour"] else None,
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
    from gpupool.runner.summary import failure_text

    found = _job(stack, job, local)
    found.follow(rank, wait=follow)
    if found.record["error"]:
        say(failure_text(found.record))
        raise typer.Exit(int(follow))


def cancel(
    stack: StackArgument, job: Annotated[list[str], typer.Argument(metavar="JOB...")], local: Local = False
) -> None:
    """End jobs, with every process that they started."""
    runner = attach(stack, local)
    for found in map(runner.job, job):
        found.cancel()
        print(f"{found.id} {found.record['state']}")


def fetch(
    stack: StackArgument,
    job: JobArgument = None,
    to: Annotated[Path | None, typer.Option(help="Default: gpupool_runs/JOB.")] = None,
    local: Local = False,
) -> None:
    """Copy a job's output folder here."""
    folder, fetched = _job(stack, job, local).copy_output(to)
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
    """Write a page that plots a job's use of its nodes."""
    print(_job(stack, job, local).report(to))
