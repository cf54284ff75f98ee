"""`gpupool jobs`, which lists a stack's jobs."""

from __future__ import annotations

import datetime
import fnmatch
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from gpupool.cli.common import (
    Repeated,
    attach_for_results,
    json_flag,
    local_flag,
    optional_stack_argument,
    print_json,
    table_lines,
)
from gpupool.cli.parsing import Command, as_list
from gpupool.errors import SpecError, suggest
from gpupool.util.terminal import shortened
from gpupool.util.units import show_duration, show_usd

if TYPE_CHECKING:
    from gpupool.protocol.records import JobRecord

LONGEST_ARGUMENTS = 40
name_pattern_option = click.option("--name", metavar="PATTERN", help="Only jobs of this name. * and ? are wildcards.")


@click.command(cls=Command)
@optional_stack_argument
@click.option(
    "--state",
    multiple=True,
    callback=as_list,
    metavar="STATE",
    help="Only jobs in this state, as in failed. Repeat it.",
)
@name_pattern_option
@click.option("--mine", is_flag=True, help="Only your own jobs.")
@local_flag
@json_flag
def jobs(stack: str | None, state: Repeated, name: str | None, mine: bool, local: bool, as_json: bool) -> None:
    """List the stack's jobs, oldest first, and what the queued ones wait for."""
    from gpupool.protocol.codec import encode
    from gpupool.runner.jobs.naming import is_own

    states = _states(state or [])
    runner = attach_for_results(stack, local)
    search = runner.finder.search()
    records = [job.record for job in runner.jobs_of(search)]
    if not records:
        search.require_complete()
    records = [record for record in records if record.state in states and is_called(record, name)]
    if mine:
        records = list(filter(is_own, records))
    if as_json:
        print_json([encode(record) for record in records])
    else:
        print(*_job_lines(records), sep="\n")
    search.require_complete()


def _states(given: list[str]) -> list[str]:
    from gpupool.protocol.records import JobState

    known = [state.value for state in JobState]
    words = [word.strip().lower() for text in given for word in text.split(",")]
    for word in words:
        if word not in known:
            raise SpecError(f"--state {word} is no state of a job. {suggest(word, known)}")
    return words or known


def is_called(record: JobRecord, pattern: str | None) -> bool:
    """Whether a job's name fits the value of `--name`, if there is one. A bracket stands for itself."""
    return pattern is None or fnmatch.fnmatchcase(record.name, pattern.replace("[", "[[]"))


def _job_lines(records: Iterable[JobRecord]) -> list[str]:
    """The heading, and a line for each job."""
    rows = list(map(_row, records))
    headings = ["JOB", "NAME", "STATE", "POOL", "GPUS", "SUBMITTED", "TIME", "COST", "USER", "COMMIT", "ARGUMENTS"]
    if any(row[-1] for row in rows):
        return table_lines([*headings, "NOTE"], rows)
    return table_lines(headings, (row[:-1] for row in rows))


def _row(record: JobRecord) -> list[object]:
    from gpupool.runner.jobs.summary import cost, note_on, seconds_run, short_commit

    arguments = record.arguments and shortened(record.arguments, LONGEST_ARGUMENTS)
    return [
        *(record.id, record.name, record.state, record.pool, record.gpus),
        f"{datetime.datetime.fromtimestamp(record.submitted):%m-%d %H:%M}",
        show_duration(seconds_run(record)),
        show_usd(cost(record)) if record.usd_per_hour else None,
        *(record.login, short_commit(record), arguments, note_on(record)),
    ]
