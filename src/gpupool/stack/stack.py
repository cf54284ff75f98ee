"""One definition and its Pulumi stack."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import TYPE_CHECKING, Any

from gpupool.compute import rehearsing
from gpupool.errors import ProvisionError, SpecError, argument
from gpupool.placement import Placement, place, rehearsal_of
from gpupool.spec import ClusterSpec
from gpupool.stack.plan import Plan
from gpupool.stack.project import REHEARSAL, TEMPORARY, Reference, find_project
from gpupool.terminal import say, step
from gpupool.units import parse_duration

if TYPE_CHECKING:
    from gpupool.runner import Runner
    from gpupool.stack.engine import Engine
    from gpupool.stack.state import State


class Stack:
    """`Stack("stacks/h100.yaml")`, `Stack("h100")`, or `Stack("name", ClusterSpec(...))`.

    `local` rehearses it on this machine, as a stack of its own.
    """

    def __init__(self, name: str | os.PathLike[str], spec: ClusterSpec | None = None, local: bool = False) -> None:
        self._given = spec
        self.reference = Reference.of(name)
        if (local or rehearsing()) and not self.reference.rehearsal and not self._is_all_local():
            self.reference = Reference.of(name, local=True)
        self.name = self.reference.name
        self._entered: list[tuple[Runner, bool]] = []

    def __repr__(self) -> str:
        return f"<Stack {self.name}>"

    def _is_all_local(self) -> bool:
        known = self._given or (self.reference.definition and os.path.isfile(self.reference.definition))
        return bool(known) and all(pool.cloud == "local" for pool in self._declared.pools.values())

    @functools.cached_property
    def _declared(self) -> ClusterSpec:
        if self._given is None and self.reference.definition is None:
            name = self.reference.name.removesuffix(REHEARSAL)
            raise SpecError(f"There is no stacks/{name}.yaml. Give a definition's path, or run `gpupool init`.")
        if self._given is not None and not isinstance(self._given, ClusterSpec):
            raise SpecError(f"A stack's definition is a gp.ClusterSpec, not a {type(self._given).__name__}.")
        return self._given or ClusterSpec.load(self.reference.definition or "")

    @functools.cached_property
    def spec(self) -> ClusterSpec:
        """Read once, so that `up` applies what `plan` showed."""
        return rehearsal_of(self._declared) if self.reference.rehearsal else self._declared

    @functools.cached_property
    def placement(self) -> Placement:
        return place(self.spec)

    @functools.cached_property
    def engine(self) -> Engine:
        from gpupool.stack.engine import Engine

        return Engine(find_project(self.name, self.reference.start), self.name)

    def _state(self) -> State | None:
        from gpupool.clouds.registry import check_folder

        state = self.engine.state(secrets=True)
        if state and (identity := state.memory("identity")):
            check_folder(identity["id"], self.engine.project.folder)
        return state

    @property
    def id(self) -> str | None:
        """What the stack's resources are tagged with. None before its first `up`. Installs no engine."""
        from gpupool.stack.install import installed_engine

        state = self.engine.state() if installed_engine() else None
        identity = state.memory("identity") if state else None
        return identity["id"] if identity else None

    def _ready_state(self) -> State:
        """Whatever can be found wrong before the engine runs is found here."""
        from gpupool.clouds.contract import account_for
        from gpupool.stack.state import State

        for cloud, project in {(pool.spec.cloud, pool.spec.project) for pool in self.placement.pools if pool.machines}:
            account_for(cloud, project).check()
        if (state := self._state()) is None:
            self.engine.create()
        return state or State({})

    def plan(self, offline: bool = False) -> Plan:
        """The machines and their cost, and unless `offline`, what `up` would change."""
        if offline:
            return Plan(self.name, self.placement)
        from gpupool.catalog.prices import refresh_in_background

        self._ready_state()
        if any(pool.machines for pool in self.placement.pools):
            refresh_in_background()
        return self._preview()

    def _preview(self) -> Plan:
        from gpupool.stack.reruns import Reruns

        reruns = Reruns(self.placement)
        while True:
            try:
                with step("Asking Pulumi what would change"):
                    handover = {"spec": self.spec.to_data()}
                    outcome = self.engine.run("preview", "--refresh", *reruns.flags, handover=handover)
            except ProvisionError as error:
                outcome = reruns.outcome_of(error)
            if outcome.ok:
                return Plan(self.name, self.placement, outcome.steps, outcome.landings)
            if not reruns.pause_after(outcome):
                raise ProvisionError(f"The stack {self.name} could not be planned:\n{outcome.text}")

    def up(self, wait: Any = None, force: bool = False, plan: Plan | None = None) -> Runner:
        """Apply the definition, and return once the nodes can take a job.

        `wait` is how long to keep trying for stock. `force` allows ending the jobs on nodes that go.
        """
        from gpupool.stack import attachment

        self.apply(wait, force, plan)
        runner = attachment.runner_of(self.engine)
        runner.wait_ready()
        return runner

    def apply(self, wait: Any = None, force: bool = False, plan: Plan | None = None) -> None:
        """Like `up`, but returns while the nodes are still booting. The first job waits for them."""
        from gpupool.stack import attachment, recovery, teardown
        from gpupool.stack.failover import Failover, NothingWorks

        with argument(f"wait={wait!r}"):
            patience = parse_duration(wait) if wait else 0
        with recovery.exclusive(self.engine) as note:
            state = self._ready_state()
            if note.fields.get("destroying"):
                teardown.destroy(note, state)
                state = self._ready_state()
            if (held := state.inventory) and (doomed := (plan or self._preview()).doomed_nodes):
                teardown.bring_home(held, force, doomed)
            try:
                with step(f"Bringing {self.name} up"):
                    Failover(note, self.placement, state, patience).up()
            except NothingWorks:
                if not held:
                    teardown.destroy(note, self._state())
                raise
            note.clear()
        if not self.name.startswith(TEMPORARY):
            # Only a convenience, and it fails where Pulumi's own home cannot be written.
            with contextlib.suppress(ProvisionError):
                self.engine.call("stack", "select")
        attachment.forget(self.engine)

    def destroy(self, force: bool = False) -> None:
        """Bring home what was not fetched, then remove everything. `force` ends jobs that still run."""
        from gpupool.stack import attachment, recovery, teardown

        with recovery.exclusive(self.engine) as note:
            state = self._state()
            if state is None and not note.crashed:
                return say(f"There is no stack {self.name} here, so there is nothing to destroy.")
            attachment.forget(self.engine)
            if state and (held := state.inventory) and not note.fields.get("destroying"):
                teardown.bring_home(held, force)
            teardown.destroy(note, state)
            if state and self.name.startswith(TEMPORARY):
                self.engine.call("stack", "rm", "--yes")

    down = destroy

    def __enter__(self) -> Runner:
        state = self._state()
        created = not (state and state.resources)
        try:
            runner = self.up()
        except BaseException:
            if created:
                self.destroy(force=True)
            raise
        self._entered.append((runner, created))
        return runner.__enter__()

    def __exit__(self, failure: object, *_: object) -> None:
        runner, created = self._entered.pop()
        try:
            for job in runner.reachable_jobs() if created and not failure else []:
                if job.is_active and not job.record["service"]:
                    say(f"Waiting for job {job.id} before {self.name} goes. Ctrl-C ends it.")
                    job.wait()
        finally:
            runner.__exit__()
            if created:
                self.destroy(force=True)
