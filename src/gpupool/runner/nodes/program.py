"""The node program, which travels with the client so that both are of one release."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import io
import os
from pathlib import Path

from gpupool.errors import NodeError
from gpupool.util import forks
from gpupool.util.files import digest_of, zip_files

PACKAGE = Path(__file__).parents[2]


_lock = forks.Lock()


def _files() -> dict[str, bytes]:
    # A pool's nodes are reached from many threads at once, and one reading serves all.
    with _lock:
        return _read_files()


@functools.cache
def _read_files() -> dict[str, bytes]:
    """All of gpupool, which a job's code may import, and the two pure-Python libraries that a job needs."""
    # With plain strings, since every command does this and pathlib would double the time.
    files: dict[str, str] = {}
    for folder, folders, names in os.walk(PACKAGE):
        folders[:] = [name for name in folders if name != "__pycache__"]
        inside = "gpupool" + folder.removeprefix(str(PACKAGE))
        files |= {f"{inside}/{name}": f"{folder}/{name}" for name in names if name.endswith(".py")}
    for name in ("cloudpickle", "pynvml"):
        spec = importlib.util.find_spec(name)
        if not spec or not spec.origin:
            raise NodeError(f"{name} is not installed here, and the nodes need it. Install gpupool again.")
        origin = Path(spec.origin)
        if origin.name == "__init__.py":
            files |= {f"{name}/{path.name}": str(path) for path in origin.parent.glob("*.py")}
        else:
            files[origin.name] = spec.origin
    return {name: _read(files[name]) for name in sorted(files)}


def _read(path: str) -> bytes:
    with io.FileIO(path) as file:
        return file.readall()


@functools.cache
def digest() -> str:
    """The program's name on a node. Any edit changes it."""
    return hashlib.sha256(b"".join(name.encode() + code for name, code in _files().items())).hexdigest()[:16]


def name_after(setup: list[str]) -> str:
    """The program's name after a pool's `setup`. Other lines need a new agent, as another release does."""
    return f"{digest()}-{digest_of(setup)[:8]}" if setup else digest()


@functools.cache
def archive() -> bytes:
    """The program as a zip file."""
    return zip_files(_files())


def source(module: str) -> str:
    """The text of a module of `gpupool.node` that has to run before the rest is installed."""
    return _files()[f"gpupool/node/{module}.py"].decode()
