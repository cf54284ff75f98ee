"""The order in which a group of nodes tries its offers."""

from __future__ import annotations

from gpupool.clouds.errors import LaunchFailure, UnusableOffer
from gpupool.clouds.location import Location, Scope, offer_key
from gpupool.clouds.names import group_name
from gpupool.clouds.provider import account_for
from gpupool.placement import FailoverGroup, Offer, PoolPlacement
from gpupool.util.terminal import say


class OfferSearch:
    """One group's way through its offers: which have refused it, and which comes next."""

    def __init__(self, pool: PoolPlacement, group: FailoverGroup) -> None:
        self.pool = pool
        self.group = group
        self.name = group_name(pool.name, group.region)
        self.label = pool.label_of(group)
        self.account = account_for(pool.spec.cloud, pool.spec.project)
        self.attempts: list[str] = []
        """A line for each refusal so far."""
        self.crowded = False
        """A failure may have been for room that the stack's own ending nodes still held."""
        self.has_waited = False
        """It has been through all its offers once. Waiting for ending nodes a second time could go on for ever."""
        self._refused: list[tuple[Location, LaunchFailure]] = []

    @property
    def scopes(self) -> list[Scope]:
        """Wherever the search may leave something."""
        spec = self.pool.spec
        return [Scope.of(spec.cloud, spec.project, offer.region) for offer in self.group.offers]

    def offer_of(self, location: Location) -> Offer:
        """The offer that a location came from, or the first if the definition no longer has it."""
        keyed = [offer for offer in self.group.offers if offer_key(self.pool.spec, offer) == location.key]
        return (keyed or self.group.offers)[0]

    def refuse(self, location: Location, failure: LaunchFailure) -> None:
        """Record that a location refused the group, and tell the user."""
        self._refused.append((location, failure))
        self.attempts.append(f"{location}: {failure.reason}")
        say(f"Pool {self.pool.name}: {self.attempts[-1]}")

    def start_over(self) -> None:
        """Forget the refusals, so that every offer is tried again."""
        self._refused = []
        self.crowded = False

    def _over_quota(self, offer: Offer) -> bool:
        """Whether a quota that refused it covers this offer. Spot has its own, and so does each family of machines."""
        wanted = offer.region, offer.capacity, offer.machine.name
        for location, failure in self._refused:
            if failure.kind != "quota":
                continue
            if failure.everywhere or (failure.whole_region and location.region == offer.region):
                return True
            if (location.region, location.capacity, location.machine_type) == wanted:
                return True
        return False

    def next_location(self) -> Location | None:
        """The first location that has not refused the group, and that no used-up quota covers."""
        tried = [str(location) for location, _ in self._refused]
        for offer in self.group.offers:
            if self._over_quota(offer):
                continue
            try:
                found = self.account.locate(self.pool.spec_of(self.group), offer, len(self.group.nodes))
            except UnusableOffer as problem:
                self.attempts = list(dict.fromkeys([*self.attempts, f"{offer}: {problem}"]))
                continue
            if fresh := [location for location in found if str(location) not in tried]:
                return fresh[0]
        return None
