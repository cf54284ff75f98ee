"""gpupool's own log: a file of limited size, and with `-v` the terminal too.

Every module logs through `logging.getLogger(__name__)`. Nothing reaches the handlers of the user's own program.
A client writes to `logs/gpupool.log` in gpupool's home, and an agent to `agent.log` in its node's folder.
"""

from __future__ import annotations

import logging
import logging.handlers
import os
from pathlib import Path
from types import TracebackType
from typing import TextIO

from gpupool.errors import hide_credentials
from gpupool.util.home import home

FILE_BYTES = 4 << 20
OLDER_FILES = 2
"""A full log becomes NAME.1, then NAME.2, and is then removed."""

ROOT = logging.getLogger("gpupool")


class _Formatter(logging.Formatter):
    """One line for each record, with no password that a URL holds."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return hide_credentials(super().format(record))


class _LogFile(logging.handlers.RotatingFileHandler):
    """A rotating file that is opened anew for each line, since other processes write it and rotate it too."""

    def __init__(self, path: Path | None) -> None:
        """With no `path`, it is the client's log in whatever is gpupool's home when a line is written."""
        super().__init__(path or "", "a", FILE_BYTES, OLDER_FILES, "utf-8", delay=True, errors="backslashreplace")
        self._is_clients = path is None
        self.setFormatter(_Formatter())

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._is_clients:
                self.baseFilename = str(home("logs") / "gpupool.log")
            super().emit(record)
            if stream := self.setStream(None):  # type: ignore[arg-type]
                stream.close()
        except OSError:
            self.stream = None

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the line. A full or read-only disk must not stop the work that was being logged."""


class ignoring:
    """Like `contextlib.suppress`, with a line in the log. `doing` reads as in "while removing a draft"."""

    def __init__(self, doing: str, *kinds: type[BaseException]) -> None:
        self._doing = doing
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, self._kinds):
            return False
        module = traceback.tb_frame.f_globals["__name__"] if traceback else __name__
        logging.getLogger(module).debug("Ignored while %s: %s: %s", self._doing, type(error).__name__, error)
        return True


def log_to_file(path: Path) -> None:
    """Write the log to `path`, and nowhere else."""
    ROOT.handlers = [_LogFile(path)]


def log_to_stream(stream: TextIO) -> None:
    """Write the log to `stream` too."""
    if not any(getattr(handler, "stream", None) is stream for handler in ROOT.handlers):
        handler = logging.StreamHandler(stream)
        handler.setFormatter(_Formatter())
        ROOT.addHandler(handler)


def log_only_to_stream(stream: TextIO | None) -> None:
    """Write the log to `stream`, and to no file. With None, it goes nowhere."""
    ROOT.handlers = [logging.NullHandler()]
    if stream:
        log_to_stream(stream)


ROOT.setLevel(logging.DEBUG)
ROOT.propagate = False
# A job's own processes have no home of gpupool's to write to.
ROOT.addHandler(logging.NullHandler() if "GPUPOOL_JOB_ID" in os.environ else _LogFile(None))
