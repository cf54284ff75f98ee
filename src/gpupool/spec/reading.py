"""Reads a file that a user has named, which may be the wrong one and of any size."""

from __future__ import annotations

from pathlib import Path

from gpupool.errors import SpecError


def read_at_most(path: Path, limit: int) -> bytes:
    """Return a file's bytes. One of over `limit` bytes raises SpecError, and an unreadable one OSError."""
    with path.open("rb") as file:
        raw = file.read(limit + 1)
    if len(raw) > limit:
        shown = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise SpecError(f"{path}: is over the limit of {shown}. Is it the right file?")
    return raw
