"""The node program, which travels with the client so that both are of one release."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
from pathlib import Path

from gpupool.errors import NodeError
from gpupool.util.files import digest_of, zip_files

PACKAGE = Path(__file__).parents[2]


@functools.cache
def _files() -> dict[str, bytes]:
    """All of gpupool, which a job's code may import, and the two pure-Python libraries that a job needs."""
    files = {f"gpupool/{path.relative_to(PACKAGE)}": path for path in PACKAGE.rglob("*.py")}
    for name in ("cloudpickle", "pynvml"):
        spec = importlib.util.find_spec(name)
        if not spec or not spec.origin:
            raise NodeError(f"{name} is not installed here, and the nodes need it. Install gpupool again.")
        origin = Path(spec.origin)
        if origin.name == "__init__.py":
            files |= {f"{name}/{path.name}": path for path in origin.parent.glob("*.py")}
        else:
            files[origin.name] = origin
    return {name: files[name].read_bytes() for name in sorted(files)}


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
