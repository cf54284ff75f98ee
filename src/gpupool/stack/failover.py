"""Brings a stack up, moving each group of nodes on from a site that refuses it."""

from __future__ import annotations

import json
import tempfile
import time
from dataclasses import asdict
from typing import Any

from gpupool.clouds.contract import BILLING, POOL_TAG, Found, Landing, Refusal
from gpupool.errors import ProvisionError
from gpupool.placement import Placement
from gpupool.stack import recovery
from gpupool.stack.accounts import Accounts, remove
from gpupool.stack.outcome import Outcome
from gpupool.stack.reruns import Reruns
from gpupool.stack.rescue import remove_strays
from gpupool.stack.search import Search
from gpupool.stack.state import State
from gpupool.terminal import say
from gpupool.units import show_duration

ROUND_SECONDS = 60
ENDING_SECONDS = 1200


class NothingWorks(ProvisionError):
    """No site would take a group."""


class Failover:
    """Runs the update until every group has its nodes, or one has nowhere left to go."""

    def __init__(self, note: recovery.Note, placement: Placement, state: State, wait: float) -> None:
        self.note, self.placement, self.state = note, placement, state
        self._give_up_at = time.monotonic() + wait
        self._searches = [Search(pool, group) for pool in placement.pools for group in pool.groups if group.sites]
        self._reruns = Reruns(placement)
        self._known_accounts: Accounts | None = None
        self._landings: dict[str, Any] = {}
        self._earlier: set[str | None] = set()
        self._ending: list[Found] = []
        """The instances that were on their way out when the last update began."""

    @property
    def _accounts(self) -> Accounts:
        """A stack that has no id yet is in no cloud."""
        self._known_accounts = self._known_accounts or self.note.accounts(self.state)
        return self._known_accounts or Accounts("", [])

    def _running(self) -> dict[str, str | None]:
        """Each live instance's group."""
        return {each.id: each.tags.get(POOL_TAG) for each in self._accounts.instances()}

    def up(self) -> None:
        self.note.add_places("tried", [place for search in self._searches for place in search.places])
        held = self.state.inventory
        self._earlier = {node.instance_id for node in held.nodes} & self._running().keys() if held else set()
        while not (outcome := self._update()).ok:
            self.state = self.note.engine.state() or self.state
            self._move_on(outcome)

    def _update(self) -> Outcome:
        handover = {"spec": self.placement.spec.to_data(), "landings": self._landings}
        try:
            self._forget_ending()
            return recovery.update(self.note, self.state, "up", *self._reruns.flags, handover=handover)
        except ProvisionError as error:
            return self._reruns.outcome_of(error)

    def _forget_ending(self) -> None:
        """Take ending instances out of the state, since the engine would wait minutes for each to be gone."""
        self._ending = self._accounts.ending()
        # The program keeps the network of these for as long as they need it. That of others goes, after them.
        kept = {(search.label, site.region) for search in self._searches for site in search.group.sites}
        known = {resource.get("id") for resource in self.state.resources}
        ending = [each for each in self._ending if each.id in known and (each.tags.get(POOL_TAG), each.region) in kept]
        # An import would drop the record of what was cut short, which recovery needs.
        if not ending or self.note.crashed or self.state.interrupted:
            return
        remove(ending)  # A node that ended itself has left its spot request open.
        exported = json.loads(self.note.engine.call("stack", "export"))
        if State(exported["deployment"]).interrupted:
            return
        self.state = State(exported["deployment"]).without({each.id for each in ending})
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump({**exported, "deployment": self.state.deployment}, file)
            file.flush()
            self.note.engine.call("stack", "import", "--file", file.name)

    def _remove_unrecorded(self) -> None:
        """A step can fail after the cloud has done its part, and the next update would then make a second one."""
        found = self._accounts.find_what_can_be_seen()
        # Read after the cloud, so that what a colleague's update has just made is in it, or is pending.
        self.state = self.note.engine.state() or self.state
        if not self.state.interrupted:
            known = {resource.get("id") for resource in self.state.resources}
            remove_strays(self._accounts.id, [each for each in found if each.id not in known])

    def _needing(self, resource: str, settled: set[str | None]) -> list[tuple[Search, Landing]]:
        """The groups that cannot start without a resource, which is a group's own or a part of a cloud's network."""
        role = resource.partition(".")[2]
        landed = [(search, landing) for search in self._searches if (landing := self.state.landing(search.name))]
        if role.startswith("pool."):
            return [(search, landing) for search, landing in landed if role.startswith(f"{search.name}.")]
        cloud, *parts = role.split(".")
        sharing = [
            (search, landing)
            for search, landing in landed
            if search.pool.spec.cloud == cloud and landing.region in parts
            if not search.pool.spec.subnet and search.label not in settled
        ]
        return [(search, landing) for search, landing in sharing if landing.zone in parts] or sharing

    def _move_on(self, outcome: Outcome) -> None:
        """Prepare the next update after a failed one, or raise."""
        # Nodes that ran before this are never moved: they may hold jobs.
        settled = {label for instance, label in self._running().items() if instance in self._earlier}
        refused = {}
        for resource, error in outcome.errors.items():
            for search, landing in self._needing(resource, settled):
                refusal = search.account.classify(error, search.site_of(landing), len(search.group.nodes))
                if refusal.kind in ("stock", "quota"):
                    refused[search] = landing, refusal
                elif refusal.kind == "other":
                    outcome.errors[resource] = refusal.reason
        if any(map(self._reruns.transient, outcome.errors.values())):
            self._remove_unrecorded()
        if refused:
            self._reruns = Reruns(self.placement)
            for search, (landing, refusal) in refused.items():
                self._answer(search, landing, refusal, search.label in settled)
            return
        self._reruns.note_progress(len(self.state.resources))
        if not self._reruns.pause_after(outcome):
            raise ProvisionError(
                f"The stack could not be brought up:\n{outcome.text}\n"
                f"What did start is billing. Run `gpupool up` again, or `gpupool down {self.note.engine.stack}`."
            )

    def _answer(self, search: Search, landing: Landing, refusal: Refusal, settled: bool) -> None:
        """Send a group that was refused to its next site, or wait for room."""
        reserved = landing.capacity == "reserved"
        # An instance holds its quota, and its place in a reservation, until it is gone.
        crowded = any(
            (refusal.kind == "quota" and each.region == landing.region) or (reserved and each.zone == landing.zone)
            for each in self._ending
        )
        if crowded and (settled or reserved) and self._await_ending():
            return
        search.refuse(landing, refusal)
        if settled:
            problem = f"cannot add nodes beside its running ones, which stay. {search.attempts[-1]}"
            self._pause(search, problem, ProvisionError)
            return
        search.crowded |= crowded
        found = self._accounts.find_what_can_be_seen()
        remove([each for each in found if each.kind in BILLING and each.tags.get(POOL_TAG) == search.label])
        while not (following := search.next_landing()):
            if not (search.crowded and not search.has_waited and self._await_ending()):
                self._pause(search, "could not start anywhere:\n  " + "\n  ".join(search.attempts), NothingWorks)
            search.has_waited = True
            search.start_over()
        self._landings[search.name] = asdict(following)

    def _await_ending(self) -> bool:
        """Wait for the stack's ending instances. Whether they went in time."""
        say("Waiting for the nodes that are ending, whose room the new ones need.")
        accounts, deadline = self._accounts, time.monotonic() + ENDING_SECONDS
        while accounts.ending():
            if time.monotonic() > deadline:
                return False
            time.sleep(3)
        return True

    def _pause(self, search: Search, problem: str, error: type[ProvisionError]) -> None:
        if (left := self._give_up_at - time.monotonic()) <= 0:
            raise error(f"Pool {search.pool.name} {problem}\nList more regions or capacity kinds, or try with --wait.")
        say(f"Pool {search.pool.name} has no room yet. Trying for {show_duration(left)} more.")
        # Sooner after few tries, since stock comes and goes by the minute.
        time.sleep(min(ROUND_SECONDS, 2 * len(search.attempts), left))
