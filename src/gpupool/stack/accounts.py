"""The clouds that one stack is in, asked together."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from gpupool.clouds.contract import Account, Found, account_for
from gpupool.errors import GpuPoolError, ProvisionError
from gpupool.inventory import Inventory

CENSUS_SECONDS = 3


class Accounts:
    def __init__(self, stack_id: str, places: Iterable[Sequence[str | None]]) -> None:
        """A place is a cloud with a region, or on GCP a project."""
        self.id = stack_id
        self._regions: dict[tuple[str, str | None], list[str]] = {}
        for cloud, where in dict.fromkeys(map(tuple, places)):
            regions = self._regions.setdefault((str(cloud), where if cloud == "gcp" else None), [])
            regions += [where] if cloud == "aws" and where else []
        self._accounts: dict[tuple[str, str | None], Account] = {}
        self._census: tuple[float, dict[str, float] | None] | None = None
        self._lock = threading.Lock()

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
        return [each for _, account, regions in self._each() for each in account.find(self.id, regions)]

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
    failures = []
    for key in dict.fromkeys((each.cloud, each.project) for each in found):
        try:
            account_for(*key).remove([each for each in found if (each.cloud, each.project) == key])
        except ProvisionError as error:
            failures.append(str(error))
    if failures:
        raise ProvisionError("\n".join(failures))
