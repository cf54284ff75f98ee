"""What a bucket, a folder and another node's folder have in common."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Protocol

from gpupool.errors import GpuPoolError
from gpupool.protocol.stored import MOST_FILES, Listing, Span


class StoreError(GpuPoolError):
    """A store refused a request, or could not be reached."""


class Denied(StoreError):
    """A store refused the credentials, or does not exist. Asking again will not help."""


@dataclass(frozen=True)
class NewObject:
    """What to store under a key. A bucket keeps no mode or time."""

    key: str
    file: IO[bytes]
    mode: int = 0o644
    modified: int | None = None
    is_whole: Callable[[], bool] = lambda: True
    """Asked once the file has been read. If it says no, the object stays as it was."""


class Store(Protocol):
    """Objects by key. Threads may share it."""

    batch: int
    """How many objects are worth giving to one call."""
    at_once: int
    """How many calls are worth making at the same time."""

    def list(self, name: str, most: int = MOST_FILES) -> Listing:
        """The object `name`, or else what lies in that folder, by whole key. It may stop once it is past `most`."""

    def get(self, spans: Sequence[Span]) -> Sequence[bytes | None]:
        """The bytes of each span, or None if its object is gone or has changed."""

    def put(self, objects: Sequence[NewObject]) -> dict[str, str]:
        """Store each object whole and durably, or not at all. Returns the versions of those that were stored."""

    def delete(self, keys: Sequence[str]) -> None:
        """Remove those of these objects that exist."""


def write_object(store: Store, key: str, content: bytes) -> None:
    """Store one small object."""
    store.put([NewObject(key, io.BytesIO(content))])
