"""Brings a stack up, moving each group of nodes on from an offer that refuses it."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Mapping

from gpupool.clouds.errors import LaunchFailure
from gpupool.clouds.handover import BootImage, Handover
from gpupool.clouds.location import Location
from gpupool.clouds.scan import BILLING, CloudResource
from gpupool.clouds.tags import POOL_TAG
from gpupool.errors import ProvisionError
from gpupool.placement import Placement
from gpupool.stack import recovery
from gpupool.stack.accounts import Accounts, remove
from gpupool.stack.engine.outcome import Outcome
from gpupool.stack.engine.reruns import Reruns
from gpupool.stack.engine.state import State
from gpupool.stack.journal import UpdateJournal
from gpupool.stack.rescue import remove_strays, strays_among
from gpupool.stack.search import OfferSearch
from gpupool.util.terminal import say
from gpupool.util.units import show_duration

log = logging.getLogger(__name__)

ROUND_SECONDS = 60
ENDING_SECONDS = 1200
BootImages = Callable[[Placement, Mapping[str, Location]], dict[str, BootImage]]
"""Makes sure of the baked images that groups need at some locations."""


class GaveUp(ProvisionError):
    """The stack did not come up. `cause` says why, without the remedy for a user's own stack."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}".strip())
        self.cause = cause


class NothingWorks(GaveUp):
    """No offer would take a group."""


class Failover:
    """Runs the update until every group has its nodes, or one has nowhere left to go."""

    def __init__(
        self,
        journal: UpdateJournal,
        placement: Placement,
        state: State,
        wait: float,
        handover: Handover,
        boot_images: BootImages | None = None,
    ) -> None:
        """`handover` has what is settled for the first update. `boot_images` is asked when a group moves."""
        self.journal = journal
        self.placement = placement
        self.state = state
        self._give_up_at = time.monotonic() + wait
        self._searches = [OfferSearch(pool, group) for pool in placement.pools for group in pool.groups if group.offers]
        self._reruns = Reruns(placement)
        self._known_accounts: Accounts | None = None
        self._boot_images = boot_images
        self._handover = handover.model_copy(update={"spec": placement.spec.to_data()}, deep=True)
        self._earlier: set[str | None] = set()
        """The ids of the instances that ran before this began."""
        self._ending: list[CloudResource] = []
        """The instances that were on their way out when the last update began."""

    @property
    def _accounts(self) -> Accounts:
        """The stack's accounts. One that has no id yet is in none."""
        self._known_accounts = self._known_accounts or self.journal.accounts(self.state)
        return self._known_accounts or Accounts("", [])

    def _running(self) -> dict[str, str | None]:
        """Each live instance's group."""
        return {each.id: each.tags.get(POOL_TAG) for each in self._accounts.instances()}

    def up(self) -> None:
        """Run the update until it succeeds. Raises NothingWorks if a group has nowhere left to go."""
        self.journal.record_tried(scope for search in self._searches for scope in search.scopes)
        held = self.state.inventory
        if held:
            self._earlier = {node.instance_id for node in held.nodes} & self._running().keys()
        while not (outcome := self._update()).ok:
            self.state = self.journal.engine.state() or self.state
            self._move_on(outcome)

    def _update(self) -> Outcome:
        try:
            self._forget_ending()
            up = functools.partial(self.journal.engine.up, self._handover, self._reruns.parallel)
            return recovery.update(self.journal, self.state, up)
        except ProvisionError as error:
            return self._reruns.outcome_of(error)

    def _forget_ending(self) -> None:
        """Take ending instances out of the state, since the engine would wait minutes for each to be gone."""
        self._ending = self._accounts.ending()
        # The program keeps the network of these for as long as they need it. That of others goes, after them.
        kept = {(search.label, offer.region) for search in self._searches for offer in search.group.offers}
        known = {resource.get("id") for resource in self.state.resources}
        ending = [each for each in self._ending if each.id in known and (each.tags.get(POOL_TAG), each.region) in kept]
        # An import would drop the record of what was cut short, which recovery needs.
        if not ending or self.journal.crashed or self.state.interrupted:
            return
        remove(ending)  # A node that ended itself has left its spot request open.
        latest = self.journal.engine.state()
        if latest is None or latest.interrupted:
            return
        self.state = latest.without({each.id for each in ending})
        self.journal.engine.import_state(self.state)

    def _remove_unrecorded(self) -> None:
        """Remove what the cloud made for a step that then failed. The next update would make a second one."""
        found = self._accounts.find_what_can_be_seen()
        # Read after the cloud, so that what a colleague's update has just made is in it, or is pending.
        self.state = self.journal.engine.state() or self.state
        if not self.state.interrupted:
            remove_strays(self._accounts.id, strays_among(found, self.state))

    def _needing(self, resource: str, settled: set[str | None]) -> list[tuple[OfferSearch, Location]]:
        """The groups that cannot start without a resource, which is a group's own or a part of a cloud's network."""
        role = resource.partition(".")[2]
        located = []
        for search in self._searches:
            if location := self.state.location(search.name):
                located.append((search, location))
        if role.startswith("pool."):
            return [(search, location) for search, location in located if role.startswith(f"{search.name}.")]
        cloud, *parts = role.split(".")
        sharing = []
        for search, location in located:
            spec = search.pool.spec
            uses_network = spec.cloud == cloud and location.region in parts and not spec.subnet
            if uses_network and search.label not in settled:
                sharing.append((search, location))
        return [(search, location) for search, location in sharing if location.zone in parts] or sharing

    def _move_on(self, outcome: Outcome) -> None:
        """Prepare the next update after a failed one, or raise."""
        # Nodes that ran before this are never moved: they may hold jobs.
        settled = {label for instance, label in self._running().items() if instance in self._earlier}
        refused = {}
        for resource, error in outcome.errors.items():
            for search, location in self._needing(resource, settled):
                failure = search.account.classify(error, search.offer_of(location), len(search.group.nodes))
                log.info("%s failed at %s (%s): %s", resource, location, failure.kind, failure.reason)
                if failure.kind in ("stock", "quota"):
                    refused[search] = location, failure
                elif failure.kind == "other":
                    outcome.errors[resource] = failure.reason
        if any(map(self._reruns.transient, outcome.errors.values())):
            self._remove_unrecorded()
        if refused:
            self._reruns = Reruns(self.placement)
            for search, (location, failure) in refused.items():
                self._answer(search, location, failure, search.label in settled)
            return
        self._reruns.note_progress(len(self.state.resources))
        if not self._reruns.pause_after(outcome):
            raise self._gave_up(outcome.text)

    def _gave_up(self, cause: str) -> GaveUp:
        return GaveUp(
            f"The stack could not be brought up:\n{cause}",
            f"What did start is billing. Run `gpupool up` again, or `gpupool down {self.journal.engine.stack}`.",
        )

    def _answer(self, search: OfferSearch, location: Location, failure: LaunchFailure, settled: bool) -> None:
        """Send a group that was refused to its next offer, or wait for room."""
        reserved = location.capacity == "reserved"
        # An instance holds its quota, and its place in a reservation, until it is gone.
        crowded = any(
            (failure.kind == "quota" and each.region == location.region) or (reserved and each.zone == location.zone)
            for each in self._ending
        )
        if crowded and (settled or reserved) and self._await_ending():
            return
        search.refuse(location, failure)
        if settled:
            problem = f"cannot add nodes beside its running ones, which stay. {search.attempts[-1]}"
            self._pause(search, problem, GaveUp)
            return
        search.crowded |= crowded
        found = self._accounts.find_what_can_be_seen()
        remove([each for each in found if each.kind in BILLING and each.tags.get(POOL_TAG) == search.label])
        while not (following := search.next_location()):
            if not (search.crowded and not search.has_waited and self._await_ending()):
                self._pause(search, "could not start anywhere:\n  " + "\n  ".join(search.attempts), NothingWorks)
            search.has_waited = True
            search.start_over()
        log.info("Pool %s moves on to %s", search.pool.name, following)
        self._handover.locations[search.name] = following
        if self._boot_images:
            try:
                self._handover.images |= self._boot_images(self.placement, {search.name: following})
            except ProvisionError as error:
                raise self._gave_up(str(error)) from None

    def _await_ending(self) -> bool:
        """Wait for the stack's ending instances. Whether they went in time."""
        say("Waiting for the nodes that are ending, whose room the new ones need.")
        accounts = self._accounts
        deadline = time.monotonic() + ENDING_SECONDS
        while accounts.ending():
            if time.monotonic() > deadline:
                return False
            time.sleep(3)
        return True

    def _pause(self, search: OfferSearch, problem: str, error: type[GaveUp]) -> None:
        """Wait before another round, or raise `error` if the time to wait is over."""
        left = self._give_up_at - time.monotonic()
        if left <= 0:
            raise error(
                f"Pool {search.pool.name} {problem}", "List more regions or capacity kinds, or try with --wait."
            )
        say(f"Pool {search.pool.name} has no room yet. Trying for {show_duration(left)} more.")
        # Sooner after few tries, since stock comes and goes by the minute.
        time.sleep(min(ROUND_SECONDS, 2 * len(search.attempts), left))
