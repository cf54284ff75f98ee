"""Where a group of cloud nodes goes: where it already is, where failover sends it, or the first site that fits."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import pulumi

from gpupool.clouds.context import Context, Placed
from gpupool.clouds.contract import POOL_TAG, Landing, Unfit, group_name, shared_account, site_key
from gpupool.clouds.memory import Memory
from gpupool.errors import ProvisionError
from gpupool.placement import Group, PoolPlacement
from gpupool.placement.machines import named_machine

_PLACING = {
    *("cloud", "gpu", "gpus_per_node", "machine_type", "fallback_machine_types", "memory", "cpus"),
    *("regions", "zones", "capacity", "reservation", "subnet", "project"),
}


def land(context: Context, pool: PoolPlacement, group: Group, forced: dict[str, Any] | None) -> Placed:
    spec, account = pool.spec, shared_account(pool.spec.cloud, pool.spec.project)
    running = []
    if spec.reservation not in (None, "create"):
        instances = account.instances(context.id, sorted({site.region for site in group.sites}))
        running = [each for each in instances if each.tags.get(POOL_TAG) == pool.label_of(group)]
    proposal, unfit = forced, {}
    for site in [] if forced else group.sites:
        try:
            first = account.locate(spec, site, len(group.nodes) - len(running))[0]
            if any(each.zone not in (None, first.zone) for each in running):
                # Nodes in another zone cannot stay, so there must be room for all.
                account.locate(spec, site, len(group.nodes))
            proposal = asdict(first)
            break
        except Unfit as problem:
            unfit[site_key(spec, site)] = str(problem)
    memory = Memory(
        context.name_of(f"{group_name(pool.name, group.region)}.site"),
        proposal and {"landing": proposal, "clustered": len(group.nodes) > 1},
        context.parent,
        basis=spec.model_dump(include=_PLACING, exclude_defaults=True),
        key=proposal["key"] if proposal else None,
        accepts=[site_key(spec, site) for site in group.sites],
        rejects=[] if running else [*unfit],
        forced=bool(forced),
    )
    kept = memory.recall()
    if not kept or (kept["landing"]["key"] in unfit and len(running) < len(group.nodes)):
        raise ProvisionError(f"Pool {pool.name} cannot start: {' '.join(dict.fromkeys(unfit.values()))}")
    landing = Landing(**{**kept["landing"], "clustered": kept["clustered"]})
    if unfit and not running:
        pulumi.log.warn(f"gpupool: Pool {pool.name} goes to {landing}. {' '.join(dict.fromkeys(unfit.values()))}")
    return Placed(pool, group, landing, named_machine(spec, landing.machine_type), kept["clustered"], memory)
