"""A worker's way to the terminals in one part's scratch folder. `protocol/terminals.py` says what those are."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from pathlib import Path

from gpupool.node.job.attendance import ATTENDED
from gpupool.protocol.failures import Refused
from gpupool.protocol.parts import StartShell
from gpupool.protocol.terminals import ITEMS_SOCKET, START_SECONDS
from gpupool.util.files import inside
from gpupool.util.log import ignoring
from gpupool.util.polling import holds_soon

SHELL_SECONDS = 60
NO_RANKS = "runs no rank of the job now"


class PartTerminals:
    """Any thread may use it."""

    def __init__(self, tell_supervisor: Callable[[StartShell], None]) -> None:
        self.scratch: Path | None = None
        """Set for as long as the part has a supervisor."""
        self._tell_supervisor = tell_supervisor

    def note_attendance(self) -> None:
        """Let the part's processes see that the user is still there."""
        if scratch := self.scratch:
            with ignoring("noting that a job is attended", OSError):
                (scratch / ATTENDED).touch()

    def connect(self, name: str | None) -> socket.socket:
        """A connection to the process whose socket has this name, or with None to a new shell."""
        if not (scratch := self.scratch):
            raise Refused(NO_RANKS)
        if not name:
            return self._connect_shell(scratch)
        path = inside(scratch, name)
        if name == ITEMS_SOCKET:
            holds_soon(START_SECONDS, lambda: path.exists() or not self.scratch)
            return _connect(path, "has no item server of the job now")
        return _connect(path, "no longer has that rank in the debugger")

    def _connect_shell(self, scratch: Path) -> socket.socket:
        path = scratch / f"shell-{os.urandom(6).hex()}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(path))
            listener.listen(1)
            listener.settimeout(SHELL_SECONDS)
            # The supervisor starts it, since that is inside the job's environment or container.
            self._tell_supervisor(StartShell(str(path)))
            try:
                return listener.accept()[0]
            except TimeoutError:
                raise Refused(f"did not start the shell in {SHELL_SECONDS} s. The job may have just ended") from None
            finally:
                path.unlink(missing_ok=True)


def _connect(path: Path, refusal: str) -> socket.socket:
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.connect(str(path))
    except OSError:
        stream.close()
        raise Refused(refusal) from None
    return stream
