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
from gpupool.errors import GpuPoolError, SpecError
from gpupool.node.host.gpus import survey
from gpupool.node.host.workdirs import clear_up_after_crash
from gpupool.node.retire import end_agent, retire
from gpupool.node.storage.bulk import Progress
from gpupool.node.storage.download import copy_listing
from gpupool.node.storage.finished import settle_after_crash
from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.job_output import plain_output, read_output
from gpupool.node.storage.manifests import OUTPUT
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol.inventory import Inventory, Keys, Node, Pool
from gpupool.protocol.job_folder import JobFolder
from gpupool.protocol.records import Artifact
from gpupool.protocol.request import JobKind
from gpupool.protocol.stored import Place
from gpupool.runner.blocks import enclosing_runner
from gpupool.runner.options import Options
from gpupool.runner.packing.project import RUNS
from gpupool.runner.runner import Runner
from gpupool.util.home import home
from gpupool.util.terminal import say, say_once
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
    return len(survey().devices())


@functools.cache
def _machine(_home: str, nodes: int, slots: int, pid: int) -> Runner:
    """Make a local pool with no stack, which lasts as long as this process. `_home` only keys the cache."""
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
                _retire_here(Path(node.root))

    return runner


def _retire_here(root: Path) -> None:
    """Remove a node as this process ends. Output that nobody has fetched is moved out first, or else it stays."""
    end_agent(str(root))
    try:
        if root.exists():
            clear_up_after_crash(root, SnapshotStore(root))
        for folder in map(JobFolder, [*root.glob("jobs/*"), *root.glob("parts/*")]):
            _bring_home(folder)
    except (OSError, GpuPoolError) as error:
        say(f"Output that was not fetched stays in {root}, since it could not be brought home: {error}")
        return
    retire(str(root))


def _bring_home(folder: JobFolder) -> None:
    """Copy the output of a job, or of a part that was kept, unless it has been fetched."""
    record = folder.read_record()
    is_fetched = record and not record.state.is_active and Artifact.OUTPUT not in record.unfetched
    if is_fetched or folder.fetched.exists():
        return
    settle_after_crash(folder)
    store = FolderStore(folder.path)
    if record:
        listing = read_output(store, Place(str(folder.path)), record, lambda: plain_output(store)).listing
    else:
        listing = plain_output(store).below(OUTPUT)
    if not listing.is_empty:
        target = Path(RUNS, folder.path.name)
        copy_listing(store, listing, target, Progress())
        say(f"The output of job {folder.path.name} was not fetched. It is now in {target}")
