"""`gpupool shell`, which opens a terminal in a job's environment, code and GPUs."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from gpupool.cli.common import attach, local_flag, stack_argument
from gpupool.cli.parsing import Command
from gpupool.cli.run import options_from, with_job_flags
from gpupool.errors import SpecError

if TYPE_CHECKING:
    from gpupool.runner.jobs.job import Job
    from gpupool.runner.options import Options
    from gpupool.runner.runner import Runner


@click.command(cls=Command)
@stack_argument
@click.option(
    "--gpus", type=click.IntRange(min=0), help="How many it holds. Default: one, or what the job had on a node."
)
@click.option("--job", metavar="JOB", help="Join it if it runs, and else take its code and data.")
@click.option("--node", help="A name or an index among a running job's nodes.")
@local_flag
@with_job_flags("gpu_type", "pool", "image", "env", "secrets", "include", "data")
def shell(stack: str, gpus: int | None, job: str | None, node: str | None, local: bool, **flags: object) -> None:
    """Open a terminal with a job's environment, code and GPUs. New and changed files then come home."""
    from gpupool.runner.jobs.shell import require_terminal, run_shell, submit_holder

    options = options_from(flags)
    if job and any(value is not None for value in flags.values()):
        raise SpecError("--job gives the shell that job's pool, image, variables and data. Leave the other flags out.")
    require_terminal()
    runner = attach(stack, local)
    original = runner.job(job) if job else None
    if original and original.record.state == "running":
        if gpus is not None:
            raise SpecError(f"Job {original.id} is running, so the shell shares its GPUs. Leave out --gpus.")
        sys.exit(run_shell(original, node, shows_log=False))
    if node:
        raise SpecError("--node is for a --job that is running. Otherwise the queue chooses the node.")
    if gpus is None:
        gpus = _share_of_a_node(original) if original else gpus_for_one(runner, options)
    holder = submit_holder(runner.finder, options.but(gpus=gpus), like=original)
    try:
        sys.exit(run_shell(holder, None, shows_log=True))
    finally:
        holder.cancel()
        holder.collect_output()


def _share_of_a_node(job: Job[object]) -> int:
    record = job.record
    return record.gpus // len(record.nodes) if record.nodes else min(record.gpus, 1)


def gpus_for_one(runner: Runner, options: Options) -> int:
    """What someone at a shell or a notebook gets by default: one GPU, if the pool has any."""
    groups = [group for group in runner.groups if options.pool in (None, group.pool.name)]
    return int(any(slots.gpu for group in groups for slots in group.available_slots().values()))
