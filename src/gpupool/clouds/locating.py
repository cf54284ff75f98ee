"""Chooses a group's location: where it already is, where failover sends it, or the first offer that fits."""

from __future__ import annotations

from dataclasses import asdict

import pulumi

from gpupool.clouds.context import ClusterContext, LocatedGroup
from gpupool.clouds.errors import UnusableOffer
from gpupool.clouds.location import Location, offer_key
from gpupool.clouds.names import group_name
from gpupool.clouds.provider import shared_account
from gpupool.clouds.scan import CloudResource
from gpupool.clouds.sticky import StickyValue
from gpupool.clouds.tags import POOL_TAG
from gpupool.errors import ProvisionError
from gpupool.placement import FailoverGroup, PoolPlacement
from gpupool.placement.machines import named_machine
from gpupool.spec import PoolSpec

# A change to one of these keys of a definition may move a group.
_PLACING = {
    *("cloud", "gpu", "gpus_per_node", "machine_type", "fallback_machine_types", "memory", "cpus"),
    *("regions", "zones", "capacity", "reservation", "subnet", "project"),
}


def _running_in_reservation(context: ClusterContext, pool: PoolPlacement, group: FailoverGroup) -> list[CloudResource]:
    """The group's running instances, if it names a reservation. They need no more room in it."""
    if pool.spec.reservation in (None, "create"):
        return []
    account = shared_account(pool.spec.cloud, pool.spec.project)
    instances = account.instances(context.id, sorted({offer.region for offer in group.offers}))
    return [each for each in instances if each.tags.get(POOL_TAG) == pool.label_of(group)]


def _first_usable(
    spec: PoolSpec, group: FailoverGroup, running: list[CloudResource]
) -> tuple[Location | None, dict[str, str]]:
    """The first location that the account can use, and why it cannot use each offer before that, by offer key."""
    account = shared_account(spec.cloud, spec.project)
    unusable: dict[str, str] = {}
    for offer in group.offers:
        try:
            first = account.locate(spec, offer, len(group.nodes) - len(running))[0]
            if any(each.zone not in (None, first.zone) for each in running):
                # Nodes in another zone cannot stay, so there must be room for all.
                account.locate(spec, offer, len(group.nodes))
            return first, unusable
        except UnusableOffer as problem:
            unusable[offer_key(spec, offer)] = str(problem)
    return None, unusable


def locate_group(
    context: ClusterContext, pool: PoolPlacement, group: FailoverGroup, forced: Location | None
) -> LocatedGroup:
    """Choose where a group goes, and keep the choice in the state. `forced` is failover's choice."""
    spec = pool.spec
    running = _running_in_reservation(context, pool, group)
    proposal, unusable = (forced, {}) if forced else _first_usable(spec, group, running)
    stored = StickyValue(
        context.name_of(f"{group_name(pool.name, group.region)}.site"),
        proposal and {"landing": asdict(proposal), "clustered": len(group.nodes) > 1},
        context.parent,
        basis=spec.model_dump(include=_PLACING, exclude_defaults=True),
        key=proposal.key if proposal else None,
        accepts=[offer_key(spec, offer) for offer in group.offers],
        rejects=[] if running else list(unusable),
        forced=bool(forced),
    )
    kept = stored.read()
    reasons = " ".join(dict.fromkeys(unusable.values()))
    if not kept or (kept["landing"]["key"] in unusable and len(running) < len(group.nodes)):
        raise ProvisionError(f"Pool {pool.name} cannot start: {reasons}")
    location = Location(**{**kept["landing"], "clustered": kept["clustered"]})
    if unusable and not running:
        pulumi.log.warn(f"gpupool: Pool {pool.name} goes to {location}. {reasons}")
    return LocatedGroup(pool, group, location, named_machine(spec, location.machine_type), kept["clustered"], stored)
