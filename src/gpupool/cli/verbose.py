"""The flag `-v`, which every command has."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable

import typer


def _show_log(asked: bool) -> None:
    if asked:
        from gpupool.util.log import log_to_stream

        log_to_stream(sys.stderr)


def with_verbose_flag(command: Callable[..., None]) -> Callable[..., None]:
    """The same command, with one more parameter for typer to see."""

    @functools.wraps(command)
    def run(verbose: bool, **arguments: object) -> None:
        _show_log(verbose)
        command(**arguments)

    option = typer.Option(False, "--verbose", "-v", help="Show gpupool's log as it is written.")
    flag = inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=option, annotation=bool)
    signature = inspect.signature(command, eval_str=True)
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), flag])  # type: ignore[attr-defined]
    return run
