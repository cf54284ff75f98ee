"""Picks up after an `up` or `down` that was cut short.

While one runs, a note under gpupool's home says so. A note that nobody holds is the sign of a crash.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psutil

from gpupool.errors import ProvisionError
from gpupool.home import home, write_private
from gpupool.node.files import read_json
from gpupool.stack.accounts import Accounts
from gpupool.stack.backend import is_dead
from gpupool.stack.engine import Engine
from gpupool.stack.outcome import Outcome
from gpupool.stack.rescue import remove_strays
from gpupool.stack.state import State
from gpupool.terminal import say


class CannotRefresh(ProvisionError):
    """The state could not be brought into line with the cloud."""


class Note:
    """The file that says that an update is under way, with what is needed to pick up after it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._path = home("running") / f"{engine.project.name}.{engine.stack}.json"
        self.fields: dict[str, Any] = read_json(self._path, {})
        self.crashed = bool(self.fields)

    def write(self, **fields: Any) -> None:
        self.fields |= {"format": 1, **fields}
        write_private(self._path, json.dumps(self.fields))

    def clear(self) -> None:
        self.fields, self.crashed = {}, False
        self._path.unlink(missing_ok=True)

    def was_destroying(self, stack_id: str) -> bool:
        """Whether a destroy of this very stack was cut short. A colleague may have made another of its name since."""
        return bool(self.fields.get("destroying")) and self.fields.get("id") == stack_id

    def add_places(self, kind: str, places: Iterable[Sequence[str | None]]) -> None:
        """`kind` is `places` for where the stack is, and `tried` for where failover may take it."""
        self.write(**{kind: [*dict.fromkeys(map(tuple, [*self.fields.get(kind, []), *places]))]})

    def accounts(self, state: State | None) -> Accounts | None:
        """Remembers where the stack is, since a destroy erases that from the state before it is done."""
        if state and state.id:
            self.write(id=state.id)
        self.add_places("places", state.places if state else [])
        stack_id, places, tried = self.fields.get("id"), self.fields["places"], self.fields.get("tried", [])
        return Accounts(stack_id, places, tried) if stack_id and (places or tried) else None


@contextlib.contextmanager
def exclusive(engine: Engine) -> Iterator[Note]:
    with (home("running") / f"{engine.project.name}.{engine.stack}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ProvisionError(
                f"Another gpupool process is changing the stack {engine.stack}. Wait for it."
            ) from None
        note = Note(engine)
        _end_stray_engine(note.fields.get("engine"))
        engine.on_start = lambda pid: note.write(engine=[pid, psutil.Process(pid).create_time()])
        try:
            yield note
        finally:
            engine.on_start = lambda pid: None


def _end_stray_engine(engine: list[Any] | None) -> None:
    """The engine that a killed gpupool started, with its plugins, may still be making machines."""
    if not engine:
        return
    session, started = engine
    with contextlib.suppress(psutil.NoSuchProcess):
        if abs(psutil.Process(session).create_time() - started) > 2:
            return  # the id is another process's by now
    if started < psutil.boot_time():
        return
    strays = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.environ().get("GPUPOOL_HOME") == str(home()):
                process.kill()
                strays.append(process)
    psutil.wait_procs(strays, timeout=2)


def clear_dead_lock(engine: Engine, outcome: Outcome) -> bool:
    """Whether the update failed on a lock that is now cleared. A lock that may be live is an error."""
    said = "\n".join(outcome.said)
    if "currently locked" not in said and "Another update is currently in progress" not in said:
        return False
    owners = re.findall(r"created by \S*@(\S+) \(pid (\d+)\)", said)
    if not owners or not all(is_dead(host, int(pid)) for host, pid in owners):
        held = ", ".join(f"process {pid} on {host}" for host, pid in owners) or "another update"
        raise ProvisionError(
            f"The stack {engine.stack} is locked by {held}. Wait for it, or, if you are sure that it is over, "
            f"clear the lock with `gpupool pulumi cancel --yes --stack {engine.stack}`."
        )
    say("Clearing the lock of an update that died.")
    engine.call("cancel", "--yes")
    return True


def tidy(note: Note) -> None:
    """Remove what the cloud made and the state never heard of, then have the state forget the attempt."""
    engine = note.engine
    refresh = ("refresh", "--yes", "--skip-preview", "--clear-pending-creates")
    # The cloud is read first. The refresh then takes the lock, so whatever a colleague's update had made by then is
    # in the state that is read last, and what it makes later is not in the list.
    accounts = note.accounts(engine.state())
    found = accounts.find_what_can_be_seen() if accounts else []
    outcome = engine.run(*refresh)
    if clear_dead_lock(engine, outcome):
        outcome = engine.run(*refresh)
    if not outcome.ok:
        raise CannotRefresh(f"The stack {engine.stack} could not be refreshed:\n{outcome.text}")
    state = engine.state() or State({})
    known = {resource.get("id") for resource in state.resources}
    # A destroy drops the bucket and the nodes' backstops from the state on purpose.
    spared = ["bucket", "schedule"] if note.fields.get("destroying") or not state.id else []
    if strays := [each for each in found if each.id not in known and each.kind not in spared]:
        say(f"Removing what an interrupted update left: {', '.join(map(str, strays))}")
        remove_strays(note.fields["id"], strays)
    note.crashed = False


def update(note: Note, state: State, *arguments: str, handover: dict[str, Any] | None = None) -> Outcome:
    """`up` or `destroy`, after any recovery that is due."""
    if note.crashed or state.interrupted:
        tidy(note)
    command = (*arguments, "--yes", "--skip-preview", "--refresh")
    outcome = note.engine.run(*command, handover=handover)
    if clear_dead_lock(note.engine, outcome):
        tidy(note)
        outcome = note.engine.run(*command, handover=handover)
    return outcome
