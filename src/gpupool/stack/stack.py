"""One definition and its Pulumi stack."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import TYPE_CHECKING, Any

from gpupool.compute import rehearsing
from gpupool.errors import GpuPoolError, ProvisionError, SpecError, argument
from gpupool.placement import Placement, place, rehearsal_of
from gpupool.spec import ClusterSpec
from gpupool.stack.plan import Plan
from gpupool.stack.project import REHEARSAL, TEMPORARY, Reference, find_project, note_definition
from gpupool.terminal import say, step
from gpupool.units import parse_duration

if TYPE_CHECKING:
    from gpupool.runner import Runner
    from gpupool.stack.engine import Engine
    from gpupool.stack.rescue import Consent
    from gpupool.stack.state import State


class Stack:
    """`Stack("stacks/h100.yaml")`, `Stack("h100")`, or `Stack("name", ClusterSpec(...))`.

    `local` rehearses it on this machine, as a stack of its own.
    """

    def __init__(self, name: str | os.PathLike[str], spec: ClusterSpec | None = None, local: bool = False) -> None:
        self._given, self._asked_for_local = spec, local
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
        from gpupool.clouds.registry import check_folder, register

        state = self.engine.state(secrets=True)
        if state and state.id:
            check_folder(state.id, self.engine.project.folder)
            register(state.id, self.engine.project.folder, self.name)
        return state

    @property
    def id(self) -> str | None:
        """What the stack's resources are tagged with. None before its first `up`. Installs no engine."""
        from gpupool.stack.install import installed_engine

        state = self.engine.state() if installed_engine() else None
        return state.id if state else None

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

        `wait` is how long to keep trying for stock. `force` allows ending the jobs on nodes that go, and
        giving up nodes that cannot be reached.
        """
        from gpupool.stack import attachment

        self.apply(wait, force, plan)
        runner = attachment.runner_of(self.engine)
        runner.wait_ready()
        return runner

    def apply(self, wait: Any = None, force: bool = False, plan: Plan | None = None) -> None:
        """Like `up`, but returns while the nodes are still booting. The first job waits for them."""
        from gpupool.stack import attachment, recovery, rescue, teardown
        from gpupool.stack.failover import Failover, NothingWorks

        with argument(f"wait={wait!r}"):
            patience = parse_duration(wait) if wait else 0
        with recovery.exclusive(self.engine) as note:
            state = self._ready_state()
            if note.fields.get("destroying") and state.id in (None, note.fields.get("id")):
                teardown.down(note, state, rescue.consent_of(force, discard=False), self._in_commands)
                state = self._ready_state()
            elif note.fields.get("destroying"):
                note.clear()
            if (held := state.inventory) and (doomed := (plan or self._preview()).doomed_nodes):
                rescue.vacate(held, doomed, force)
            self.engine.lets_hosts_go = force
            note_definition(self.engine.project, self.name, self.reference.definition)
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

    def destroy(self, force: bool = False, discard: bool = False) -> None:
        """Bring home what was not fetched, then remove everything. It refuses if that could lose anything.

        `force` ends jobs and machines in any case. Results that could not be brought home then stay, and it raises.
        `discard` gives all results up.
        """
        from gpupool.stack import known, recovery, teardown
        from gpupool.stack.rescue import consent_of

        consent = consent_of(force, discard)
        with recovery.exclusive(self.engine) as note:
            state = self._state_or_end_machines(force or discard)
            if state is None and not note.crashed:
                return self._confirm_absent()
            if note.crashed or (state and (state.resources or state.interrupted)):
                teardown.down(note, state, consent, self._in_commands)
            # Plain `pulumi destroy` leaves the bucket.
            for stack_id in known.earlier_ids(self.engine.project.folder, self.name):
                teardown.down_remains(known.find_remains(stack_id), consent)

    down = destroy

    @property
    def _in_commands(self) -> str:
        return self.name.removesuffix(REHEARSAL) + " --local" * self.reference.rehearsal

    def _state_or_end_machines(self, force: bool) -> State | None:
        """If the state cannot be read, `force` ends the machines by their tags."""
        from gpupool.stack import known, teardown

        try:
            return self._state()
        except ProvisionError:
            for stack_id in known.earlier_ids(self.engine.project.folder, self.name) if force else []:
                teardown.end_machines(known.find_remains(stack_id))
            raise

    def _confirm_absent(self) -> None:
        from gpupool.stack.absence import confirm_absent, no_such_stack

        definition = self.reference.definition
        if self._given is None and not (definition and definition.is_file()):
            raise SpecError(no_such_stack(self.name))
        # A GPUPOOL_CLOUD=local that was left set must not pass for the end of the real stack.
        names = {self.name} if self._asked_for_local else {self.name, self.name.removesuffix(REHEARSAL)}
        confirm_absent(self.reference, names, self.engine.project.folder, self.placement)
        say(f"The stack {self.name} was never brought up from here, and nothing of it was found.")

    def _remove(self, consent: Consent) -> None:
        from gpupool.stack import recovery, teardown

        with recovery.exclusive(self.engine) as note:
            state = self._state()
            if state or note.crashed:
                teardown.down(note, state, consent, self._in_commands)

    def finish(self) -> None:
        """End its jobs and remove it, as the end of a `with` block does. Results that cannot come home stay."""
        from gpupool.stack.rescue import Consent

        self._remove(Consent.JOBS)

    def abandon(self) -> None:
        """Remove a stack that failed to come up, and so has never held a job. Any failure to is only reported."""
        from gpupool.stack.rescue import Consent

        try:
            self._remove(Consent.RESULTS)
        except GpuPoolError as error:
            say(str(error))

    def __enter__(self) -> Runner:
        state = self._state()
        created = not (state and state.resources)
        try:
            runner = self.up()
        except BaseException:
            if created:
                self.abandon()
            raise
        self._entered.append((runner, created))
        return runner.__enter__()

    def __exit__(self, failure: object, *_: object) -> None:
        runner, created = self._entered.pop()
        try:
            for job in runner.jobs_of(runner.directory.search()) if created and not failure else []:
                if (job.is_active or job.record["state"] == "unknown") and not job.record["service"]:
                    say(f"Waiting for job {job.id} before {self.name} goes. Ctrl-C ends it.")
                    job.wait()
        finally:
            runner.__exit__()
            if created:
                self.finish()
