"""Commands that open a way to a node."""

from __future__ import annotations

import contextlib
import subprocess
import time
from typing import Annotated

import typer

from gpupool.cli.common import (
    Local,
    PoolOption,
    Repeated,
    StackArgument,
    attach,
)
from gpupool.errors import NodeError, SpecError
from gpupool.terminal import say

NodeOption = Annotated[str | None, typer.Option(help="A name or an index. Default: the head.")]


def ssh(
    stack: StackArgument,
    command: Annotated[Repeated, typer.Argument(metavar="[-- COMMAND]")] = None,
    node: NodeOption = None,
    local: Local = False,
) -> None:
    """Open a shell on a node, or run a command there. The pool is not idle meanwhile.

    Several words are a program and its arguments. One word alone is a line for the node's shell: "pwd; ls".
    """
    door = attach(stack, local).door(node)
    line = door.shell(command or [])
    try:
        shell = subprocess.Popen(line, cwd=None if door.node.host else door.node.root)
    except OSError as error:
        raise SpecError(f"{line[0]} cannot be run: {error.strerror}.") from None
    while shell.poll() is None:
        with contextlib.suppress(NodeError, subprocess.TimeoutExpired, KeyboardInterrupt):
            try:
                door.ask("limits", in_use=True)
            finally:
                shell.wait(2)
    raise typer.Exit(shell.returncode)


def forward(
    stack: StackArgument,
    port: Annotated[int, typer.Argument(min=1, max=65535, help="On the node's loopback.")],
    local_port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: a free one.")] = None,
    node: NodeOption = None,
    local: Local = False,
) -> None:
    """Tunnel a node's port to this machine, until Ctrl-C."""
    door = attach(stack, local).door(node)
    print(f"127.0.0.1:{door.forward(port, local_port)} leads to port {port} on {door.node.name}.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(2)
            # Asking reopens a connection that dropped, and the tunnel with it.
            with contextlib.suppress(NodeError):
                door.ask("limits")


def notebook(
    stack: StackArgument,
    gpus: Annotated[int | None, typer.Option(help="How many it holds. Default: one, if there are any.")] = None,
    pool: PoolOption = None,
    local_port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: a free one.")] = None,
    local: Local = False,
) -> None:
    """Open JupyterLab on the pool, until Ctrl-C. New and changed files then come home."""
    from gpupool.options import Options
    from gpupool.services.starting import start_notebook

    runner = attach(stack, local)
    if gpus is None:
        gpus = int(any(any(group.sizes("gpu").values()) for group in runner.groups if pool in (None, group.pool.name)))
    job, link = start_notebook(runner, Options(gpus=gpus, pool=pool, torch=False), local_port)
    try:
        print(link, flush=True)
        job.wait()
    except KeyboardInterrupt:
        job.cancel()
    if "output" in job.record["unfetched"]:
        say(f"Its files are in {job.fetch()}")
