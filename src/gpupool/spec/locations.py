"""Paths and URLs in requirements, written so that a node finds what they name."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from gpupool.node.host.environments.installing import SENT_URL

# A folder of wheels or an archive that is larger than this, and named by an absolute path, is taken to be the node's.
SMALL_BYTES = 32 << 20


def is_small(files: list[Path]) -> bool:
    """Whether these files together are small enough to send unasked."""
    return sum(file.stat().st_size for file in files if file.is_file()) <= SMALL_BYTES


def sent_url(path: Path) -> str:
    """Return the URL of a file or folder of the caller's, once it has been sent to the node."""
    return SENT_URL + quote(os.path.abspath(path))


def remote_requirement(url: str, name: str) -> str:
    """Rewrite a requirement that is a URL for uv, which wants the name in front and not in `#egg=`."""
    if re.match(r"(hg|svn|bzr)\+", url):
        raise ValueError("is in a repository that uv cannot fetch. Use git, or a wheel")
    address, _, fragment = url.partition("#")
    parts = [part for part in fragment.split("&") if part]
    eggs = [part.removeprefix("egg=") for part in parts if part.startswith("egg=")]
    others = "&".join(part for part in parts if not part.startswith("egg="))
    if eggs and not name:
        name = re.sub(r"(==|-)\d+\.[\w.]*$", "", eggs[0]) + " @ "
    return name + address + (f"#{others}" if others else "")


def local_url(text: str, starts: list[Path], is_package: bool) -> str:
    """Turn a path in a requirement into the URL at which a node finds it.

    A relative path is the caller's, and is looked for from each of `starts` in turn. An absolute one is the node's,
    unless the caller has it and it is small.
    """
    written = re.sub(r"(file:/*)?\$\{PROJECT_ROOT\}", ".", text)
    written = re.sub(r"^file:(//(localhost)?)?", "", written)
    path = Path(os.path.expanduser(unquote(written) if text.startswith("file:") else written))
    if path.is_absolute():
        files = [path] if is_package or not os.path.isdir(path) else list(path.iterdir())
        if os.path.exists(path) and is_small(files):
            return sent_url(path)
        return text if text.startswith("file:") else path.as_uri()
    for start in starts:
        found = start / path
        is_project = any((found / name).is_file() for name in ("pyproject.toml", "setup.py"))
        if found.is_file() or (is_project if is_package else found.is_dir()):
            return sent_url(found)
    what = "archive, or folder with a pyproject.toml or setup.py," if is_package else "folder"
    raise ValueError(f"names no {what} from {starts[0].absolute()}. Check the path")
