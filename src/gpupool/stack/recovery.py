"""Picks up after an `up` or `down` that was cut short.

While one runs it holds a lock and keeps a journal. A journal that nobody holds is the sign of a crash.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
from collections.abc import Callable, Iterator

import psutil

from gpupool.errors import ProvisionError
from gpupool.stack.engine.backend import is_dead
from gpupool.stack.engine.driver import Engine
from gpupool.stack.engine.outcome import Outcome
from gpupool.stack.engine.state import State
from gpupool.stack.journal import UpdateJournal
from gpupool.stack.rescue import remove_strays, strays_among
from gpupool.util.home import home
from gpupool.util.log import ignoring
from gpupool.util.terminal import say

log = logging.getLogger(__name__)


class CannotRefresh(ProvisionError):
    """The state could not be brought into line with the cloud."""


@contextlib.contextmanager
def exclusive(engine: Engine) -> Iterator[UpdateJournal]:
    """Hold the stack against other gpupool processes on this machine, and give its journal."""
    with (home("running") / f"{engine.project.name}.{engine.stack}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ProvisionError(
                f"Another gpupool process is changing the stack {engine.stack}. Wait for it."
            ) from None
        journal = UpdateJournal(engine)
        _end_stray_engine(journal.entry.engine)
        engine.on_start = lambda pid: journal.record_engine(pid, psutil.Process(pid).create_time())
        try:
            yield journal
        finally:
            engine.on_start = lambda pid: None


def _end_stray_engine(engine: tuple[int, float] | None) -> None:
    """Kill the engine that a killed gpupool started, with its plugins. It may still be making machines."""
    if not engine:
        return
    session, started = engine
    with ignoring("looking for an earlier engine, whose plugins may outlive it", psutil.NoSuchProcess):
        if abs(psutil.Process(session).create_time() - started) > 2:
            return  # the id is another process's by now
    if started < psutil.boot_time():
        return
    strays = []
    for process in psutil.process_iter():
        with ignoring("looking for an earlier engine's processes", OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.environ().get("GPUPOOL_HOME") == str(home()):
                log.info("Killing process %d, which an earlier update left", process.pid)
                process.kill()
                strays.append(process)
    psutil.wait_procs(strays, timeout=2)


def clear_dead_lock(engine: Engine, outcome: Outcome) -> bool:
    """Clear the lock that an update failed on, if its owner is dead, and say whether it did. A live one is an error."""
    if not outcome.locked:
        return False
    owners = re.findall(r"created by \S*@(\S+) \(pid (\d+)\)", "\n".join(outcome.said))
    if not owners or not all(is_dead(host, int(pid)) for host, pid in owners):
        held = ", ".join(f"process {pid} on {host}" for host, pid in owners) or "another update"
        raise ProvisionError(
            f"The stack {engine.stack} is locked by {held}. Wait for it, or, if you are sure that it is over, "
            f"clear the lock with `gpupool pulumi cancel --yes --stack {engine.stack}`."
        )
    say("Clearing the lock of an update that died.")
    engine.cancel()
    return True


def tidy(journal: UpdateJournal) -> None:
    """Remove what the cloud made and the state never heard of, then have the state forget the attempt."""
    engine = journal.engine
    log.info("Tidying up after an interrupted update of %s", engine.stack)
    # The cloud is read first. The refresh then takes the lock, so whatever a colleague's update had made by then is
    # in the state that is read last, and what it makes later is not in the list.
    accounts = journal.accounts(engine.state())
    found = accounts.find_what_can_be_seen() if accounts else []
    outcome = engine.refresh()
    if clear_dead_lock(engine, outcome):
        outcome = engine.refresh()
    if not outcome.ok:
        raise CannotRefresh(f"The stack {engine.stack} could not be refreshed:\n{outcome.text}")
    state = engine.state() or State({})
    # A destroy drops the bucket and the nodes' backstops from the state on purpose.
    spared = ["bucket", "schedule"] if journal.entry.destroying or not state.id else []
    strays = [each for each in strays_among(found, state) if each.kind not in spared]
    if accounts and strays:
        say(f"Removing what an interrupted update left: {', '.join(map(str, strays))}")
        remove_strays(accounts.id, strays)
    journal.crashed = False


def update(journal: UpdateJournal, state: State, run: Callable[[], Outcome]) -> Outcome:
    """Run the engine's `up` or `destroy`, after any recovery that is due."""
    if journal.crashed or state.interrupted:
        tidy(journal)
    outcome = run()
    if clear_dead_lock(journal.engine, outcome):
        tidy(journal)
        outcome = run()
    return outcome
