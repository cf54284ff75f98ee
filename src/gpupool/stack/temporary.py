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

from gpupool import catalog, forks
from gpupool.catalog.gpus import is_kind
from gpupool.compute import choose_cloud
from gpupool.errors import SpecError
from gpupool.options import Options
from gpupool.placement import place
from gpupool.runner import Runner, recipes
from gpupool.spec import ClusterSpec, PoolSpec
from gpupool.spec.cluster import CLOUDS
from gpupool.stack.project import TEMPORARY
from gpupool.stack.stack import Stack
from gpupool.terminal import say
from gpupool.units import show_duration

_stacks: dict[str, tuple[Stack, Runner]] = {}
_lock = forks.Lock()


def temporary_name() -> str:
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
    machines = [machine for cloud in CLOUDS for machine in catalog.machines(cloud)]
    sizes = [machine.gpus for machine in machines if gpu_type and is_kind(machine.gpu, gpu_type)]
    return math.ceil(gpus / max(sizes, default=gpus))


def _pool_for(kind: str, options: Options) -> PoolSpec:
    image = recipes.image_of(options)
    if options.compute:
        return PoolSpec(**{**options.compute.to_pool().to_data(), "image": image})
    cloud = choose_cloud(options.cloud, options.vm_type)
    gpus = options.gpus if options.gpus is not None or options.vm_type else 1
    shape = {"cloud": cloud, "gpu": options.gpu_type, "image": image}
    if cloud == "local":
        nodes = options.nodes or (1 if kind == "function" else _nodes_on_a_cloud(options.gpu_type, gpus or 1))
        return PoolSpec(**shape, nodes=nodes, gpus_per_node=math.ceil((1 if gpus is None else gpus) / nodes))
    shape |= {"machine_type": options.vm_type, "regions": options.region}
    # As few nodes as hold the GPUs.
    counts = [1] if kind == "function" else [options.nodes] if options.nodes else range(1, (gpus or 1) + 1)
    failures = []
    for nodes in counts:
        pool = PoolSpec(**shape, nodes=nodes, gpus_per_node=gpus and min(math.ceil(gpus / nodes), 64))
        try:
            place(ClusterSpec(pools={"main": pool}))
            return pool
        except SpecError as failure:
            failures.append(failure)
    raise failures[-1]


def temporary_runner(kind: str, options: Options, is_function: bool) -> Runner:
    """Calls that ask for the same machines share them."""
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
    """By another process, since an interpreter that is shutting down can start no threads."""
    pid, folder = os.getpid(), stack.reference.start

    @atexit.register
    def remove() -> None:
        command = [sys.executable, "-m", "gpupool", "down", stack.name, "--yes", *["--force"] * force]
        # The name is exact. With GPUPOOL_CLOUD=local it would be taken for that of the stack's rehearsal.
        env = {name: value for name, value in os.environ.items() if name != "GPUPOOL_CLOUD"}
        if os.getpid() == pid and subprocess.call(
            command, cwd=folder if folder.is_dir() else "/", env=env, stdout=subprocess.DEVNULL
        ):
            say(f"The stack {stack.name} stays until its nodes are idle. See `gpupool jobs {stack.name}`.")

    return remove
