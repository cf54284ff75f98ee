"""Carries the caller's logging levels and formats to a function's ranks."""

from __future__ import annotations

import logging
import sys

from gpupool.node.compat import cpython
from gpupool.protocol.request import ConsoleHandler, LoggerSetup, LoggingSetup

# The job's own variables set the levels of torch and Ray, and gpupool's log is not the user's.
_CONFIGURE_THEMSELVES = ("torch", "ray", "gpupool")


def _console(handler: logging.Handler) -> ConsoleHandler:
    formatter = handler.formatter or logging.Formatter()
    # A formatter of the caller's own may fill in fields that a plain one does not know.
    if type(formatter) is logging.Formatter and not handler.filters:
        template, style = cpython.format_of(formatter)
    else:
        template, style = logging.BASIC_FORMAT, "%"
    is_stdout = getattr(handler, "stream", None) is sys.stdout
    return ConsoleHandler(is_stdout, handler.level, template, formatter.datefmt, style)


def _consoles(logger: logging.Logger) -> list[ConsoleHandler]:
    """The handlers that stand for a logger's own in a rank.

    A file or a socket of the caller's is out of reach, so its lines go to the log unless they are shown anyway.
    """
    handlers = [handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]
    shown = [handler for handler in handlers if getattr(handler, "stream", None) in (sys.stdout, sys.stderr)]
    return [_console(handler) for handler in shown or handlers[:1]]


def capture() -> LoggingSetup:
    """What differs from logging's defaults in this process."""
    loggers: dict[str, LoggerSetup] = {}
    for name, logger in {"": logging.root, **cpython.named_loggers()}.items():
        package = name.partition(".")[0]
        if package in _CONFIGURE_THEMSELVES:
            continue
        # A module adds its own handlers again when the job imports it.
        is_the_scripts = package == "__main__" or package not in sys.modules
        consoles = _consoles(logger) if is_the_scripts else []
        if consoles or logger.level != (logging.NOTSET if name else logging.WARNING):
            propagate = logger.propagate or not is_the_scripts
            loggers[name] = LoggerSetup(logger.level, propagate, consoles)
    level_names = list(cpython.level_names().items())
    return LoggingSetup(loggers, cpython.logging_disabled_up_to(), level_names)


def apply(setup: LoggingSetup) -> None:
    """Set this process's `logging` up as the caller's was."""
    logging.disable(setup.disabled_up_to)
    for level, name in setup.level_names:
        logging.addLevelName(level, name)
    for name, wanted in setup.loggers.items():
        logger = logging.getLogger(name)
        logger.setLevel(wanted.level)
        if logger.handlers:
            continue  # an import has just set it up, as it did for the caller
        logger.propagate = wanted.propagate
        for console in wanted.consoles:
            handler = logging.StreamHandler(sys.stdout if console.stdout else sys.stderr)
            handler.setLevel(console.level)
            handler.setFormatter(logging.Formatter(console.format, console.date_format, console.style))
            logger.addHandler(handler)
