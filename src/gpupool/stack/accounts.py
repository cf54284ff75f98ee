"""The clouds that one stack is in, asked together."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpupool.clouds.contract import Account, CloudError, Found, PartlySeen, account_for
from gpupool.errors import GpuPoolError, ProvisionError
from gpupool.inventory import Inventory
from gpupool.terminal import say_once

CENSUS_SECONDS = 3


class Accounts:
    """Looks at what one stack has in the clouds."""

    def __init__(
        self, stack_id: str, places: Iterable[Sequence[str | None]], tried: Iterable[Sequence[str | None]] = ()
    ) -> None:
        """A place is a cloud with a region, or on GCP a project.

        The stack may be in those that were `tried`. One of them that the account forbids cannot hold any of it.
        """
        self.id = stack_id
        self.places = [*dict.fromkeys(map(tuple, places))]
        self.places += [place for place in dict.fromkeys(map(tuple, tried)) if self._may_hold(place)]
        self._regions: dict[tuple[str, str | None], list[str]] = {}
        for cloud, where in self.places:
            regions = self._regions.setdefault((str(cloud), where if cloud == "gcp" else None), [])
            regions += [where] if cloud == "aws" and where else []
        self._accounts: dict[tuple[str, str | None], Account] = {}
        self._census: tuple[float, dict[str, float] | None] | None = None
        self._lock = threading.Lock()

    def _may_hold(self, place: tuple[str | None, ...]) -> bool:
        cloud, where = place
        if place in self.places:
            return False
        try:
            if cloud == "aws" and where:
                account_for(cloud).instances(self.id, [where])
        except CloudError as error:
            if error.denied:
                say_once(f"Passing over {where}, which the account forbids. {error}")
                return False
        return True

    @property
    def has_clouds(self) -> bool:
        return bool(self.places)

    def afresh(self) -> Accounts:
        """The same, with nothing remembered of what runs."""
        return Accounts(self.id, self.places)

    @classmethod
    def of(cls, inventory: Inventory) -> Accounts:
        def place(cloud: str, region: str | None, instance: str) -> list[str | None]:
            return [cloud, instance.split("/")[1] if cloud == "gcp" else region]

        nodes = [(pool.cloud, node) for pool in inventory.pools if pool.on_cloud for node in pool.nodes]
        return cls(inventory.id, [place(cloud, node.region, node.instance_id or "") for cloud, node in nodes])

    def _each(self) -> Iterator[tuple[str, Account, list[str]]]:
        for key, regions in self._regions.items():
            if key not in self._accounts:
                self._accounts[key] = account_for(*key)
            yield key[0], self._accounts[key], regions

    def instances(self) -> list[Found]:
        return [each for _, account, regions in self._each() for each in account.instances(self.id, regions)]

    def ending(self) -> list[Found]:
        return [each for _, account, regions in self._each() for each in account.ending(self.id, regions)]

    def find(self) -> list[Found]:
        """All that carries the stack's id. Raises PartlySeen, after it has looked wherever it can."""
        found: list[Found] = []
        causes: dict[str, CloudError] = {}
        for cloud, account, regions in self._each():
            try:
                found += account.find(self.id, regions)
            except PartlySeen as partly:
                found += partly.found
                causes |= partly.causes
            except CloudError as error:
                causes[cloud] = error
        if causes:
            raise PartlySeen(found, causes)
        return found

    def find_what_can_be_seen(self) -> list[Found]:
        """For acting on what is there. Never for concluding that something is not."""
        try:
            return self.find()
        except PartlySeen as partly:
            say_once(str(partly))
            return partly.found

    def launched(self) -> dict[str, float] | None:
        with self._lock:
            if not self._census or time.monotonic() - self._census[0] > CENSUS_SECONDS:
                try:
                    launched = {each.id: each.started or 0 for each in self.instances()}
                except GpuPoolError:
                    launched = None
                self._census = time.monotonic(), launched
            return self._census[1]

    def credentials(self, cloud: str) -> dict[str, str]:
        with self._lock:
            return next(account for name, account, _ in self._each() if name == cloud).bucket_credentials()


def remove(found: Sequence[Found]) -> None:
    _on_each_account(found, lambda account, its_own: account.remove(its_own))


def stop(found: Sequence[Found]) -> None:
    _on_each_account(found, lambda account, its_own: account.stop(its_own))


def _on_each_account(found: Sequence[Found], act: Callable[[Account, list[Found]], None]) -> None:
    """A failure in one account does not spare the others."""
    failures = []
    for key in dict.fromkeys((each.cloud, each.project) for each in found):
        try:
            act(account_for(*key), [each for each in found if (each.cloud, each.project) == key])
        except ProvisionError as error:
            failures.append(str(error))
    if failures:
        raise ProvisionError("\n".join(failures))
