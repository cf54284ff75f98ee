"""The file under gpupool's home that says that an update of a stack is under way."""

from __future__ import annotations

import json
from collections.abc import Iterable

from pydantic import BaseModel

from gpupool.clouds.location import Scope
from gpupool.stack.accounts import Accounts
from gpupool.stack.engine.driver import Engine
from gpupool.stack.engine.state import State
from gpupool.util.files import read_json
from gpupool.util.home import home, write_private


class JournalEntry(BaseModel):
    """What is needed to pick up after an update that was cut short. It is stored."""

    format: int = 1
    id: str | None = None
    """The stack's id, which a destroy erases from the state before it is done."""
    engine: tuple[int, float] | None = None
    """The id of the engine's process, and when that started."""
    destroying: bool = False
    places: list[Scope] = []
    """Where the stack is."""
    tried: list[Scope] = []
    """Where failover may have taken it."""


class UpdateJournal:
    """A stack's journal. It is written before each step of an update, so one that nobody holds tells of a crash."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._path = home("running") / f"{engine.project.name}.{engine.stack}.json"
        stored = read_json(self._path, {})
        self.entry = JournalEntry.model_validate(stored)
        self.crashed = bool(stored)
        """An earlier update was cut short, and nothing has tidied up after it."""

    def save(self) -> None:
        """Write `entry` as it is now."""
        write_private(self._path, json.dumps(self.entry.model_dump()))

    def clear(self) -> None:
        """Record that no update is under way."""
        self.entry = JournalEntry()
        self.crashed = False
        self._path.unlink(missing_ok=True)

    def record_engine(self, pid: int, started: float) -> None:
        """Record the engine's process, so that it can be ended if it outlives this one."""
        self.entry.engine = pid, started
        self.save()

    def record_tried(self, scopes: Iterable[Scope]) -> None:
        """Record where failover may take the stack."""
        self.entry.tried = list(dict.fromkeys([*self.entry.tried, *scopes]))
        self.save()

    def record_destroying(self) -> None:
        """Record that the stack's results are home, and that its destruction has begun."""
        self.entry.destroying = True
        self.save()

    def was_destroying(self, stack_id: str) -> bool:
        """Whether a destroy of this very stack was cut short. A colleague may have made another of its name since."""
        return self.entry.destroying and self.entry.id == stack_id

    def accounts(self, state: State | None) -> Accounts | None:
        """The accounts that the stack is or may be in, if any. It first records what the state says of that."""
        entry = self.entry
        if state:
            entry.id = state.id or entry.id
            entry.places = list(dict.fromkeys([*entry.places, *scopes_in(state)]))
        self.save()
        if entry.id and (entry.places or entry.tried):
            return Accounts(entry.id, entry.places, entry.tried)
        return None


def scopes_in(state: State) -> list[Scope]:
    """Where in the clouds a state has resources."""
    return [Scope(*pair) for pair in state.places]
