"""Stacks that a call makes for itself. They go when the process ends, and their nodes end themselves when idle."""

from __future__ import annotations

import atexit
import json
import math
import os
import secrets
import subprocess
import sys
from collections.abc import Callable

from gpupool.catalog.gpus import is_kind
from gpupool.catalog.kinds import CLOUDS, kind_of
from gpupool.compute import choose_cloud
from gpupool.errors import SpecError
from gpupool.placement import place
from gpupool.protocol.request import JobKind
from gpupool.runner.options import Options
from gpupool.runner.packing import recipes
from gpupool.runner.runner import Runner
from gpupool.spec import ClusterSpec, PoolSpec
from gpupool.spec.arguments import PoolArguments
from gpupool.stack.engine.project import TEMPORARY
from gpupool.stack.stack import Stack
from gpupool.util import forks
from gpupool.util.terminal import say
from gpupool.util.units import show_duration

_stacks: dict[str, tuple[Stack, Runner]] = {}
_lock = forks.Lock()


def temporary_name() -> str:
    """A new name for a temporary stack."""
    return f"{TEMPORARY}{secrets.token_hex(4)}"


def start(stack: Stack) -> Runner:
    """Say the price, then bring it up. If that fails, nothing is left."""
    say(str(stack.plan(offline=True)))
    try:
        return stack.up()
    except BaseException:
        stack.abandon()
        raise


def _nodes_on_a_cloud(gpu_type: str | None, gpus: int) -> int:
    """How few machines of the catalog would hold the GPUs, so that a rehearsal has their shape."""
    machines = [machine for cloud in CLOUDS.values() for machine in cloud.machines()]
    sizes = [machine.gpus for machine in machines if gpu_type and is_kind(machine.gpu, gpu_type)]
    return math.ceil(gpus / max(sizes, default=gpus))


def _pool_for(kind: JobKind, options: Options) -> PoolSpec:
    image = recipes.image_of(options)
    if options.compute:
        return PoolSpec(**{**options.compute.to_pool().to_data(), "image": image})
    cloud = choose_cloud(options.cloud, options.vm_type)
    gpus = options.gpus if options.gpus is not None or options.vm_type else 1
    shape: PoolArguments = {"cloud": cloud, "gpu": options.gpu_type, "image": image}
    if kind_of(cloud).is_local:
        nodes = options.nodes or (1 if kind is JobKind.FUNCTION else _nodes_on_a_cloud(options.gpu_type, gpus or 1))
        shape |= {"nodes": nodes, "gpus_per_node": math.ceil((1 if gpus is None else gpus) / nodes)}
        return PoolSpec(**shape)
    shape |= {"machine_type": options.vm_type, "regions": options.region}
    # As few nodes as hold the GPUs.
    counts = [options.nodes] if options.nodes else list(range(1, (gpus or 1) + 1))
    if kind is JobKind.FUNCTION:
        counts = [1]
    failures = []
    for nodes in counts:
        shape |= {"nodes": nodes, "gpus_per_node": gpus and min(math.ceil(gpus / nodes), 64)}
        pool = PoolSpec(**shape)
        try:
            place(ClusterSpec(pools={"main": pool}))
            return pool
        except SpecError as failure:
            failures.append(failure)
    raise failures[-1]


def temporary_runner(kind: JobKind, options: Options, is_function: bool) -> Runner:
    """A runner on a temporary stack that fits a call. Calls that ask for the same machines share them."""
    pool = _pool_for(kind, options)
    if is_function:
        recipes.check_python(pool.image)
    spec = ClusterSpec(pools={"main": pool}, idle_timeout=options.keepalive)
    key = json.dumps([spec.to_data(), os.getpid(), os.environ.get("GPUPOOL_CLOUD")])
    with _lock:
        if key not in _stacks:
            stack = Stack(temporary_name(), spec)
            _stacks[key] = stack, start(stack)
            remove_at_exit(stack, force=False)
        elif not _stacks[key][1].keep_alive():
            say(f"The machines ended after {show_duration(options.keepalive)} idle. Starting them again.")
            _stacks[key] = _stacks[key][0], _stacks[key][0].up()
        return _stacks[key][1]


def remove_at_exit(stack: Stack, force: bool) -> Callable[[], None]:
    """Have a stack removed when this process ends, and return the `atexit` hook.

    Another process does it, since an interpreter that is shutting down can start no threads.
    """
    pid = os.getpid()
    folder = stack.reference.start

    @atexit.register
    def remove() -> None:
        if os.getpid() != pid:
            return  # a forked child
        command = [sys.executable, "-m", "gpupool", "down", stack.name, "--yes"]
        if force:
            command.append("--force")
        # The name is exact. With GPUPOOL_CLOUD=local it would be taken for that of the stack's rehearsal.
        env = {name: value for name, value in os.environ.items() if name != "GPUPOOL_CLOUD"}
        cwd = folder if folder.is_dir() else "/"
        if subprocess.call(command, cwd=cwd, env=env, stdout=subprocess.DEVNULL):
            say(f"The stack {stack.name} stays until its nodes are idle. See `gpupool jobs {stack.name}`.")

    return remove
