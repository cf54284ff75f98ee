"""Drives one stack through Pulumi's Automation API.

The SDK and pydantic are slow to import, so only the methods that use them import them.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from gpupool.clouds.location import Location
from gpupool.errors import ProvisionError, SpecError
from gpupool.protocol.inventory import Inventory
from gpupool.stack.engine import backend
from gpupool.stack.engine.exports import ExportCache
from gpupool.stack.engine.project import PulumiProject
from gpupool.stack.engine.state import State
from gpupool.util.files import read_json

if TYPE_CHECKING:
    from pulumi import automation

    from gpupool.clouds.handover import Handover
    from gpupool.stack.engine.outcome import Outcome
    from gpupool.stack.engine.process import EngineProcess

log = logging.getLogger(__name__)


class Engine:
    """Pulumi's engine, bound to one stack of one project.

    An update that fails returns an outcome that says why. Any other command that fails raises ProvisionError.
    """

    def __init__(self, project: PulumiProject, stack: str) -> None:
        self.project = project
        self.stack = stack
        self.on_start: Callable[[int], None] = lambda pid: None
        """Is given the process id of each update."""
        self.lets_hosts_go = False
        """Whether an update may drop a host that it cannot reach."""

    @functools.cached_property
    def env(self) -> dict[str, str]:
        """The engine's environment, which names its backend and its passphrase."""
        return backend.engine_environment(self.project, self.stack)

    @property
    def _process(self) -> EngineProcess:
        from gpupool.stack.engine.process import EngineProcess

        return EngineProcess(self.project, self.stack, self.env)

    @property
    def _exports(self) -> ExportCache:
        return ExportCache(self.project, self.stack, self.env)

    def state(self, secrets: bool = False) -> State | None:
        """Read the stack's state, with its secrets in the clear if `secrets`. None if there is no such stack."""
        stamp = self._exports.stamp(secrets)
        if stamp and (kept := self._exports.load(stamp, secrets)):
            return kept
        state = self._export(secrets)
        if state and stamp:
            self._exports.keep(state, stamp, secrets)
        return state

    def _export(self, secrets: bool) -> State | None:
        from gpupool.stack.engine.process import engine_failure

        # Not through the SDK, which cannot leave secrets encrypted, and is slow to import.
        arguments = ["stack", "export", "--stack", self.stack]
        if secrets:
            arguments.append("--show-secrets")
        done = self._process.run(arguments, {})
        if done.returncode == 0:
            exported = json.loads(done.stdout)
            return State(exported["deployment"] or {}, exported["version"])
        if "no stack named" in done.stderr:
            return None
        raise engine_failure(done.stderr)

    def import_state(self, state: State) -> None:
        """Replace the stack's state. It passes through a file, so give one that was read without `secrets`."""
        from pulumi.automation import Deployment

        with self._opened("Importing the state of") as stack:
            stack.import_stack(Deployment(state.version, state.deployment))

    def create(self) -> None:
        """Create the stack, empty, and leave the selected one as it is."""
        with self._opened("Creating", "--no-select") as stack:
            stack.workspace.create_stack(self.stack)

    def select(self) -> None:
        """Make this the stack that commands use when they name none."""
        from gpupool.stack.engine import compat

        if self.project.selected_stack() != self.stack:
            with self._opened("Selecting") as stack:
                compat.select(stack)

    def remove(self, force: bool = False) -> None:
        """Remove the stack from its backend. It must be empty, unless `force` has its resources forgotten."""
        with self._opened("Removing", *(["--force"] if force else [])) as stack:
            stack.workspace.remove_stack(self.stack)
        self._exports.clear()

    def cancel(self) -> None:
        """Clear the stack's lock, whoever holds it."""
        with self._opened("Clearing the lock of") as stack:
            stack.cancel()

    def preview(self, handover: Handover | None = None, parallel: int | None = None) -> Outcome:
        """Find what `up` would change. `parallel` limits how many resources are worked on at once."""
        from gpupool.stack.engine.outcome import Outcome

        outcome = Outcome()
        with self._updating("preview", outcome, "--refresh", handover) as stack:
            stack.preview(parallel=parallel, on_event=outcome.record)
        return outcome

    def up(self, handover: Handover | None = None, parallel: int | None = None) -> Outcome:
        """Check the state against the cloud, then apply the definition. `parallel` is as for `preview`."""
        from gpupool.stack.engine.outcome import Outcome

        outcome = Outcome(shows_progress=True)
        with self._updating("up", outcome, "--refresh", handover) as stack:
            stack.up(parallel=parallel, on_event=outcome.record)
        return outcome

    def refresh(self) -> Outcome:
        """Bring the state into line with the cloud, and have it forget creations that were cut short."""
        from gpupool.stack.engine.outcome import Outcome

        outcome = Outcome()
        with self._updating("refresh", outcome, "--clear-pending-creates") as stack:
            stack.refresh(on_event=outcome.record)
        return outcome

    def destroy(self) -> Outcome:
        """Check the state against the cloud, then delete all of the stack's resources."""
        from gpupool.stack.engine.outcome import Outcome

        outcome = Outcome(shows_progress=True)
        with self._updating("destroy", outcome, "--refresh") as stack:
            stack.destroy(on_event=outcome.record)
        self._exports.clear()
        return outcome

    @contextlib.contextmanager
    def _opened(self, doing: str, *flags: str) -> Iterator[automation.Stack]:
        """Open the stack for a command that is no update."""
        from pulumi.automation import CommandError

        from gpupool.stack.engine import compat
        from gpupool.stack.engine.process import engine_failure

        log.info("%s the stack %s", doing, self.stack)
        try:
            yield compat.open_stack(self.stack, str(self.project.folder), self._process.run, flags)
        except CommandError as error:
            raise engine_failure(compat.stderr_of(error)) from None

    @contextlib.contextmanager
    def _updating(
        self, kind: str, outcome: Outcome, flag: str, handover: Handover | None = None
    ) -> Iterator[automation.Stack]:
        """Open the stack for an update, and complete `outcome` after it. A refusal by the program is raised."""
        from pulumi.automation import CommandError, ConcurrentUpdateError

        from gpupool.clouds.handover import GIVEN, HANDOVER
        from gpupool.clouds.retirement import FORCE
        from gpupool.stack.engine import compat

        log.info("Starting Pulumi's %s of the stack %s", kind, self.stack)
        with tempfile.TemporaryDirectory() as folder:
            own = {FORCE: "1" if self.lets_hosts_go else ""}
            if handover:
                Path(folder, GIVEN).write_text(handover.model_dump_json(), encoding="utf-8")
                own[HANDOVER] = folder

            def run(arguments: list[str], variables: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
                return self._process.run_update(arguments, {**variables, **own}, self.on_start)

            try:
                yield compat.open_stack(self.stack, str(self.project.folder), run, [flag])
            except CommandError as error:
                outcome.locked = isinstance(error, ConcurrentUpdateError)
                outcome.said += compat.stderr_of(error).splitlines()
                log.warning("Pulumi's %s of the stack %s failed: %s", kind, self.stack, outcome.text)
            else:
                outcome.ok = True
                log.info("Pulumi's %s of the stack %s ended, with %d steps", kind, self.stack, len(outcome.steps))
            _read_answer(Path(folder), outcome)


def _read_answer(folder: Path, outcome: Outcome) -> None:
    """Take what the program left in the handover folder: its refusal, which is raised, or what it declared."""
    if refusal := read_json(folder / "refusal.json"):
        kind = SpecError if refusal["spec"] else ProvisionError
        raise kind(refusal["text"])
    for group, location in read_json(folder / "locations.json", {}).items():
        outcome.locations[group] = Location(**location)
    if outcome.ok and (declared := read_json(folder / "inventory.json")):
        outcome.inventory = Inventory.load(declared)
