"""Carries the caller's logging levels and formats to a function's ranks."""

from __future__ import annotations

import logging
import sys
from typing import Literal, TypedDict

# The job's own variables set these libraries' levels.
_CONFIGURE_THEMSELVES = ("torch", "ray")
_STYLES: dict[type, Literal["%", "{", "$"]] = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


class Console(TypedDict):
    """A handler, as one that writes to the rank's log."""

    stdout: bool
    level: int
    format: str | None
    date_format: str | None
    style: Literal["%", "{", "$"]


class LoggerSetup(TypedDict):
    level: int
    propagate: bool
    consoles: list[Console]


class LoggingSetup(TypedDict):
    loggers: dict[str, LoggerSetup]
    """By name. The root's is empty."""
    disabled_up_to: int
    level_names: list[tuple[int, str]]


def _console(handler: logging.Handler) -> Console:
    formatter = handler.formatter or logging.Formatter()
    # A formatter of the caller's own may fill in fields that a plain one does not know.
    plain = type(formatter) is logging.Formatter and not handler.filters
    return {
        "stdout": getattr(handler, "stream", None) is sys.stdout,
        "level": handler.level,
        "format": formatter._fmt if plain else logging.BASIC_FORMAT,
        "date_format": formatter.datefmt,
        "style": _STYLES.get(type(formatter._style), "%") if plain else "%",
    }


def _consoles(logger: logging.Logger) -> list[Console]:
    """A file or a socket of the caller's is out of reach, so its lines go to the log unless they are shown anyway."""
    handlers = [handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]
    shown = [handler for handler in handlers if getattr(handler, "stream", None) in (sys.stdout, sys.stderr)]
    return [_console(handler) for handler in shown or handlers[:1]]


def capture() -> LoggingSetup:
    """What differs from logging's defaults in this process."""
    loggers: dict[str, LoggerSetup] = {}
    for name, logger in [("", logging.root), *list(logging.root.manager.loggerDict.items())]:
        package = name.partition(".")[0]
        if not isinstance(logger, logging.Logger) or package in _CONFIGURE_THEMSELVES:
            continue
        # A module adds its own handlers again when the job imports it.
        is_the_scripts = package == "__main__" or package not in sys.modules
        consoles = _consoles(logger) if is_the_scripts else []
        if consoles or logger.level != (logging.NOTSET if name else logging.WARNING):
            propagate = logger.propagate or not is_the_scripts
            loggers[name] = {"level": logger.level, "propagate": propagate, "consoles": consoles}
    level_names = list(logging._levelToName.items())
    return {"loggers": loggers, "disabled_up_to": logging.root.manager.disable, "level_names": level_names}


def apply(setup: LoggingSetup) -> None:
    logging.disable(setup["disabled_up_to"])
    for level, name in setup["level_names"]:
        logging.addLevelName(level, name)
    for name, wanted in setup["loggers"].items():
        logger = logging.getLogger(name)
        logger.setLevel(wanted["level"])
        if logger.handlers:
            continue  # an import has just set it up, as it did for the caller
        logger.propagate = wanted["propagate"]
        for console in wanted["consoles"]:
            handler = logging.StreamHandler(sys.stdout if console["stdout"] else sys.stderr)
            handler.setLevel(console["level"])
            handler.setFormatter(logging.Formatter(console["format"], console["date_format"], console["style"]))
            logger.addHandler(handler)
