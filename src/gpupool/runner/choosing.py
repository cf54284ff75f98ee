"""Which pool a job goes to, and how much of it the job takes."""

from __future__ import annotations

import os
from typing import Any

from gpupool.catalog.gpus import is_kind
from gpupool.errors import NodeError, SpecError, suggest
from gpupool.inventory import Pool
from gpupool.node.allotment import allot
from gpupool.node.members import CLOSED
from gpupool.options import Options
from gpupool.runner.faults import Ended
from gpupool.runner.group import Group
from gpupool.terminal import say
from gpupool.units import count

ONE_PROCESS = ("function", "service")


def _setting(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


def _misfit(group: Group, kind: str, options: Options) -> str | None:
    """By the inventory alone. A host that does not say what it has gets the benefit of the doubt."""
    pool, nodes = group.pool, 1 if kind in ONE_PROCESS else options.nodes or len(group.doors)
    if options.gpu_type and (pool.gpu or pool.on_cloud) and not is_kind(pool.gpu, options.gpu_type):
        return f"has {pool.gpu or 'no GPU'}, not {options.gpu_type}"
    if nodes > len(group.doors):
        return f"has {count(len(group.doors), 'node')} in one zone"
    if pool.gpus_per_node is not None and (options.gpus or bool(options.gpu_type)) > pool.gpus_per_node * nodes:
        return f"has {count(pool.gpus_per_node * nodes, 'GPU')} on {count(nodes, 'node')}"
    return None


def _candidates(pools: list[Pool], options: Options) -> list[Pool]:
    if name := options.pool or _setting("GPUPOOL_POOL_ID", "DATABRICKS_REMOTE_GPU_POOL_ID"):
        if named := [pool for pool in pools if name in (pool.name, pool.reservation)]:
            return named
        raise SpecError(f"This stack has no pool {name!r}. {suggest(name, [pool.name for pool in pools])}")
    use_reserved = _setting("GPUPOOL_USE_RESERVED_POOL", "DATABRICKS_USE_RESERVED_GPU_POOL") or "true"
    if use_reserved.lower() in ("false", "0", "no", "off"):
        if unreserved := [pool for pool in pools if not pool.reservation]:
            return unreserved
        raise SpecError("Every pool is reserved, and GPUPOOL_USE_RESERVED_POOL leaves those out. Unset it.")
    return sorted(pools, key=lambda pool: not pool.reservation)


def _in_region(group: Group, region: str | None) -> bool:
    if not region or not group.pool.on_cloud:
        return True
    from gpupool.catalog.regions import resolve_region

    return group.doors[0].node.region == resolve_region(group.pool.cloud, region)


def choose_groups(groups: list[Group], kind: str, options: Options, any_pool: bool = False) -> list[Group]:
    """The zones of the first pool that fits and has not ended."""
    pools = [*{group.pool.name: group.pool for group in groups}.values()]
    reasons, choices = {}, []
    for pool in pools if any_pool else _candidates(pools, options):
        own = [group for group in groups if group.pool is pool and _in_region(group, options.region)]
        if fitting := [group for group in own if not _misfit(group, kind, options)]:
            choices.append(fitting)
        else:
            reasons[pool.name] = _misfit(own[0], kind, options) if own else f"is not in {options.region}"
    if sum(map(len, choices)) == 1:
        return choices[0]
    for fitting in choices:
        if live := [group for group in fitting if not group.has_ended()]:
            return live
    if choices:
        return choices[0]
    wanted = f"{options.gpus or 1} x {options.gpu_type or 'GPU'}"
    found = "; ".join(f"{name} {reason}" for name, reason in reasons.items())
    raise SpecError(f"No pool can ever hold a {kind} job on {wanted}: {found}. Ask for less, or grow a pool.")


def _without_cards_in_use(group: Group, sizes: dict[str, int], nodes: int) -> dict[str, int]:
    """If that leaves too few nodes, the job asks for all the cards, and waits for them."""
    if group.pool.on_cloud or not any(member["real_gpus"] for member in group.members):
        return sizes
    occupied = group.ask("occupied")["slots"]
    free = {name: size - len(occupied.get(name, [])) for name, size in sizes.items()}
    if free == sizes or sum(map(bool, free.values())) < nodes:
        return sizes
    total = count(sum(sizes.values()), "GPU")
    say(f"Other programs are using some of pool {group.pool.name}'s {total}, so the job gets {sum(free.values())}.")
    return free


def shape(group: Group, kind: str, options: Options, shares_cards: bool, fresh: bool = False) -> dict[str, Any]:
    """The slots to ask the head for. Without GPUs a job takes a CPU slot on each node, and a Ray job all of them.

    With `shares_cards`, cards that other programs are using count too.
    """
    if kind == "service" and not options.gpus:
        return {"slot": "cpu", "count": 0, "nodes": 1}
    # Nodes that were missing may be back, but trying a dead one is slow.
    if fresh or len(group.sizes("cpu")) < len(group.doors):
        group.muster(pause=0) if fresh else group.muster()
    slot = "gpu" if options.gpus or (options.gpus is None and any(group.sizes("gpu").values())) else "cpu"
    sizes = group.sizes(slot)
    nodes = 1 if kind in ONE_PROCESS else options.nodes or (len(sizes) if slot == "cpu" else None)
    if kind in ONE_PROCESS or (slot == "cpu" and kind != "ray"):
        whole = nodes
    else:
        counts_free = slot == "gpu" and not options.gpus and not shares_cards
        usable = _without_cards_in_use(group, sizes, nodes or 1) if counts_free else sizes
        whole = sum(sorted(usable.values())[-(nodes or 0) :])
    wanted: dict[str, Any] = {"slot": slot, "count": options.gpus or whole, "nodes": nodes}
    if (nodes or 0) > wanted["count"]:
        raise SpecError(f"gpus={options.gpus} cannot be spread over nodes={nodes}. Ask for fewer nodes.")
    if sizes and allot(wanted, sizes, set()):
        return wanted
    if not fresh:
        return shape(group, kind, options, shares_cards, fresh=True)
    if leaving := group.head().facts["leaving"]:
        raise Ended(f"Pool {group.pool.name} {leaving['message']}. `gpupool up` brings it back.")
    if any(each["trouble"] == CLOSED for each in group.members):
        raise NodeError(f"Pool {group.pool.name} {CLOSED}.")
    troubles = "".join(f" {each['name']} {each['trouble']}." for each in group.members if each["trouble"])
    have = f"{count(sum(sizes.values()), slot.upper())} on {count(len(sizes), 'working node')}"
    raise NodeError(
        f"Pool {group.pool.name} has {have}, too few for this job.{troubles} Ask for less, or run `gpupool up`."
    )
