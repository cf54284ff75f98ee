"""Commands that open a way to a node."""

from __future__ import annotations

import subprocess
import sys
import time

import click

from gpupool.cli.common import (
    Repeated,
    attach,
    local_flag,
    pool_option,
    stack_argument,
)
from gpupool.cli.parsing import Command, as_list
from gpupool.cli.shell import gpus_for_one
from gpupool.errors import NodeError, SpecError
from gpupool.util.terminal import say

node_option = click.option("--node", help="A name or an index. Default: the head.")


@click.command(cls=Command)
@stack_argument
@click.argument("command", nargs=-1, callback=as_list, metavar="[-- COMMAND]")
@node_option
@local_flag
def ssh(stack: str, command: Repeated, node: str | None, local: bool) -> None:
    """Open a shell on a node, or run a command there. The pool is not idle meanwhile.

    Several words are a program and its arguments. One word alone is a line for the node's shell: "pwd; ls".
    """
    from gpupool.protocol.rpc import GetLimits
    from gpupool.runner.nodes.tunnels import launched_node
    from gpupool.util.log import ignoring

    runner = attach(stack, local)
    head = runner.finder.head_of(node) if node else None
    if node and head and head.pool.cloud_range:
        agent = runner.agent(head.node.name)
        line = agent.shell(command or [], launched_node(agent, node))
    else:
        agent = runner.agent(node)
        line = agent.shell(command or [])
    try:
        shell = subprocess.Popen(line, cwd=None if agent.node.host else agent.node.root)
    except OSError as error:
        raise SpecError(f"{line[0]} cannot be run: {error.strerror}.") from None
    while shell.poll() is None:
        try:
            with ignoring("keeping the pool from going idle", NodeError):
                agent.ask(GetLimits(in_use=True))
            shell.wait(2)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            continue  # the shell goes on, and a Ctrl-C is its own business
    sys.exit(shell.returncode)


@click.command("ssh-config", cls=Command)
@stack_argument
@local_flag
def ssh_config(stack: str, local: bool) -> None:
    """Print entries for ~/.ssh/config, with which plain ssh, rsync and VS Code reach each node as STACK-NODE."""
    from gpupool.runner.nodes import ssh_config as config
    from gpupool.runner.nodes.tunnels import launched_nodes

    runner = attach(stack, local)
    nodes = [(pool, node) for pool in runner.inventory.pools for node in pool.nodes]
    for group in runner.groups:
        if group.pool.cloud_range:
            nodes += [(group.pool, node) for node in launched_nodes(group.head()).values()]
    print(config.ssh_config(runner.inventory, nodes))


@click.command(cls=Command)
@stack_argument
@click.argument("port", type=click.IntRange(min=1, max=65535), help="On the node's loopback.")
@click.option("--local-port", type=click.IntRange(min=1, max=65535), help="Default: a free one.")
@node_option
@click.option("--job", metavar="JOB", help="The first node of this job, once it runs.")
@local_flag
def forward(stack: str, port: int, local_port: int | None, node: str | None, job: str | None, local: bool) -> None:
    """Tunnel a node's port to this machine, until Ctrl-C."""
    from gpupool.protocol.rpc import GetLimits
    from gpupool.runner.jobs.watching import wait_for_ranks
    from gpupool.util.log import ignoring

    if job and node:
        raise SpecError("--job and --node both say which node is meant. Keep one.")
    runner = attach(stack, local)
    if job:
        node = wait_for_ranks(runner.job(job).tracker, printer=None).nodes[0]
    head = runner.finder.head_of(node) if node else None
    agent = runner.agent(head.node.name if head else node)
    name = node if node and not node.isdigit() else agent.node.name
    print(f"127.0.0.1:{runner.forward(port, local_port, name)} leads to port {port} on {name}.", flush=True)
    with ignoring("forwarding a port", KeyboardInterrupt):
        while True:
            time.sleep(2)
            # Asking reopens a connection that dropped, and the tunnel with it.
            with ignoring("keeping the tunnel open", NodeError):
                agent.ask(GetLimits())


@click.command(cls=Command)
@stack_argument
@click.option("--gpus", type=int, help="How many it holds. Default: one, if there are any.")
@pool_option
@click.option("--local-port", type=click.IntRange(min=1, max=65535), help="Default: a free one.")
@local_flag
def notebook(stack: str, gpus: int | None, pool: str | None, local_port: int | None, local: bool) -> None:
    """Open JupyterLab on the pool, until Ctrl-C. New and changed files then come home."""
    from gpupool.integrations.starting import start_notebook
    from gpupool.protocol.records import Artifact
    from gpupool.runner.options import Options

    runner = attach(stack, local)
    options = Options(pool=pool, torch=False)
    options = options.but(gpus=gpus_for_one(runner, options) if gpus is None else gpus)
    job, link = start_notebook(runner, options, local_port)
    try:
        print(link, flush=True)
        job.wait()
    except KeyboardInterrupt:
        job.cancel()
    if Artifact.OUTPUT in job.record.unfetched:
        say(f"Its files are in {job.fetch()}")
