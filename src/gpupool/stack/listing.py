"""Every stack that this user has up, or that still holds something."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from gpupool.clouds.registry import Entry, entries
from gpupool.errors import CouldNotLook, GpuPoolError
from gpupool.runner import Runner
from gpupool.runner.sources import bucket_errors
from gpupool.stack.accounts import Accounts
from gpupool.stack.known import find_remains, find_state
from gpupool.stack.project import folder_served_by
from gpupool.stack.remains import Remains, take_census
from gpupool.stack.status import stack_status

# Standard storage on either cloud, in its cheaper regions.
BUCKET_USD_PER_GB_MONTH = 0.023


@dataclass
class Overview:
    """One stack. A field that could not be found out is None, and `problems` says why."""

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


def _fill(overview: Overview, runner: Runner, accounts: Accounts) -> None:
    with contextlib.closing(runner):
        status = stack_status(runner, accounts)
        overview.nodes = sum(node["state"] != "ended" for node in status["nodes"])
        overview.usd_per_hour, overview.spent_usd = status["usd_per_hour"], status["spent_usd"]
        overview.problems += status["problems"]
        if status["seconds_left"] is not None:
            overview.deadline = time.time() + status["seconds_left"]
        if not status["problems"]:
            overview.unfetched = status["unfetched"]
        if not overview.nodes and runner.directory.buckets:
            with bucket_errors():
                overview.bucket_bytes = sum(size for each in runner.directory.buckets for _, size in each.sizes(""))
            overview.bucket_usd_per_month = overview.bucket_bytes / 2**30 * BUCKET_USD_PER_GB_MONTH


def _fill_from_cloud(overview: Overview, remains: Remains) -> None:
    if not overview.problems:
        overview.state = "no state"
    try:
        _fill(overview, remains.runner(), remains.accounts)
    finally:
        overview.nodes, overview.usd_per_hour = len(remains.running), remains.usd_per_hour


def _of_entry(entry: Entry) -> Overview | None:
    """None if nothing is left of it."""
    overview = Overview(entry.id, entry.stack, str(folder_served_by(entry.folder)))
    held = None
    try:
        held = find_state(entry.id)
    except CouldNotLook as error:
        overview.problems.append(str(error))
    try:
        if held and (inventory := held.state.inventory):
            accounts = Accounts.of(inventory)
            _fill(overview, Runner(inventory, accounts, patient=False), accounts)
            overview.state = "unknown" if overview.problems else "up" if overview.nodes else "ended"
        elif held or entry.places != []:
            remains = (
                Remains(entry.id, Accounts(entry.id, held.state.places).find()) if held else find_remains(entry.id)
            )
            _fill_from_cloud(overview, remains)
            if held:
                overview.state = "up" if overview.nodes else "ended"
            elif not (remains.found or overview.unfetched or overview.problems):
                return None
        elif not overview.problems:
            return None
    except GpuPoolError as error:
        overview.problems.append(str(error))
    return overview


def _of_remains(remains: Remains) -> Overview:
    overview = Overview(remains.id, remains.name, None)
    try:
        _fill_from_cloud(overview, remains)
    except GpuPoolError as error:
        overview.problems.append(str(error))
    return overview


def list_stacks(ask_clouds: bool, project: str | None = None) -> tuple[list[Overview], list[str]]:
    """The stacks, and why there may be more. With `ask_clouds`, also those of this user's that only a cloud knows."""
    with ThreadPoolExecutor(4) as threads:
        overviews = [*filter(None, threads.map(_of_entry, entries()))]
        if not ask_clouds:
            return overviews, []
        census, listed = take_census(project=project), {each.id for each in overviews}
        overviews += threads.map(
            _of_remains, [each for each in census.stacks if each.is_ours and each.id not in listed]
        )
    return overviews, census.problems
