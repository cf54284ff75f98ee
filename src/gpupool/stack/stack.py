"""One definition and its Pulumi stack."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from typing import TYPE_CHECKING

from gpupool.clouds.volumes import declared_volumes, locate_volumes
from gpupool.errors import GpuPoolError, ProvisionError, SpecError, argument
from gpupool.placement import Placement, place
from gpupool.spec import ClusterSpec
from gpupool.stack.checks import check_pools
from gpupool.stack.definition import StackDefinition, as_typed
from gpupool.stack.engine.project import REHEARSAL, TEMPORARY, find_project, note_definition
from gpupool.stack.plan import Plan
from gpupool.stack.plan_volumes import PlannedVolumes
from gpupool.util.log import ignoring
from gpupool.util.terminal import say, step
from gpupool.util.units import parse_duration

if TYPE_CHECKING:
    from gpupool.runner.runner import Runner
    from gpupool.spec.arguments import DurationLike
    from gpupool.stack.engine.driver import Engine
    from gpupool.stack.engine.state import State
    from gpupool.stack.rescue import Consent

log = logging.getLogger(__name__)


class Stack:
    """A definition and the Pulumi stack that holds its machines: plan it, bring it up, and take it down.

    `with Stack("h100") as runner:` brings it up, and on leaving waits for its jobs and removes it.
    A stack that was up before the block stays up, and so does one that runs other people's jobs.

    Args:
        name: A definition's path, such as `stacks/h100.yaml`, or its name under `stacks/`. With `spec`, any name.
        spec: The definition, in place of a file.
        local: Rehearse it on this machine, as a stack of its own. `GPUPOOL_CLOUD=local` does the same.
    """

    name: str
    """The name of the Pulumi stack."""

    def __init__(self, name: str | os.PathLike[str], spec: ClusterSpec | None = None, local: bool = False) -> None:
        self._definition = StackDefinition(name, spec, local)
        self._asked_for_local = local
        self.reference = self._definition.reference
        self.name = self.reference.name
        self._is_nobody_elses = False
        self._entered: list[tuple[Runner, bool]] = []

    def __repr__(self) -> str:
        return f"<Stack {self.name}>"

    @property
    def spec(self) -> ClusterSpec:
        """The definition. It is read once, so that `up` applies what `plan` showed."""
        return self._definition.spec

    @property
    def has_definition(self) -> bool:
        """Whether it was given a definition, or has a file. Without one it can still be taken down."""
        return self._definition.exists

    @functools.cached_property
    def placement(self) -> Placement:
        """The machines and zones that the catalog has for the definition, in the order that failover tries them."""
        return place(self.spec)

    @functools.cached_property
    def engine(self) -> Engine:
        """What runs Pulumi on this stack."""
        from gpupool.stack.engine.driver import Engine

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
        from gpupool.stack.engine.install import installed_engine

        state = self.engine.state() if installed_engine() else None
        return state.id if state else None

    @property
    def brought_up_by(self) -> str | None:
        """The colleague whose stack of this name runs on its hosts, if there is no state of it here."""
        from gpupool.stack.colleagues import stack_on_hosts
        from gpupool.util.owner import is_ours

        if self._is_nobody_elses or not (self.has_definition and any(pool.hosts for pool in self.spec.pools.values())):
            return None
        shared = None if self.id else stack_on_hosts(self.name, self.spec)
        if shared and not is_ours(shared.owner):
            return shared.user
        # Each step of an `up` asks, and finding out takes the engine or a login.
        self._is_nobody_elses = True
        return None

    def _refuse_a_colleagues(self, doing: str) -> None:
        if colleague := self.brought_up_by:
            raise ProvisionError(
                f"The stack {self.name} is up on these hosts, and only {colleague} has its state. You can run jobs on "
                f"it. To {doing}, ask them, or share a Pulumi backend."
            )

    def _ready_state(self) -> State:
        """The stack's state, after a check of the credentials. A stack that Pulumi lacks is created."""
        from gpupool.clouds.provider import account_for
        from gpupool.stack.engine.state import State

        for cloud, project in {(pool.spec.cloud, pool.spec.project) for pool in self.placement.pools if pool.machines}:
            account_for(cloud, project).check()
        state = self._state()
        if state is None:
            self.engine.create()
        return state or State({})

    def plan(self, offline: bool = False) -> Plan:
        """Work out the machines, their cost, and what `up` would change. It makes no machine.

        Args:
            offline: Leave out the changes, so that it needs no engine and no account.
        """
        stood_in_for = self._definition.stood_in_for
        if offline:
            volumes = declared_volumes(self.name, self.placement)
            plan = Plan(self.name, self.placement, volumes=PlannedVolumes(volumes, stood_in_for))
            return self._with_images(plan, offline)
        from gpupool.catalog.prices import refresh_in_background

        checks = check_pools(self.placement)
        held = self._ready_state().inventory
        if any(pool.machines for pool in self.placement.pools):
            refresh_in_background()
        plan = dataclasses.replace(self._with_images(self._preview(), offline), checks=checks)
        volumes = locate_volumes(self.name, self.placement, plan.first_region)
        plan = dataclasses.replace(plan, earlier_users=held.users if held else {})
        return dataclasses.replace(plan, volumes=PlannedVolumes(volumes, stood_in_for, held.volumes if held else {}))

    @property
    def _bakes(self) -> bool:
        return any(pool.bake for pool in self.spec.pools.values())

    def _with_images(self, plan: Plan, offline: bool) -> Plan:
        if not self._bakes:
            return plan
        from gpupool.stack.images.planned import with_images

        return with_images(plan, offline)

    def _preview(self) -> Plan:
        from gpupool.clouds.handover import Handover
        from gpupool.stack.engine.reruns import Reruns

        reruns = Reruns(self.placement)
        while True:
            try:
                with step("Asking Pulumi what would change"):
                    outcome = self.engine.preview(Handover(spec=self.spec.to_data()), reruns.parallel)
            except ProvisionError as error:
                outcome = reruns.outcome_of(error)
            if outcome.ok:
                return Plan(self.name, self.placement, outcome.steps, outcome.locations, inventory=outcome.inventory)
            if not reruns.pause_after(outcome):
                raise ProvisionError(f"The stack {self.name} could not be planned:\n{outcome.text}")

    def up(
        self, wait: DurationLike | None = None, force: bool = False, plan: Plan | None = None, everyone: bool = False
    ) -> Runner:
        """Apply the definition, and return a runner once the nodes can take a job.

        If a colleague has brought a stack of this name up on its hosts, the runner is on that one, as it is.

        Args:
            wait: How long to keep trying while no zone has stock, such as `"30m"`. Default: one round.
            force: End the jobs on nodes that have to go, and give up nodes that cannot be reached.
            plan: What `plan` has just returned, which saves asking Pulumi again.
            everyone: Let `force` end other people's jobs too.
        """
        from gpupool.stack import attachment

        if self.brought_up_by:
            return attachment.find_runner(self, fresh=True)
        self.apply(wait, force, plan, everyone)
        runner = attachment.runner_of(self.engine)
        runner.wait_ready()
        return runner

    def apply(
        self, wait: DurationLike | None = None, force: bool = False, plan: Plan | None = None, everyone: bool = False
    ) -> None:
        """Apply the definition, and return while the nodes are still booting. The first job waits for them.

        Args:
            wait: How long to keep trying while no zone has stock, such as `"30m"`. Default: one round.
            force: End the jobs on nodes that have to go, and give up nodes that cannot be reached.
            plan: What `plan` has just returned, which saves asking Pulumi again.
            everyone: Let `force` end other people's jobs too.
        """
        from gpupool.clouds.handover import Handover
        from gpupool.stack import attachment, colleagues, recovery, rescue, teardown
        from gpupool.stack.failover import Failover, NothingWorks
        from gpupool.stack.images.baking import boot_images
        from gpupool.stack.up_to_date import is_up_to_date

        self._refuse_a_colleagues("change it")
        with argument(f"wait={wait!r}"):
            wait_seconds = parse_duration(wait) if wait else 0
        if plan is None or plan.steps is None:
            check_pools(self.placement)
        with recovery.exclusive(self.engine) as journal:
            state = self._ready_state()
            if journal.entry.destroying and state.id in (None, journal.entry.id):
                teardown.down(journal, state, rescue.consent_of(force, discard=False), as_typed(self.name))
                state = self._ready_state()
            elif journal.entry.destroying:
                journal.clear()
            held = state.inventory
            handover = Handover()
            if held or self._bakes:
                if plan is None or plan.steps is None:
                    plan = self._preview()
                # First, so that a bake which fails has cost no node its jobs.
                handover.images = boot_images(self.placement, plan.locations)
                if held and plan.doomed_nodes:
                    if force and not everyone:
                        colleagues.spare_others(held, with_results=False, going=plan.doomed_nodes)
                    rescue.vacate(held, plan.doomed_nodes, force)
            self.engine.lets_hosts_go = force
            note_definition(self.engine.project, self.name, self.reference.definition)
            try:
                if journal.crashed or not (plan and is_up_to_date(state, plan)):
                    log.info("Bringing %s up", self.name)
                    with step(f"Bringing {self.name} up"):
                        Failover(journal, self.placement, state, wait_seconds, handover, boot_images).up()
            except NothingWorks:
                if not held:
                    teardown.destroy(journal, self._state())
                raise
            journal.clear()
        if not self.name.startswith(TEMPORARY):
            # Only a convenience, and it fails where Pulumi's own home cannot be written.
            with ignoring("selecting the stack", ProvisionError):
                self.engine.select()
        attachment.forget(self.engine)

    def destroy(self, force: bool = False, discard: bool = False, everyone: bool = False) -> None:
        """Bring home what was not fetched, then remove all but the volumes. It refuses if that could lose anything.

        `down` is another name for it.

        Args:
            force: End jobs and machines in any case. Results that could not be brought home then stay, and it raises.
            discard: As `force`, and give all results up.
            everyone: Let those two cover other people's jobs and results. Without it, they refuse.
        """
        from gpupool.stack import known, recovery, teardown
        from gpupool.stack.rescue import consent_of

        consent = consent_of(force, discard)
        with recovery.exclusive(self.engine) as journal:
            state = self._state_or_end_machines(force or discard)
            if not (state and state.resources):
                with ignoring("reading a definition, which `down` may not need", SpecError):
                    self._refuse_a_colleagues("take it down")
            teardown.check_consent(state, consent, everyone)
            if state is None and not journal.crashed:
                self._confirm_absent()
                return
            if journal.crashed or (state and (state.resources or state.interrupted)):
                teardown.down(journal, state, consent, as_typed(self.name))
            # Plain `pulumi destroy` leaves the bucket.
            for stack_id in known.earlier_ids(self.engine.project.folder, self.name):
                teardown.down_tagged(known.find_tagged(stack_id), consent)

    down = destroy

    def _state_or_end_machines(self, force: bool) -> State | None:
        """The stack's state. If it cannot be read, `force` ends the machines by their tags before this raises."""
        from gpupool.stack import known, teardown

        try:
            return self._state()
        except ProvisionError:
            if force:
                for stack_id in known.earlier_ids(self.engine.project.folder, self.name):
                    teardown.end_machines(known.find_tagged(stack_id))
            raise

    def _confirm_absent(self) -> None:
        from gpupool.stack.absence import confirm_absent, no_such_stack

        if not self._definition.exists:
            raise SpecError(no_such_stack(self.name))
        # A GPUPOOL_CLOUD=local that was left set must not pass for the end of the real stack.
        names = {self.name} if self._asked_for_local else {self.name, self.name.removesuffix(REHEARSAL)}
        confirm_absent(self.reference, names, self.engine.project.folder, self.placement)
        say(f"The stack {self.name} was never brought up from here, and nothing of it was found.")

    def _remove(self, consent: Consent) -> None:
        from gpupool.stack import recovery, teardown

        with recovery.exclusive(self.engine) as journal:
            state = self._state()
            if state or journal.crashed:
                teardown.down(journal, state, consent, as_typed(self.name))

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
        created = not (state and state.resources) and not self.brought_up_by
        try:
            runner = self.up()
        except BaseException:
            if created:
                self.abandon()
            raise
        self._entered.append((runner, created))
        return runner.__enter__()

    def __exit__(self, failure: object, *_: object) -> None:
        from gpupool.stack.block_end import leave_to_others, wait_for_own_jobs

        runner, created = self._entered.pop()
        try:
            if created and not failure:
                wait_for_own_jobs(runner)
        finally:
            stays = created and leave_to_others(runner)
            runner.__exit__()
            if created and not stays:
                self.finish()
