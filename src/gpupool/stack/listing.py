"""Every stack that this user has up, or that still holds something."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from gpupool.clouds.registry import RegisteredStack, entries
from gpupool.errors import CouldNotLook, GpuPoolError
from gpupool.runner.jobs.sources import bucket_errors
from gpupool.runner.runner import Runner
from gpupool.stack.accounts import Accounts
from gpupool.stack.engine.project import folder_served_by
from gpupool.stack.journal import scopes_in
from gpupool.stack.known import find_state, find_tagged
from gpupool.stack.status import NodeState, stack_status
from gpupool.stack.tagged import TaggedStack, scan_clouds

# Standard storage on the clouds, in its cheaper regions.
BUCKET_USD_PER_GB_MONTH = 0.023


@dataclass
class StackOverview:
    """One row of `gpupool stacks`. A field that could not be found out is None, and `problems` says why."""

    id: str
    stack: str
    project: str | None
    state: str = "unknown"
    """`up`; `ended` if no node runs; `no state` if only the cloud knows it; or `unknown`."""
    nodes: int | None = None
    usd_per_hour: float | None = None
    spent_usd: float | None = None
    deadline: float | None = None
    """In seconds since the epoch. None also if there is none."""
    unfetched: list[str] | None = None
    bucket_bytes: int | None = None
    """Only for a stack with no running node."""
    bucket_usd_per_month: float | None = None
    problems: list[str] = field(default_factory=list)


def _fill(overview: StackOverview, runner: Runner, accounts: Accounts) -> None:
    with contextlib.closing(runner):
        status = stack_status(runner, accounts)
        overview.nodes = sum(node.state is not NodeState.ENDED for node in status.nodes)
        overview.usd_per_hour = status.usd_per_hour
        overview.spent_usd = status.spent_usd
        overview.problems += status.problems
        if status.seconds_left is not None:
            overview.deadline = time.time() + status.seconds_left
        if not status.problems:
            overview.unfetched = status.unfetched
        if not overview.nodes and runner.finder.buckets:
            with bucket_errors():
                overview.bucket_bytes = sum(size for each in runner.finder.buckets for _, size in each.sizes(""))
            overview.bucket_usd_per_month = overview.bucket_bytes / 2**30 * BUCKET_USD_PER_GB_MONTH


def _fill_from_cloud(overview: StackOverview, tagged: TaggedStack) -> None:
    if not overview.problems:
        overview.state = "no state"
    try:
        _fill(overview, tagged.runner(), tagged.accounts)
    finally:
        overview.nodes = len(tagged.running)
        overview.usd_per_hour = tagged.usd_per_hour


def _of_entry(entry: RegisteredStack) -> StackOverview | None:
    """The overview of a registered stack. None if nothing is left of it."""
    overview = StackOverview(entry.id, entry.stack, str(folder_served_by(entry.folder)))
    held = None
    try:
        held = find_state(entry.id)
    except CouldNotLook as error:
        overview.problems.append(str(error))
    try:
        inventory = held.state.inventory if held else None
        if inventory:
            accounts = Accounts.of(inventory)
            _fill(overview, Runner(inventory, accounts, wait_for_boot=False), accounts)
            if not overview.problems:
                overview.state = "up" if overview.nodes else "ended"
        elif held or entry.places != []:
            if held:
                tagged = TaggedStack(entry.id, Accounts(entry.id, scopes_in(held.state)).find())
            else:
                tagged = find_tagged(entry.id)
            _fill_from_cloud(overview, tagged)
            if held:
                overview.state = "up" if overview.nodes else "ended"
            elif not (tagged.found or overview.unfetched or overview.problems):
                return None
        elif not overview.problems:
            return None
    except GpuPoolError as error:
        overview.problems.append(str(error))
    return overview


def _of_tagged(tagged: TaggedStack) -> StackOverview:
    overview = StackOverview(tagged.id, tagged.name, None)
    try:
        _fill_from_cloud(overview, tagged)
    except GpuPoolError as error:
        overview.problems.append(str(error))
    return overview


def list_stacks(ask_clouds: bool, project: str | None = None) -> tuple[list[StackOverview], list[str]]:
    """The stacks, and why there may be more. With `ask_clouds`, also those of this user's that only a cloud knows."""
    with ThreadPoolExecutor(4) as threads:
        overviews = [*filter(None, threads.map(_of_entry, entries()))]
        if not ask_clouds:
            return overviews, []
        scan = scan_clouds(project=project)
        listed = {each.id for each in overviews}
        overviews += threads.map(_of_tagged, [each for each in scan.stacks if each.is_ours and each.id not in listed])
    return overviews, scan.problems
