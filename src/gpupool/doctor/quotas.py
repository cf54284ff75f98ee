"""Checks that an account's quotas leave room for a whole stack."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from gpupool.catalog.kinds import cloud_of
from gpupool.clouds.account import CloudAccount, Quota
from gpupool.clouds.provider import account_for
from gpupool.doctor.results import CheckResult
from gpupool.errors import GpuPoolError
from gpupool.placement import FailoverGroup, PoolPlacement
from gpupool.stack.stack import Stack


@dataclass(frozen=True)
class QuotaNeed:
    """What one group of a pool's nodes needs of one quota, if it goes to `region`."""

    pool: PoolPlacement
    region: str
    quota: Quota


def check_quotas(stack: Stack) -> list[CheckResult]:
    """One result for each quota, wherever failover may take the pools. What the stack holds is not counted twice."""
    unread = []
    stack_id = None
    try:
        stack_id = stack.id
    except GpuPoolError as error:
        unread.append(CheckResult("state", "FAILED", str(error)))
    by_quota: dict[tuple[str, str, str], list[QuotaNeed]] = defaultdict(list)
    for pool in [pool for pool in stack.placement.pools if pool.machines]:
        try:
            account = account_for(pool.spec.cloud, pool.spec.project)
            # Two pools may mean one project, though only one of them names it.
            identity = account.check()
            groups = [*pool.groups, *filter(None, [pool.launched])]
            needs = [need for group in groups for need in _needs_of(account, pool, group, stack_id)]
        except GpuPoolError as error:
            unread.append(CheckResult(f"pool {pool.name}", "FAILED", str(error)))
            continue
        for need in needs:
            by_quota[identity, need.quota.name, need.quota.region].append(need)
    return [*unread, *map(_judge, by_quota.values())]


def _needs_of(
    account: CloudAccount, pool: PoolPlacement, group: FailoverGroup, stack_id: str | None
) -> list[QuotaNeed]:
    """What a group needs of each quota. It takes one of its offers, so the most demanding one counts."""
    # Zones share their region's quotas.
    offers = {(offer.machine.name, offer.region, offer.capacity): offer for offer in group.offers}
    largest: dict[tuple[str, str], QuotaNeed] = {}
    for offer in offers.values():
        for quota in account.quotas(pool.spec_of(group), offer, len(group.nodes), stack_id):
            key = quota.name, quota.region
            if key not in largest or quota.needed > largest[key].quota.needed:
                largest[key] = QuotaNeed(pool, offer.region, quota)
    return list(largest.values())


def _total(needs: list[QuotaNeed]) -> float:
    """The sum of these needs. The pools of one region need a shared thing, such as their network, only once."""
    shared: dict[str, float] = defaultdict(float)
    for need in needs:
        if need.quota.shared:
            shared[need.region] = max(shared[need.region], need.quota.needed)
    return sum(shared.values()) + sum(need.quota.needed for need in needs if not need.quota.shared)


def _judge(needs: list[QuotaNeed]) -> CheckResult:
    first = needs[0]
    quota = dataclasses.replace(first.quota, needed=_total(needs))
    names = list(dict.fromkeys(need.pool.name for need in needs))
    check = f"pool {names[0]}" if len(names) == 1 else f"pools {', '.join(names)}"
    if quota.limit is None:
        return CheckResult(check, "unknown", f"{quota}, and could not be read: look it up")
    detail = f"{quota}, and allows {quota.limit:g}"
    if quota.used:
        detail += f", with {quota.used:g} in use"
    if quota.used + quota.needed > quota.limit:
        return CheckResult(check, "FAILED", f"{detail}. {cloud_of(first.pool.spec.cloud).quota_remedy}")
    return CheckResult(check, "ok", detail)
