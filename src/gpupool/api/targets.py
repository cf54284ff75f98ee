"""Chooses where a call runs: on a named stack, on a temporary one, or on this machine."""

from __future__ import annotations

import atexit
import functools
import logging
import os
import secrets
from pathlib import Path

from gpupool.catalog.kinds import LOCAL
from gpupool.compute import rehearsing
from gpupool.errors import SpecError
from gpupool.protocol.inventory import Inventory, Keys, Node, Pool
from gpupool.protocol.request import JobKind
from gpupool.runner.blocks import enclosing_runner
from gpupool.runner.options import Options
from gpupool.runner.runner import Runner
from gpupool.util.home import home
from gpupool.util.terminal import say_once
from gpupool.util.units import count

log = logging.getLogger(__name__)
HERE_IDLE_SECONDS = 300


def runner_for(kind: JobKind, options: Options, is_function: bool) -> Runner:
    """Return the runner for a job with these options. `is_function` tells a pickled call from a command."""
    if options.remote is False:
        return _here(kind, options)
    if not options.stack and options.makes_a_stack:
        return _temporary(kind, options, is_function)
    stack = options.stack or enclosing_runner() or os.environ.get("GPUPOOL_STACK")
    if not stack and not options.remote:
        say_once("No stack is named, so this runs on this machine.")
        return _here(kind, options)
    from gpupool.stack.attachment import NotUp, default_stack, find_runner

    try:
        if not (stack or default_stack()):
            raise NotUp(
                "remote=True needs a stack. Start one with `gpupool up STACK`, then pass stack=, "
                "use `with gp.attach(STACK):`, or set GPUPOOL_STACK. GPUPOOL_CLOUD=local rehearses it here."
            )
        runner = find_runner(stack)
    except NotUp:
        if stack or not rehearsing():
            raise
        log.info("No stack is up, so the call is rehearsed on a temporary one")
        return _temporary(kind, options.but(cloud=LOCAL), is_function)
    if options.remote is None:
        say_once(f"Running on the stack {runner.inventory.name}.")
    return runner


def _temporary(kind: JobKind, options: Options, is_function: bool) -> Runner:
    from gpupool.stack.temporary import temporary_runner

    return temporary_runner(kind, options, is_function)


def _here(kind: JobKind, options: Options) -> Runner:
    nodes = options.nodes or 1
    if options.gpus and options.gpus % nodes:
        raise SpecError(f"gpus={options.gpus} does not divide among {count(nodes, 'node')}. Choose a multiple.")
    slots = max(options.gpus or 0, _own_gpus()) // nodes
    if options.gpu_type:
        slots = max(slots, 1)
    runner = _machine(str(home()), nodes, slots, os.getpid())
    if not runner.keep_alive():
        runner.wait_ready()
    return runner


@functools.cache
def _own_gpus() -> int:
    from gpupool.node.host.gpus import survey

    return len(survey().devices())


@functools.cache
def _machine(_home: str, nodes: int, slots: int, pid: int) -> Runner:
    """Make a local pool with no stack, which lasts as long as this process. `_home` only keys the cache."""
    from gpupool.api.stackless_exit import remove_node
    from gpupool.util.keys import new_link_key

    token = secrets.token_hex(6)
    log.info("Making a pool on this machine: %d nodes of %d slots", nodes, slots)
    members = [
        Node(
            name=f"here-{index}",
            root=str(home("nodes") / token / str(index)),
            usd_per_hour=0,
            first_device=index * slots,
        )
        for index in range(nodes)
    ]
    pool = Pool(name="here", cloud=LOCAL, nodes=members, gpus_per_node=slots, idle_seconds=HERE_IDLE_SECONDS)
    keys = Keys(client="", link=new_link_key() if nodes > 1 else "")
    runner = Runner(Inventory(name="this machine", id=token, pools=[pool], keys=keys), in_place=True)

    @atexit.register
    def leave() -> None:
        if os.getpid() == pid:
            runner.close()
            for node in members:
                remove_node(Path(node.root))

    return runner
