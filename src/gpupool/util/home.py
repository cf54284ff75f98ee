"""gpupool's home: the private folder where it keeps its state on this machine."""

from __future__ import annotations

import os
from pathlib import Path

from gpupool.util.files import write_whole


def home(*parts: str) -> Path:
    """Return a private folder under `GPUPOOL_HOME`, and make it if it is missing."""
    folder = Path(os.environ.get("GPUPOOL_HOME") or "~/.gpupool").expanduser().absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = folder.joinpath(*parts)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def write_private(path: Path, content: str | bytes) -> Path:
    """Replace a file in one step, readable by its owner alone."""
    write_whole(path, [content.encode() if isinstance(content, str) else content], durable=True)
    return path
