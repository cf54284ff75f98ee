"""Which pool a job goes to."""

from __future__ import annotations

import os

from gpupool.catalog.gpus import is_kind
from gpupool.errors import NodeError, SpecError, suggest
from gpupool.protocol.inventory import Pool
from gpupool.protocol.request import JobKind
from gpupool.protocol.rpc import ListActive
from gpupool.runner.nodes.group import NodeGroup
from gpupool.runner.options import Options
from gpupool.util.log import ignoring
from gpupool.util.units import count


def fitting_groups(groups: list[NodeGroup], kind: JobKind, options: Options, any_pool: bool) -> list[list[NodeGroup]]:
    """The zones that could hold a job, pool by pool, the best pool first. It goes by the inventory alone.

    `any_pool` ignores the option and the variables that name a pool.
    """
    pools = list({group.pool.name: group.pool for group in groups}.values())
    reasons, choices = {}, []
    for pool in pools if any_pool else _candidates(pools, options):
        own = [group for group in groups if group.pool is pool and _is_in_region(group, options.region)]
        if fitting := [group for group in own if not _why_too_small(group, kind, options)]:
            choices.append(fitting)
        else:
            reasons[pool.name] = _why_too_small(own[0], kind, options) if own else f"is not in {options.region}"
    if not choices:
        wanted = f"{options.gpus or 1} x {options.gpu_type or 'GPU'}"
        found = "; ".join(f"{name} {reason}" for name, reason in reasons.items())
        raise SpecError(f"No pool can ever hold a {kind} job on {wanted}: {found}. Ask for less, or grow a pool.")
    return choices


def choose_groups(groups: list[NodeGroup], kind: JobKind, options: Options, any_pool: bool = False) -> list[NodeGroup]:
    """The zones of the first pool that fits and has not ended, the least busy first."""
    choices = fitting_groups(groups, kind, options, any_pool)
    if len(choices) == len(choices[0]) == 1:
        return choices[0]
    for fitting in choices:
        if live := [group for group in fitting if not group.has_ended()]:
            return _by_load(live)
    return choices[0][:1]


def _by_load(groups: list[NodeGroup]) -> list[NodeGroup]:
    if len(groups) == 1:
        return groups
    load = {}
    for group in groups:
        with ignoring(f"asking a zone of pool {group.pool.name} how busy it is", NodeError):
            load[group] = len(group.ask(ListActive()).jobs) / len(group.node_names)
    return sorted(load, key=lambda group: load[group]) or groups[:1]


def _setting(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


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


def _is_in_region(group: NodeGroup, region: str | None) -> bool:
    if not region or not group.pool.on_cloud:
        return True
    from gpupool.catalog.regions import resolve_region

    return group.agents[0].node.region == resolve_region(group.pool.cloud, region)


def _why_too_small(group: NodeGroup, kind: JobKind, options: Options) -> str | None:
    """Why a group can never hold a job. A host that does not say what it has gets the benefit of the doubt."""
    pool = group.pool
    size = len(group.node_names)
    nodes = 1 if kind.is_one_process else options.nodes or size
    if options.gpu_type and (pool.gpu or pool.on_cloud) and not is_kind(pool.gpu, options.gpu_type):
        return f"has {pool.gpu or 'no GPU'}, not {options.gpu_type}"
    if nodes > size:
        return f"has at most {count(size, 'node')}" if pool.scaling else f"has {count(size, 'node')} in one zone"
    least_gpus = options.gpus or (1 if options.gpu_type else 0)
    if pool.gpus_per_node is not None and least_gpus > pool.gpus_per_node * nodes:
        return f"has {count(pool.gpus_per_node * nodes, 'GPU')} on {count(nodes, 'node')}"
    return None
