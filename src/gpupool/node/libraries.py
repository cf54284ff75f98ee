"""The compiled libraries that the client brings to a node: psutil, and those that a bucket needs.

The bootstrap links them into a folder of the program, which is last on the agent's path. So the agent just imports
them. Code that runs under a job's own Python, where the folder is on no path, imports them like this:

    with libraries.importable():
        import psutil
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

# The bootstrap has this name too. Its hyphen keeps a job, which has the program on its path, from importing it.
FOLDER = str(Path(__file__).parents[2] / "agent-libraries")


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """Let the block import the agent's libraries. A copy in this Python's own environment comes first."""
    if FOLDER in sys.path:
        yield
        return
    sys.path.append(FOLDER)
    try:
        yield
    finally:
        sys.path.remove(FOLDER)


def forget() -> None:
    """Drop the agent's libraries from `sys.modules`, so that the user's code finds only its own packages.

    Call it in a rank, once gpupool needs them no more in that process: psutil looks itself up there by name.
    """
    for library in ("psutil", "obstore"):
        origin = getattr(sys.modules.get(library), "__file__", None) or ""
        if origin.startswith(FOLDER):
            for name in list(sys.modules):
                if name.partition(".")[0] == library:
                    del sys.modules[name]
