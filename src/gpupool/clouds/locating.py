"""Chooses a group's location: where it already is, where failover sends it, or the first offer that fits."""

from __future__ import annotations

from dataclasses import asdict, replace

import pulumi

from gpupool.catalog.kinds import cloud_of
from gpupool.clouds.context import ClusterContext, LocatedGroup
from gpupool.clouds.errors import UnusableOffer
from gpupool.clouds.location import Location, offer_key
from gpupool.clouds.names import group_name
from gpupool.clouds.provider import shared_account
from gpupool.clouds.scan import CloudResource
from gpupool.clouds.sticky import StickyValue
from gpupool.clouds.tags import POOL_TAG
from gpupool.errors import ProvisionError
from gpupool.placement import FailoverGroup, Offer, PoolPlacement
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


class LaunchPlaces:
    """Asks the account where the head of a pool could launch its nodes."""

    def __init__(self, context: ClusterContext, pool: PoolPlacement, launched: FailoverGroup) -> None:
        self._pool = pool
        self._launched = launched
        self._account = shared_account(pool.spec.cloud, pool.spec.project)
        # A reservation that the pool's own nodes have filled is still of use to it.
        self._needed = 0 if _running_in_reservation(context, pool, launched) else 1
        self._problems: list[str] = []

    def _locations(self, offer: Offer) -> list[Location]:
        try:
            return self._account.locate(self._pool.spec, offer, self._needed)
        except UnusableOffer as problem:
            self._problems.append(str(problem))
            return []

    def with_best_region_first(self, head: FailoverGroup) -> FailoverGroup:
        """The head's group, which first tries the region of the first offer for nodes that the account can use."""
        best = next((offer.region for offer in self._launched.offers if self._locations(offer)), None)
        return replace(head, offers=sorted(head.offers, key=lambda offer: offer.region != best))

    def in_region(self, head: Location, stored: StickyValue) -> list[LocatedGroup]:
        """The pool's nodes at each place in their head's region, in the order in which it tries them."""
        group, clustered = self._launched, len(self._launched.nodes) > 1
        places = [
            LocatedGroup(self._pool, group, location, offer.machine, clustered, stored)
            for offer in group.offers
            if offer.region == head.region
            for location in self._locations(offer)
        ]
        reasons = " ".join(dict.fromkeys(self._problems))
        if not places:
            raise ProvisionError(f"Pool {self._pool.name} could launch no node in {head.region}: {reasons}")
        if reasons:
            pulumi.log.warn(f"gpupool: Pool {self._pool.name} does without some of its offers. {reasons}")
        return places


def locate_group(
    context: ClusterContext, pool: PoolPlacement, group: FailoverGroup, forced: Location | None
) -> LocatedGroup:
    """Choose where a group goes, and keep the choice in the state. `forced` is failover's choice."""
    spec = pool.spec_of(group)
    launches = LaunchPlaces(context, pool, pool.launched) if pool.launched else None
    running = [] if launches else _running_in_reservation(context, pool, group)
    preferred = launches.with_best_region_first(group) if launches else group
    proposal, unusable = (forced, {}) if forced else _first_usable(spec, preferred, running)
    basis = spec.model_dump(include=_PLACING, exclude_defaults=True)
    stored = StickyValue(
        context.name_of(f"{group_name(pool.name, group.region)}.site"),
        proposal and {"landing": asdict(proposal), "clustered": len(group.nodes) > 1},
        context.parent,
        basis={**basis, "head": True} if launches else basis,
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
    if launches:
        head = cloud_of(spec.cloud).head_machine
        return LocatedGroup(pool, group, location, head, False, stored, launches=launches.in_region(location, stored))
    return LocatedGroup(pool, group, location, named_machine(spec, location.machine_type), kept["clustered"], stored)
