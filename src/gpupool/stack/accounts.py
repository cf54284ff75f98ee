"""The clouds that one stack is in, asked together."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from gpupool.clouds.errors import CloudError
from gpupool.clouds.location import Scope
from gpupool.clouds.provider import account_for, provider_for
from gpupool.clouds.scan import CloudResource, IncompleteScan
from gpupool.errors import GpuPoolError, ProvisionError
from gpupool.protocol.inventory import Inventory
from gpupool.util.terminal import say_once

if TYPE_CHECKING:
    from gpupool.clouds.account import CloudAccount

log = logging.getLogger(__name__)

LISTING_SECONDS = 3


class Accounts:
    """Asks every cloud account that one stack is in about that stack's resources."""

    def __init__(self, stack_id: str, scopes: Iterable[Scope], tried: Iterable[Scope] = ()) -> None:
        """The stack is in `scopes`, and may be in those that were `tried`, unless the account forbids them."""
        self.id = stack_id
        self.scopes = list(dict.fromkeys(scopes))
        self.scopes += [scope for scope in dict.fromkeys(tried) if scope not in self.scopes and self._may_hold(scope)]
        self._regions: dict[tuple[str, str | None], list[str]] = {}
        """The regions to list, by cloud and project."""
        for scope in self.scopes:
            regions = self._regions.setdefault((scope.cloud, scope.project), [])
            if scope.region:
                regions.append(scope.region)
        self._accounts: dict[tuple[str, str | None], CloudAccount] = {}
        self._listing: tuple[float, dict[str, float] | None] | None = None
        self._lock = threading.Lock()

    def _may_hold(self, scope: Scope) -> bool:
        """False for a region that the account forbids, where nothing can have been made."""
        if not scope.region:
            return True
        try:
            account_for(scope.cloud).instances(self.id, [scope.region])
        except CloudError as error:
            log.info("Could not list the instances in %s: %s", scope.region, error)
            if error.denied:
                say_once(f"Passing over {scope.region}, which the account forbids. {error}")
                return False
        return True

    @property
    def has_clouds(self) -> bool:
        """Whether there is any account to ask."""
        return bool(self.scopes)

    def uncached(self) -> Accounts:
        """The same accounts, with nothing remembered of what runs."""
        return Accounts(self.id, self.scopes)

    @classmethod
    def of(cls, inventory: Inventory) -> Accounts:
        """The accounts that hold an inventory's nodes."""
        scopes: list[Scope | None] = []
        for pool in inventory.pools:
            if pool.on_cloud:
                scopes += map(provider_for(pool.cloud).scope_of, pool.nodes)
        return cls(inventory.id, filter(None, scopes))

    def _account(self, cloud: str, project: str | None) -> CloudAccount:
        if (cloud, project) not in self._accounts:
            self._accounts[cloud, project] = account_for(cloud, project)
        return self._accounts[cloud, project]

    def _each(self) -> Iterator[tuple[str, CloudAccount, list[str]]]:
        for (cloud, project), regions in self._regions.items():
            yield cloud, self._account(cloud, project), regions

    def instances(self) -> list[CloudResource]:
        """The stack's instances that run, or are starting."""
        return [each for _, account, regions in self._each() for each in account.instances(self.id, regions)]

    def ending(self) -> list[CloudResource]:
        """The stack's instances that are on their way out."""
        return [each for _, account, regions in self._each() for each in account.ending(self.id, regions)]

    def find(self) -> list[CloudResource]:
        """All that carries the stack's id. Raises IncompleteScan, after it has looked wherever it can."""
        found: list[CloudResource] = []
        causes: dict[str, CloudError] = {}
        for cloud, account, regions in self._each():
            try:
                found += account.find(self.id, regions)
            except IncompleteScan as partly:
                found += partly.found
                causes |= partly.causes
            except CloudError as error:
                causes[cloud] = error
        # A project is asked twice if one scope names it and another leaves it to the default.
        found = list({(each.cloud, each.region, each.kind, each.id): each for each in found}.values())
        if causes:
            raise IncompleteScan(found, causes)
        return found

    def find_what_can_be_seen(self) -> list[CloudResource]:
        """What `find` gives, or the part of it that could be seen. Never conclude from it that something is gone."""
        try:
            return self.find()
        except IncompleteScan as partly:
            say_once(str(partly))
            return partly.found

    def launched(self) -> dict[str, float] | None:
        """When each live instance started, by id, as of a few seconds ago. None if a cloud cannot be asked."""
        with self._lock:
            if not self._listing or time.monotonic() - self._listing[0] > LISTING_SECONDS:
                try:
                    launched = {each.id: each.started or 0 for each in self.instances()}
                except GpuPoolError as error:
                    log.info("Could not list the instances of %s: %s", self.id, error)
                    launched = None
                self._listing = time.monotonic(), launched
            return self._listing[1]

    def credentials(self, cloud: str) -> dict[str, str]:
        """The user's credentials for buckets on a cloud, whether or not the stack has a pool there."""
        project = next((project for name, project in self._regions if name == cloud), None)
        with self._lock:
            return self._account(cloud, project).bucket_credentials()


def remove(found: Sequence[CloudResource]) -> None:
    """Delete these resources, in whichever accounts they are."""
    for each in found:
        log.info("Removing the %s", each)
    _on_each_account(found, lambda account, its_own: account.remove(its_own))


def stop(found: Sequence[CloudResource]) -> None:
    """Stop the instances among these, and tag them as holding unsaved results."""
    for each in found:
        log.info("Stopping the %s", each)
    _on_each_account(found, lambda account, its_own: account.stop(its_own))


def _on_each_account(found: Sequence[CloudResource], act: Callable[[CloudAccount, list[CloudResource]], None]) -> None:
    """Act on each account's share of these resources. A failure in one account does not spare the others."""
    failures = []
    for key in dict.fromkeys((each.cloud, each.project) for each in found):
        try:
            act(account_for(*key), [each for each in found if (each.cloud, each.project) == key])
        except ProvisionError as error:
            failures.append(str(error))
    if failures:
        raise ProvisionError("\n".join(failures))
