"""Gives the processes of a Ray node that was started ahead of its job that job's variables and folder.

A raylet passes its own environment on, and had none of the job's. So each Python of a spare node calls `follow` as it
starts, from `startup/sitecustomize.py`. That is on the way of every Ray worker, so this module imports little.
"""

from __future__ import annotations

import _thread
import marshal
import os
import select
import socket
import sys

VARIABLE = "GPUPOOL_RAY_HANDOVER"
"""Holds three lines: the path of the socket, that of the file with the changes, and the name of a worker's program."""

Changes = tuple[str, dict[str, str | None]]
"""The job's folder, and the variables that it has otherwise than the spare node. None is for one that it lacks."""


def follow() -> None:
    """Take on the job's variables and folder: a worker before it starts, and one of Ray's services when they come."""
    socket_path, changes_path, worker_program = os.environ[VARIABLE].split("\n")
    changes = os.open(changes_path, os.O_RDONLY)
    rank = socket.socket(socket.AF_UNIX)
    # The rank listens only until it has written the changes.
    is_early = rank.connect_ex(socket_path) == 0
    if is_early and not any(os.path.basename(word) == worker_program for word in sys.orig_argv):
        _thread.start_new_thread(_take_on, (rank, changes, is_early))
        return
    _take_on(rank, changes, is_early)
    # Only a new interpreter reads PYTHONPATH, and the job's own `sitecustomize`.
    os.execv(sys.executable, sys.orig_argv)


def _take_on(rank: socket.socket, changes: int, is_early: bool) -> None:
    if is_early:
        # It reads as closed, in one way or another, when the changes are there.
        poller = select.poll()
        poller.register(rank, select.POLLIN)
        poller.poll()
    with open(changes, "rb") as file:
        cwd, variables = marshal.load(file)
    os.chdir(cwd)
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    rank.close()
