"""The stream of a supervisor that runs in a container."""

from __future__ import annotations

import os


class StandardStreams:
    """Standard input and output as one stream, moved to where a stray print cannot reach it."""

    def __init__(self) -> None:
        self._reader = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115
        self._writer = open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def fileno(self) -> int:
        """The descriptor to wait on."""
        return self._reader.fileno()

    def recv_into(self, buffer: memoryview) -> int:
        """Read what has arrived, as a socket's method does."""
        return self._reader.readinto(buffer) or 0

    def settimeout(self, seconds: float | None) -> None:
        """Refuse a limit, which pipes do not have."""
        raise OSError("a supervisor's standard streams take no timeout")

    def close(self) -> None:
        """Close both directions."""
        self._reader.close()
        self._writer.close()

    def sendall(self, data: bytes | memoryview) -> None:
        """Write all of `data`, as a socket's method does."""
        self._writer.write(data)
        self._writer.flush()
