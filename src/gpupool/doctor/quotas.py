"""Checks that an account's quotas leave room for a whole stack."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from gpupool.clouds.contract import Account, Quota, account_for
from gpupool.doctor.results import Result
from gpupool.errors import GpuPoolError
from gpupool.placement import Group, PoolPlacement
from gpupool.stack.stack import Stack

_RAISE_QUOTA = {"aws": "Ask for more in the Service Quotas console.", "gcp": "Ask for more under IAM & Admin, Quotas."}


@dataclass(frozen=True)
class Need:
    """What one group of a pool's nodes needs of one quota, if it lands in `region`."""

    pool: PoolPlacement
    region: str
    quota: Quota


def check_quotas(stack: Stack) -> list[Result]:
    """One result for each quota, wherever failover may take the pools. What the stack holds is not counted twice."""
    unread, stack_id = [], None
    try:
        stack_id = stack.id
    except GpuPoolError as error:
        unread.append(Result("state", "FAILED", str(error)))
    by_quota: dict[tuple[str, str, str], list[Need]] = defaultdict(list)
    for pool in [pool for pool in stack.placement.pools if pool.machines]:
        try:
            account = account_for(pool.spec.cloud, pool.spec.project)
            # Two pools may mean one project, though only one of them names it.
            identity = account.check()
            needs = [need for group in pool.groups for need in _needs_of(account, pool, group, stack_id)]
        except GpuPoolError as error:
            unread.append(Result(f"pool {pool.name}", "FAILED", str(error)))
            continue
        for need in needs:
            by_quota[identity, need.quota.name, need.quota.region].append(need)
    return [*unread, *map(_judge, by_quota.values())]


def _needs_of(account: Account, pool: PoolPlacement, group: Group, stack_id: str | None) -> list[Need]:
    """A group lands at one of its sites, so of each quota it needs what the most demanding site does."""
    # Zones share their region's quotas.
    sites = {(site.machine.name, site.region, site.capacity): site for site in group.sites}
    largest: dict[tuple[str, str], Need] = {}
    for site in sites.values():
        for quota in account.quotas(pool.spec, site, len(group.nodes), stack_id):
            key = quota.name, quota.region
            if key not in largest or quota.needed > largest[key].quota.needed:
                largest[key] = Need(pool, site.region, quota)
    return list(largest.values())


def _total(needs: list[Need]) -> float:
    """The pools of one region need a shared thing, such as their network, only once."""
    shared: dict[str, float] = defaultdict(float)
    for need in needs:
        if need.quota.shared:
            shared[need.region] = max(shared[need.region], need.quota.needed)
    return sum(shared.values()) + sum(need.quota.needed for need in needs if not need.quota.shared)


def _judge(needs: list[Need]) -> Result:
    first = needs[0]
    quota = dataclasses.replace(first.quota, needed=_total(needs))
    names = list(dict.fromkeys(need.pool.name for need in needs))
    check = f"pool {names[0]}" if len(names) == 1 else f"pools {', '.join(names)}"
    if quota.limit is None:
        return Result(check, "unknown", f"{quota}, and could not be read: look it up")
    detail = f"{quota}, and allows {quota.limit:g}"
    if quota.used:
        detail += f", with {quota.used:g} in use"
    if quota.used + quota.needed > quota.limit:
        return Result(check, "FAILED", f"{detail}. {_RAISE_QUOTA[first.pool.spec.cloud]}")
    return Result(check, "ok", detail)
