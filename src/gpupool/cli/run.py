"""`gpupool run`, which runs a script on a pool, and `gpupool rerun`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

import click

from gpupool.cli.common import STACK_HELP, attach, local_flag, stack_argument
from gpupool.cli.parsing import Command, as_list
from gpupool.errors import SpecError
from gpupool.runner.options import OPTIONS, Flag, JobOptions, Options
from gpupool.spec.other_tools import refuse_task_file
from gpupool.util.terminal import say

F = TypeVar("F", bound=Callable[..., None])
detach_flag = click.option("--detach", "-d", is_flag=True, help="Print the job's id and return.")


def with_job_flags(*names: str) -> Callable[[F], F]:
    """Give a command the flag of each of these job options that has one. They arrive in its `**flags`."""

    def decorate(command: F) -> F:
        for name in reversed(names):
            if flag := OPTIONS[name].flag:
                command = _flag_decorator(name, flag)(command)
        return command

    return decorate


def _flag_decorator(name: str, flag: Flag) -> Callable[[F], F]:
    option = functools.partial(
        click.option, flag.spelling, name, metavar=flag.metavar, help=flag.help or OPTIONS[name].help
    )
    if flag.type is bool:
        return option(is_flag=True, default=None)
    if flag.type == list[str]:
        return option(multiple=True, callback=as_list)
    return option(type=flag.type)


def options_from(flags: Mapping[str, object]) -> Options:
    """Check the values of the job's flags. One that was not given is None, and leaves its option's default."""
    given = {}
    for name, value in flags.items():
        flag = OPTIONS[name].flag
        if flag and value is not None:
            given[name] = flag.convert(value) if flag.convert else value
    return Options().but(**cast(JobOptions, given))


def _describe(name: str, local: bool, command: list[str], ray: bool, options: Options) -> str:
    """A job's request in words, by the stack's definition. A stack that has none is asked for its inventory."""
    from gpupool.runner.jobs.dry_run import describe_request
    from gpupool.runner.jobs.request import Work
    from gpupool.runner.runner import Runner
    from gpupool.stack.declared import declared_inventory
    from gpupool.stack.stack import Stack

    stack = Stack(name, local=local)
    if stack.reference.definition:
        runner = Runner(declared_inventory(stack.name, stack.placement))
    else:
        runner = attach(name, local)
    return describe_request(runner.groups, Work.of_command(command, ray), options)


@click.command(cls=Command)
# In a callback, since `gpupool run task.yaml` would otherwise be told that it lacks a script.
@click.argument("stack", help=STACK_HELP, callback=lambda _context, _parameter, word: refuse_task_file(word))
@click.argument(
    "command",
    nargs=-1,
    callback=as_list,
    required=True,
    metavar="-- SCRIPT [ARGS]",
    help="A script, -m MODULE, or a program.",
)
@click.option("--ray", is_flag=True, help="Run it once, as a Ray driver.")
@detach_flag
@click.option("--dry-run", is_flag=True, help="Print the job's request, and connect to nothing.")
@local_flag
@with_job_flags(*OPTIONS)
def run(stack: str, command: list[str], ray: bool, detach: bool, dry_run: bool, local: bool, **flags: object) -> None:
    """Run a script with one rank a GPU, as torchrun would."""
    from gpupool.api.launching import run_command

    refuse_task_file(command[0])
    if command == ["-m"]:
        raise SpecError("-m needs a module's name.")
    options = options_from(flags)
    if dry_run:
        print(_describe(stack, local, command, ray, options))
        return
    runner = attach(stack, local)
    options = options.but(remote=True, stack=runner)
    if detach:
        print(runner.submit_command(command, ray, options, detached=True).id)
    else:
        sys.exit(run_command(command, ray, options))


@click.command(cls=Command)
@stack_argument
@click.argument("job", help="Its name, its id, or the end of its id.")
@click.option("--name", metavar="NAME", help="Default: the same.")
@detach_flag
@local_flag
@with_job_flags("pdb")
def rerun(stack: str, job: str, name: str | None, detach: bool, local: bool, **flags: object) -> None:
    """Run a job again, with the code, environment, arguments and data that it had. It needs no copy of the project."""
    from gpupool.runner.jobs.job import Job
    from gpupool.runner.jobs.original import Original
    from gpupool.runner.jobs.submission import Caller
    from gpupool.runner.jobs.summary import failure_text

    runner = attach(stack, local)
    original = Original(runner.finder, runner.job(job).tracker)
    found = original.submit_again(name, options_from(flags).pdb, Caller.LEAVES if detach else Caller.ATTENDS)
    again: Job[object] = Job(runner.finder, found)
    if detach:
        print(again.id)
        return
    again.watch()
    again.collect_output()
    # A function's result stays where it is, since the command line never unpickles.
    if error := again.record.error:
        say(failure_text(again.record, error))
        sys.exit(error.exit_code or 1)
    if again.record.python:
        say(f"In Python, gp.attach({stack!r}).job({again.id!r}).result() gives its result.")
    else:
        again.result()
