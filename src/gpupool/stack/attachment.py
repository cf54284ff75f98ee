"""From a stack's name to a runner on it."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gpupool.clouds.registry import register, registered, remember_places
from gpupool.compute import rehearsing
from gpupool.errors import SpecError
from gpupool.protocol.inventory import Inventory, SharedStack
from gpupool.runner.runner import Runner
from gpupool.stack import known
from gpupool.stack.accounts import Accounts
from gpupool.stack.definition import StackDefinition, as_typed
from gpupool.stack.engine.driver import Engine
from gpupool.stack.engine.project import Reference, find_project, projects_to_read
from gpupool.util.home import home
from gpupool.util.log import ignoring
from gpupool.util.terminal import say, say_once

if TYPE_CHECKING:
    from gpupool.stack.stack import Stack

log = logging.getLogger(__name__)

_runners: dict[tuple[Path, Path, str], Runner] = {}
"""Kept, so that a warm call runs no Pulumi command."""


class NotUp(SpecError):
    """The stack has no nodes to attach to."""


def forget(engine: Engine) -> None:
    """Close the runner that this process keeps for a stack, whose nodes are about to change or have changed."""
    if runner := _runners.pop((home(), engine.project.folder, engine.stack), None):
        runner.close()


def runner_of(engine: Engine) -> Runner:
    """The runner that this process keeps for a stack. It is made anew if a node has fallen silent."""
    key = home(), engine.project.folder, engine.stack
    # Another process may have brought up new nodes in place of those that do not answer.
    if key not in _runners or any(group.is_silent for group in _runners[key].groups):
        state = engine.state(secrets=True)
        inventory = state.inventory if state else None
        if not inventory:
            raise NotUp(f"The stack {engine.stack} is not up. Start it with `gpupool up {as_typed(engine.stack)}`.")
        log.info("Attaching to %s (%s)", engine.stack, inventory.id)
        _remember(engine, inventory)
        _runners[key] = Runner(inventory, Accounts.of(inventory))
        for group in _runners[key].groups:
            if all(group.gone(agent) for agent in group.agents):
                say(f"Pool {group.pool.name} has ended. Its results can be fetched, and `gpupool up` brings it back.")
    return _runners[key]


def _remember(engine: Engine, inventory: Inventory) -> None:
    """Keep the registry up to date with a project that has moved, or a stack that a colleague made."""
    entry = registered(inventory.id)
    if not (entry and (entry.folder / "Pulumi.yaml").is_file()):
        register(inventory.id, engine.project.folder, engine.stack)
    remember_places(inventory.id, inventory.storage, Accounts.of(inventory).scopes)


def _runner_by_id(stack_id: str) -> Runner:
    held = known.find_state(stack_id)
    inventory = held.state.inventory if held else None
    if inventory:
        return Runner(inventory, Accounts.of(inventory))
    return known.find_tagged(stack_id).runner()


def earlier_runners(stack: str, local: bool = False) -> Iterator[Runner]:
    """Runners on the buckets that plain `pulumi destroy` has left of stacks of this name, the latest first."""
    for engine in engines_for(stack, local):
        state = engine.state()
        for stack_id in reversed(known.earlier_ids(engine.project.folder, engine.stack)):
            if state and stack_id == state.id:
                continue
            runner = known.find_tagged(stack_id).runner()
            if runner.inventory.storage:
                yield runner


def engines_for(stack: str | os.PathLike[str] | Stack, local: bool = False) -> list[Engine]:
    """Where a stack may be: in gpupool's project for this folder, or in the user's own program."""
    if not isinstance(stack, str | os.PathLike):
        if not hasattr(stack, "engine"):
            raise SpecError(f"{stack!r} is not a stack. Give its name, its definition's path or a gp.Stack.")
        return [stack.engine]
    reference = Reference.of(stack)
    if (local or rehearsing()) and not reference.rehearsal:
        reference = StackDefinition(stack, None, local=True).reference
    projects = [find_project(reference.name, reference.start), *projects_to_read(reference.start)]
    return [Engine(project, reference.name) for project in dict.fromkeys(projects)]


def default_stack() -> str | None:
    """`GPUPOOL_STACK`, or else the project's selected Pulumi stack."""
    selected = (project.selected_stack() for project in projects_to_read(Path.cwd()))
    return os.environ.get("GPUPOOL_STACK") or next(filter(None, selected), None)


def find_runner(
    stack: str | os.PathLike[str] | Stack | Runner | None, local: bool = False, fresh: bool = False
) -> Runner:
    """A runner on the stack that is meant. Unless `fresh`, one that this process has already is used again."""
    if isinstance(stack, Runner):
        return stack
    stack = stack or default_stack()
    if not stack:
        raise NotUp("No stack is named. Name one, set GPUPOOL_STACK, or start one with `gpupool up STACK`.")
    if isinstance(stack, str) and known.is_id(stack) and not Reference.of(stack).definition:
        return _runner_by_id(stack)
    failures = []
    engines = engines_for(stack, local)
    for engine in sorted(engines, key=lambda each: (home(), each.project.folder, each.stack) not in _runners):
        if fresh:
            _runners.pop((home(), engine.project.folder, engine.stack), None)
        try:
            return runner_of(engine)
        except NotUp as failure:
            failures.append(failure)
    if shared := _shared_on_hosts(stack, local):
        say_once(f"Using the stack {shared.inventory.name} that {shared.user} has brought up on these hosts.")
        runner = _runners[home(), engines[0].project.folder, engines[0].stack] = Runner(shared.inventory)
        return runner
    raise failures[0]


def _shared_on_hosts(stack: str | os.PathLike[str] | Stack, local: bool) -> SharedStack | None:
    """The stack that runs on the hosts of a definition which has no state here."""
    from gpupool.stack.colleagues import stack_on_hosts

    name, spec = "", None
    with ignoring("reading a definition, whose mistakes are for `up` to tell", SpecError):
        if isinstance(stack, str | os.PathLike):
            definition = StackDefinition(stack, None, local)
            name, spec = definition.reference.name, definition.spec
        else:
            name, spec = stack.name, stack.spec
    return stack_on_hosts(name, spec) if spec else None


def attach(stack: str | os.PathLike[str] | Stack | Runner | None = None, local: bool = False) -> Runner:
    """Return a runner on a stack that is up. Leaving its `with` block leaves the stack up.

    Args:
        stack: The stack's name or id, its definition's path, or a `Stack`. Default: `GPUPOOL_STACK`, or else the
            project's selected Pulumi stack, which is the last one brought up.
        local: Attach to the stack's rehearsal on this machine.
    """
    return find_runner(stack, local, fresh=True)


def attach_for_results(stack: str | None, local: bool, job: str | None = None) -> Runner:
    """A runner on a stack, or if that is gone or lacks the job, on what an earlier one of its name has left."""
    name = stack or default_stack()
    earlier = (runner for runner in earlier_runners(name, local) if _may_have(runner, job)) if name else iter([])
    try:
        current = attach(stack, local)
    except NotUp:
        if runner := next(earlier, None):
            return runner
        raise
    current.stop_waiting_for_boots()
    return current if _may_have(current, job) else next(earlier, current)


def _may_have(runner: Runner, job: str | None) -> bool:
    if job is None:
        return True
    search = runner.finder.search_for(job)
    records = (each.record for each in search.found.values())
    return bool(search.problems) or any(record.name == job or record.id.endswith(job) for record in records)
