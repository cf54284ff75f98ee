"""Takes a job's secrets out of what it prints and raises, before any of that leaves its node."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from urllib.parse import quote, quote_plus

from gpupool.protocol.dumps import RankDump, Thread
from gpupool.protocol.failures import Failure
from gpupool.protocol.job_folder import log_entry, take_entries
from gpupool.protocol.parts import Dumped, Failed, Log
from gpupool.protocol.wire import Message

# Masking a shorter value would mangle ordinary text, and so give the value away.
SHORTEST = 4
VARIABLE = "GPUPOOL_MASKED"
"""Names a job's secrets, for an item server, whose errors go straight to its caller."""


def _spellings(secret: str) -> set[bytes]:
    """A secret as it stands, line by line, and as Python, JSON and URLs quote it."""
    raw = secret.encode(errors="surrogateescape")
    texts = [secret, *secret.splitlines(), repr(secret)[1:-1], json.dumps(secret)[1:-1]]
    texts += [quote(raw), quote(raw, safe=""), quote_plus(raw)]
    return {text.strip().encode(errors="surrogateescape") for text in texts if len(text.strip()) >= SHORTEST}


class Masker:
    """Puts a star in the place of each byte of a secret. With its length the same, a pickle still loads."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted({each for secret in secrets for each in _spellings(secret)}, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)))
        self._held: dict[tuple[int, int], bytes] = {}

    def mask(self, report: Message) -> Message:
        """A report from the job's supervisor, with no secret in it."""
        if not self._secrets:
            return report
        match report:
            case Log(body):
                return Log(self._mask_log(body))
            case Failed(failure, exception):
                failure, pickled = self.mask_error(failure, base64.b64decode(exception or ""))
                return replace(report, failure=failure, exception=exception and base64.b64encode(pickled).decode())
        return report

    def mask_error(self, failure: Failure, exception: bytes) -> tuple[Failure, bytes]:
        """A failure and its pickled exception, with no secret in them."""
        if not self._secrets:
            return failure, exception
        traceback = failure.traceback and self._mask_text(failure.traceback)
        return replace(failure, message=self._mask_text(failure.message), traceback=traceback), self._mask(exception)

    def mask_dumps(self, dumped: Dumped) -> Dumped:
        """The same, with no secret in the name of a file or a function."""

        def masked(thread: Thread) -> Thread:
            return [
                replace(each, file=self._mask_text(each.file), function=self._mask_text(each.function))
                for each in thread
            ]

        if not self._secrets:
            return dumped
        return Dumped(
            [
                RankDump(rank.progress, [*map(masked, rank.threads)], [*map(masked, rank.children)])
                for rank in dumped.ranks
            ]
        )

    def rest_of_log(self) -> bytes:
        """The entries that were held back because they might have been the start of a secret."""
        held, self._held = self._held, {}
        return b"".join(log_entry(*source, self._mask_end(data)) for source, data in held.items() if data)

    def _mask(self, data: bytes) -> bytes:
        return self._pattern.sub(lambda match: b"*" * len(match[0]), data)

    def _mask_end(self, data: bytes) -> bytes:
        """Mask the end of text that may have been cut off in the middle of a secret."""
        length = self._started_at_end(data)
        return data[:-length] + b"*" * length if length >= SHORTEST else data

    def _mask_text(self, text: str) -> str:
        data = self._mask(text.encode(errors="surrogatepass"))
        return self._mask_end(data).decode(errors="surrogatepass")

    def _started_at_end(self, data: bytes) -> int:
        """How many of the last bytes are the start of a secret, or of one of its lines."""
        last_line = data[-len(self._secrets[0]) :].rpartition(b"\n")[2]
        for length in range(len(last_line), 0, -1):
            end = data[-length:]
            if any(secret.startswith(end) for secret in self._secrets):
                return length
        return 0

    def _mask_log(self, entries: bytes) -> bytes:
        """Mask log entries. A secret may be split between two writes, so what could be its start waits."""
        masked = []
        for rank, stream, data in take_entries(bytearray(entries)):
            data = self._mask(self._held.pop((rank, stream), b"") + data)
            end = len(data) - self._started_at_end(data)
            self._held[rank, stream] = data[end:]
            masked.append(log_entry(rank, stream, data[:end]))
        return b"".join(masked)
