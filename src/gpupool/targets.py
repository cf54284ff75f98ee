"""Where a call runs."""

from __future__ import annotations

import atexit
import functools
import os
import secrets
import shutil
from pathlib import Path

from gpupool.compute import rehearsing
from gpupool.errors import GpuPoolError, SpecError
from gpupool.home import home
from gpupool.inventory import Inventory, Keys, Node, Pool
from gpupool.node.cards import survey
from gpupool.node.folders import ACTIVE, JobFolder
from gpupool.node.output import settle_after_crash
from gpupool.node.retire import end_agent, retire
from gpupool.node.tree import scan
from gpupool.options import Options
from gpupool.runner import Runner
from gpupool.runner.blocks import enclosing_runner
from gpupool.runner.project import RUNS
from gpupool.terminal import say, say_once
from gpupool.units import count

HERE_IDLE_SECONDS = 300


def runner_for(kind: str, options: Options, is_function: bool) -> Runner:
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
        return _temporary(kind, options.but(cloud="local"), is_function)
    if options.remote is None:
        say_once(f"Running on the stack {runner.inventory.name}.")
    return runner


def _temporary(kind: str, options: Options, is_function: bool) -> Runner:
    from gpupool.stack.temporary import temporary_runner

    return temporary_runner(kind, options, is_function)


def _here(kind: str, options: Options) -> Runner:
    nodes = options.nodes or 1
    if options.gpus and options.gpus % nodes:
        raise SpecError(f"gpus={options.gpus} does not divide among {count(nodes, 'node')}. Choose a multiple.")
    own = _own_gpus()
    slots = max((options.gpus or 0) // nodes, own // nodes, bool(options.gpu_type))
    runner = _machine(str(home()), nodes, slots, os.getpid())
    if not runner.keep_alive():
        runner.wait_ready()
    return runner


@functools.cache
def _own_gpus() -> int:
    return len(survey().devices())


@functools.cache
def _machine(_home: str, nodes: int, slots: int, pid: int) -> Runner:
    """A local pool with no stack, which lasts as long as this process."""
    from gpupool.keys import new_link_key

    token = secrets.token_hex(6)
    members = [
        Node(
            name=f"here-{index}",
            root=str(home("nodes") / token / str(index)),
            usd_per_hour=0,
            first_device=index * slots,
        )
        for index in range(nodes)
    ]
    pool = Pool(name="here", cloud="local", nodes=members, gpus_per_node=slots, idle_seconds=HERE_IDLE_SECONDS)
    keys = Keys(client="", link=new_link_key() if nodes > 1 else "")
    runner = Runner(Inventory(name="this machine", id=token, pools=[pool], keys=keys), in_place=True)

    @atexit.register
    def leave() -> None:
        if os.getpid() == pid:
            runner.close()
            for node in members:
                _retire_here(Path(node.root))

    return runner


def _retire_here(root: Path) -> None:
    """Remove a node as this process ends. Output that nobody has fetched is moved out first, or else it stays."""
    end_agent(str(root))
    try:
        for folder in map(JobFolder, [*root.glob("jobs/*"), *root.glob("parts/*")]):
            record = folder.read_record()
            is_fetched = record["state"] not in ACTIVE and "output" not in record["unfetched"] if record else False
            if not (is_fetched or folder.fetched.exists() or scan(folder.output).is_empty):
                settle_after_crash(folder)
                target = Path(RUNS, folder.path.name)
                shutil.copytree(folder.output, target, symlinks=True, dirs_exist_ok=True)
                say(f"The output of job {folder.path.name} was not fetched. It is now in {target}")
    except (OSError, GpuPoolError) as error:
        return say(f"Output that was not fetched stays in {root}, since it could not be brought home: {error}")
    retire(str(root))
