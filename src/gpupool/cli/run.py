"""`gpupool run`, which runs a script on a pool."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, cast

import typer

from gpupool.cli.common import Local, StackArgument, attach
from gpupool.errors import SpecError
from gpupool.runner.options import OPTIONS, JobOptions, Options


def _with_job_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer a parameter for each job option that has a flag, in place of the command's `**flags`."""
    signature = inspect.signature(command, eval_str=True)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, info in OPTIONS.items():
        if info.flag:
            option = typer.Option(None, info.flag.spelling, metavar=info.flag.metavar, help=info.flag.help or info.help)
            keyword = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, keyword, default=option, annotation=info.flag.type))
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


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


@_with_job_flags
def run(
    stack: StackArgument,
    command: Annotated[
        list[str], typer.Argument(metavar="-- SCRIPT [ARGS]", help="A script, -m MODULE, or a program.")
    ],
    ray: Annotated[bool, typer.Option("--ray", help="Run it once, as a Ray driver.")] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id and return.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the job's request, and connect to nothing.")
    ] = False,
    local: Local = False,
    **flags: object,
) -> None:
    """Run a script with one rank a GPU, as torchrun would."""
    from gpupool.api.launching import run_command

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
        raise typer.Exit(run_command(command, ray, options))
