"""Finds stacks by their tags in the cloud, with or without their state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpupool.clouds.contract import ID_TAG, OWNER_TAG, STACK_TAG, Found, account_for
from gpupool.clouds.owner import is_ours
from gpupool.clouds.registry import project_of, registered
from gpupool.errors import ProvisionError
from gpupool.stack.engine import Engine
from gpupool.stack.project import TEMPORARY, Project


@dataclass
class Remains:
    """All that carries one stack's id."""

    id: str
    found: list[Found]

    def _tag(self, key: str) -> str:
        return next((each.tags[key] for each in self.found if key in each.tags), "unknown")

    @property
    def name(self) -> str:
        return self._tag(STACK_TAG)

    @property
    def usd_per_hour(self) -> float | None:
        prices = [each.usd_per_hour for each in self.found]
        return None if None in prices else sum(filter(None, prices))

    def why_spared(self, named: bool) -> str | None:
        """Naming its id takes a stack as one's own, as after a move to another machine."""
        running = any(each.kind == "instance" for each in self.found)
        if not is_ours(self._tag(OWNER_TAG)) and not named:
            return "someone else's, or made on another machine"
        known = registered(self.id)
        if known and (folder := project_of(known.folder)):
            try:
                state = Engine(Project(folder), known.stack).state()
            except ProvisionError:
                return None if named else f"its state in {folder} cannot be read"
            live = state and (state.memory("identity") or {}).get("id") == self.id
            if live and (running or not known.stack.startswith(TEMPORARY)):
                return f"live: `gpupool down {known.stack}` in {folder} removes it"
        return None


def survey(cloud: str, project: str | None, regions: Sequence[str] | None) -> list[Remains]:
    by_id: dict[str, list[Found]] = {}
    for each in account_for(cloud, project).find(None, regions):
        by_id.setdefault(each.tags[ID_TAG], []).append(each)
    return [Remains(stack_id, found) for stack_id, found in by_id.items()]
