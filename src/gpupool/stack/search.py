"""The order in which a group of nodes tries its sites."""

from __future__ import annotations

from gpupool.clouds.contract import Landing, Refusal, Unfit, account_for, group_name, site_key
from gpupool.placement import Group, PoolPlacement, Site
from gpupool.terminal import say


class Search:
    """One group's way through its sites: which have refused it, and which comes next."""

    def __init__(self, pool: PoolPlacement, group: Group) -> None:
        self.pool, self.group = pool, group
        self.name = group_name(pool.name, group.region)
        self.label = pool.label_of(group)
        self.account = account_for(pool.spec.cloud, pool.spec.project)
        self.attempts: list[str] = []
        self.crowded = False
        """A refusal may have been for room that the stack's own ending nodes still held."""
        self.has_waited = False
        """It has been through all its sites once. Waiting for ending nodes a second time could go on for ever."""
        self._refused: list[tuple[Landing, Refusal]] = []

    @property
    def places(self) -> list[list[str | None]]:
        """Wherever the search may leave something."""
        spec = self.pool.spec
        return [[spec.cloud, spec.project if spec.cloud == "gcp" else site.region] for site in self.group.sites]

    def site_of(self, landing: Landing) -> Site:
        keyed = [site for site in self.group.sites if site_key(self.pool.spec, site) == landing.key]
        return (keyed or self.group.sites)[0]

    def refuse(self, landing: Landing, refusal: Refusal) -> None:
        self._refused.append((landing, refusal))
        self.attempts.append(f"{landing}: {refusal.reason}")
        say(f"Pool {self.pool.name}: {self.attempts[-1]}")

    def start_over(self) -> None:
        self._refused, self.crowded = [], False

    def _over_quota(self, site: Site) -> bool:
        """Spot has quotas of its own, and so does each family of machines."""
        wanted = site.region, site.capacity, site.machine.name
        for landing, refusal in self._refused:
            if refusal.kind != "quota":
                continue
            if refusal.everywhere or (refusal.whole_region and landing.region == site.region):
                return True
            if (landing.region, landing.capacity, landing.machine_type) == wanted:
                return True
        return False

    def next_landing(self) -> Landing | None:
        tried = [str(landing) for landing, _ in self._refused]
        for site in self.group.sites:
            if self._over_quota(site):
                continue
            try:
                found = self.account.locate(self.pool.spec, site, len(self.group.nodes))
            except Unfit as problem:
                found, self.attempts = [], [*dict.fromkeys([*self.attempts, f"{site}: {problem}"])]
            if fresh := [landing for landing in found if str(landing) not in tried]:
                return fresh[0]
        return None
