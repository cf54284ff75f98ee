"""The node program, which travels with the client so that both are of one release."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import io
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


@functools.cache
def _files() -> dict[str, bytes]:
    """All of gpupool, which a job's code may import, and the two libraries that a job needs."""
    files = {f"gpupool/{path.relative_to(PACKAGE)}": path for path in PACKAGE.rglob("*.py")}
    for name in ("cloudpickle", "pynvml"):
        origin = Path(str(importlib.util.find_spec(name).origin))  # type: ignore[union-attr]
        if origin.name == "__init__.py":
            files |= {f"{name}/{path.name}": path for path in origin.parent.glob("*.py")}
        else:
            files[origin.name] = origin
    return {name: files[name].read_bytes() for name in sorted(files)}


@functools.cache
def digest() -> str:
    return hashlib.sha256(b"".join(name.encode() + code for name, code in _files().items())).hexdigest()[:16]


@functools.cache
def archive() -> bytes:
    import zipfile

    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, code in _files().items():
            zipped.writestr(name, code)
    return buffer.getvalue()


def source(module: str) -> str:
    """The text of a module of `gpupool.node` that has to run before the rest is installed."""
    return _files()[f"gpupool/node/{module}.py"].decode()
