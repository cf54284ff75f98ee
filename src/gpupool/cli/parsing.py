"""What gpupool adds to click: `-v` on every command, and commands that are imported only when they are named."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

import click


def _show_log(_context: click.Context, _parameter: click.Parameter, asked: bool) -> None:
    if asked:
        from gpupool.util.log import log_to_stream

        log_to_stream(sys.stderr)


_VERBOSE = click.Option(
    ["--verbose", "-v"],
    is_flag=True,
    expose_value=False,
    callback=_show_log,
    help="Show gpupool's log as it is written.",
)


def as_list(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    """The callback of a parameter that may be repeated. If it is not given, it is None like any other."""
    return list(values) or None


class Command(click.Command):
    """A command that has `-v`."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), _VERBOSE]


class Group(Command, click.Group):
    """A command of commands. Each of `places` is a module of `gpupool.cli` and a command in it, as in `jobs.logs`."""

    def __init__(self, name: str, help: str, places: Sequence[str]) -> None:
        super().__init__(name, help=help)
        self._places = {place.partition(".")[2].replace("_", "-"): place for place in places}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._places)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self._places:
            return self._load(cmd_name)
        # With all of them loaded, click suggests the one that was meant.
        self.commands = {name: self._load(name) for name in self._places}
        return None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # As a shell reports it. click's own code is 1, like that of a failure.
            sys.exit(130)

    def _load(self, name: str) -> click.Command:
        module, _, command = self._places[name].partition(".")
        return getattr(importlib.import_module(f"gpupool.cli.{module}"), command)
