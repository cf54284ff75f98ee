"""A job's committed states, from which a retry starts. They are in its store, as `saved/states.json`."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from gpupool.node.storage.bulk import delete_all
from gpupool.node.storage.download import read_object
from gpupool.node.storage.manifests import (
    SAVED,
    SAVED_FORMAT,
    STATES,
    attempt_of,
    decode_saved,
    latest_manifests,
    read_manifests,
)
from gpupool.node.storage.merging import output_of
from gpupool.node.storage.pieces import keys_of
from gpupool.node.storage.store import Store, write_object
from gpupool.protocol.codec import to_json
from gpupool.protocol.parts import PartState
from gpupool.util.files import digest_of

KEPT_STATES = 3
# An attempt has got past the state that it started from once it has written this share of what that state added.
PROGRESS_SHARE = 0.1


@dataclass(frozen=True)
class State:
    """All of a job's files at one moment."""

    attempt: int
    at: float
    manifests: list[str]
    fingerprint: str
    """Two states of one attempt that have the same one differ only in their logs."""
    size: int
    """The bytes that it added to the state before, logs aside."""
    is_minor: bool = False
    """It is the state that its attempt started from, with little more. It counts as that one."""


@dataclass
class StateList:
    """The states that are kept, oldest first."""

    format: int = SAVED_FORMAT
    states: list[State] = field(default_factory=list)


class States:
    """Reads and changes the list for one attempt. Its failures are StoreError and OSError."""

    def __init__(self, store: Store, attempt: int) -> None:
        self.kept: list[State] = []
        self.changed_at: float | None = None
        """When this attempt last committed a change that was not only to logs."""
        self._store = store
        self._attempt = attempt
        self._started_from: State | None = None
        self._written_bytes = 0

    def load(self) -> None:
        """Read what earlier attempts have committed."""
        stored = read_object(self._store, STATES)
        self.kept = decode_saved(StateList, stored, STATES).states if stored else []
        self._started_from = next((state for state in reversed(self.kept) if not state.is_minor), None)

    @property
    def has_advanced(self) -> bool:
        """Whether this attempt has committed more than the state that it started from, and logs."""
        own = [state for state in self.kept if state.attempt == self._attempt and not state.is_minor]
        return bool(own) and not (self._started_from and self._started_from.fingerprint == own[-1].fingerprint)

    def _has_progressed(self, written_bytes: int) -> bool:
        return not self._started_from or written_bytes >= PROGRESS_SHARE * self._started_from.size

    def add(self, parts: list[PartState], attempt: int | None = None) -> None:
        """Commit a state, whose parts' manifests are all in the store."""
        attempt = self._attempt if attempt is None else attempt
        manifests = [part.manifest for part in parts if part.manifest]
        kept = [state for state in self.kept if not state.is_minor]
        if not manifests or (self.kept and self.kept[-1].manifests == manifests):
            return
        fingerprint = digest_of([part.fingerprint for part in parts])
        written_bytes = sum(part.written_bytes for part in parts)
        size = written_bytes - self._written_bytes
        is_minor = not self._has_progressed(written_bytes)
        if not (is_minor or (self.kept and self.kept[-1].fingerprint == fingerprint)):
            self.changed_at = time.time()
        # A log that grows must not push whole checkpoints out.
        if kept and not is_minor and kept[-1].fingerprint == fingerprint:
            size += kept.pop().size
        state = State(attempt, time.time(), manifests, fingerprint, size, is_minor)
        self._write([*kept[-KEPT_STATES:], state] if is_minor else [*kept, state][-KEPT_STATES:])
        if not is_minor:
            self._written_bytes = written_bytes

    def fall_back(self, written_bytes: int) -> State | None:
        """Drop the state that the attempt started from, if it got no further and there is an earlier one: that one."""
        # A node that was cut off has not said how much it wrote.
        if self._has_progressed(max(written_bytes, self._written_bytes)):
            return None
        if not self._started_from or self._started_from not in self.kept[1:]:
            return None
        self._write(self.kept[: self.kept.index(self._started_from)])
        return self.kept[-1]

    def _write(self, states: list[State]) -> None:
        write_object(self._store, STATES, to_json(StateList(states=states)))
        self.kept = states

    def prune(self, before_attempt: float, keep_states: bool = True) -> None:
        """Delete what those attempts have saved, except what a fetch would bring or a kept state needs."""
        latest = latest_manifests(self._store)
        keep = {key for state in self.kept for key in state.manifests} if keep_states else set()
        for manifest in read_manifests(self._store, list(keep)):
            keep |= keys_of(manifest.all_files())
        for succeeded in (True, False) if keep_states else (True,):
            keep |= keys_of(output_of(latest.values(), succeeded).files.values())
        stored = self._store.list(SAVED).files.keys() - keep - latest.keys() - {STATES}
        if not keep_states:
            self._store.delete([STATES])
        delete_all(self._store, [key for key in stored if attempt_of(key) < before_attempt])
