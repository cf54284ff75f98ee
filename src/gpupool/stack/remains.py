"""A stack as its clouds know it, by its tags. It needs no state, which may be lost or destroyed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpupool.clouds.contract import ID_TAG, OWNER_TAG, STACK_TAG, CloudError, Found, PartlySeen, account_for
from gpupool.clouds.owner import is_ours
from gpupool.clouds.registry import Entry, registered
from gpupool.errors import CouldNotLook, GpuPoolError, SpecError
from gpupool.inventory import Inventory, Keys, Storage
from gpupool.runner import Runner
from gpupool.spec.cluster import CLOUDS
from gpupool.stack.accounts import Accounts
from gpupool.units import count

_SCHEMES = {"aws": "s3", "gcp": "gs"}


@dataclass
class Remains:
    """All that carries one stack's id."""

    id: str
    found: list[Found]

    @classmethod
    def of(cls, entry: Entry) -> Remains:
        """Ask the clouds in which a registered stack was."""
        return cls(entry.id, Accounts(entry.id, entry.places or []).find())

    @functools.cached_property
    def entry(self) -> Entry | None:
        return registered(self.id)

    def _tag(self, key: str) -> str:
        return next((each.tags[key] for each in self.found if key in each.tags), "unknown")

    @property
    def name(self) -> str:
        return self.entry.stack if self.entry else self._tag(STACK_TAG)

    @property
    def is_ours(self) -> bool:
        return bool(self.entry) or is_ours(self._tag(OWNER_TAG))

    @property
    def running(self) -> list[Found]:
        return [each for each in self.found if each.kind == "instance" and each.started]

    @property
    def usd_per_hour(self) -> float | None:
        prices = [each.usd_per_hour for each in self.found]
        return None if None in prices else sum(filter(None, prices))

    @functools.cached_property
    def accounts(self) -> Accounts:
        places = [(each.cloud, each.project or each.region) for each in self.found]
        return Accounts(self.id, [*places, *(self.entry and self.entry.places or [])])

    @functools.cached_property
    def inventory(self) -> Inventory:
        """One with no pools, through which its buckets can be read."""
        remembered = self.entry.storage if self.entry else {}
        storage = {cloud: each for cloud, each in remembered.items() if not each.url.endswith(f"-{self.id}/")}
        for each in self.found:
            if each.kind == "bucket":
                storage[each.cloud] = Storage(url=f"{_SCHEMES[each.cloud]}://{each.id}/", region=each.region)
        return Inventory(name=self.name, id=self.id, pools=[], keys=Keys(client="", link=""), storage=storage)

    def runner(self) -> Runner:
        return Runner(self.inventory, self.accounts)

    def results_at_stake(self) -> str | None:
        """What its buckets show to be at stake, or why they show nothing. None if all was fetched."""
        search = self.runner().directory.search()
        if search.problems:
            return " ".join(search.problems).rstrip(".")
        records = [each.record for each in search.found.values()]
        if self.running and any(not record["ended"] for record in records):
            return "it is at work"
        if unfetched := [record for record in records if record["unfetched"]]:
            return f"it holds the unfetched results of {count(len(unfetched), 'job')}"
        return None


@dataclass
class Census:
    """The stacks that a search of the clouds found, and why there may be more."""

    stacks: list[Remains] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """The clouds that were not named, and for which this machine has no credentials or no extra."""

    def require_complete(self) -> None:
        if self.problems:
            raise CouldNotLook("\n".join(self.problems))


def take_census(clouds: Sequence[str] = (), project: str | None = None, regions: Sequence[str] | None = None) -> Census:
    """Search these clouds, or else each that is in use. A place that fails stops nothing."""
    if unknown := set(clouds) - set(CLOUDS):
        raise SpecError(f"--cloud is {' or '.join(CLOUDS)}, not {unknown.pop()}.")
    census, by_id = Census(), dict[str, list[Found]]()
    for cloud in clouds or CLOUDS:
        found = []
        try:
            found = account_for(cloud, project if cloud == "gcp" else None).find(None, regions)
        except PartlySeen as partly:
            found = partly.found
            census.problems.append(str(partly))
        except GpuPoolError as error:
            is_unused = isinstance(error, SpecError) or (isinstance(error, CloudError) and error.no_credentials)
            (census.unused if is_unused and not clouds else census.problems).append(
                f"{cloud} was not searched: {error}"
            )
        for each in found:
            by_id.setdefault(each.tags[ID_TAG], []).append(each)
    if len(census.unused) == len(CLOUDS):
        census.problems += census.unused
    census.stacks = [Remains(stack_id, found) for stack_id, found in by_id.items()]
    return census
