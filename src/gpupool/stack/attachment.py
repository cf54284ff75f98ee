"""From a stack's name to a runner on it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpupool.clouds.registry import register, registered, remember
from gpupool.compute import rehearsing
from gpupool.errors import SpecError
from gpupool.home import home
from gpupool.inventory import Inventory
from gpupool.runner import Runner
from gpupool.stack import known
from gpupool.stack.accounts import Accounts
from gpupool.stack.engine import Engine
from gpupool.stack.project import REHEARSAL, Reference, find_project, projects_to_read
from gpupool.terminal import say

_runners: dict[tuple[Path, Path, str], Runner] = {}
"""Kept, so that a warm call runs no Pulumi command."""


class NotUp(SpecError):
    """The stack has no nodes to attach to."""


def forget(engine: Engine) -> None:
    if runner := _runners.pop((home(), engine.project.folder, engine.stack), None):
        runner.close()


def runner_of(engine: Engine) -> Runner:
    key = home(), engine.project.folder, engine.stack
    # Another process may have brought up new nodes in place of those that do not answer.
    if key not in _runners or any(group.silent for group in _runners[key].groups):
        state = engine.state(secrets=True)
        if not (inventory := state and state.inventory):
            name = engine.stack.removesuffix(REHEARSAL) + " --local" * engine.stack.endswith(REHEARSAL)
            raise NotUp(f"The stack {engine.stack} is not up. Start it with `gpupool up {name}`.")
        _remember(engine, inventory)
        _runners[key] = Runner(inventory, Accounts.of(inventory))
        for group in _runners[key].groups:
            if all(group.gone(door) for door in group.doors):
                say(f"Pool {group.pool.name} has ended. Its results can be fetched, and `gpupool up` brings it back.")
    return _runners[key]


def _remember(engine: Engine, inventory: Inventory) -> None:
    """Keep the registry up to date with a project that has moved, or a stack that a colleague made."""
    entry = registered(inventory.id)
    if not (entry and (entry.folder / "Pulumi.yaml").is_file()):
        register(inventory.id, engine.project.folder, engine.stack)
    remember(inventory.id, storage=inventory.storage, places=Accounts.of(inventory).places)


def _runner_by_id(stack_id: str) -> Runner:
    held = known.find_state(stack_id)
    if held and (inventory := held.state.inventory):
        return Runner(inventory, Accounts.of(inventory))
    return known.find_remains(stack_id).runner()


def earlier_runners(stack: str, local: bool = False) -> Iterator[Runner]:
    """For the buckets that plain `pulumi destroy` has left of stacks of this name, the latest first."""
    for engine in engines_for(stack, local):
        state = engine.state()
        for stack_id in reversed(known.earlier_ids(engine.project.folder, engine.stack)):
            if stack_id != (state and state.id) and (runner := known.find_remains(stack_id).runner()).inventory.storage:
                yield runner


def engines_for(stack: Any, local: bool = False) -> list[Engine]:
    """Where a stack may be: in gpupool's project for this folder, or in the user's own program."""
    if hasattr(stack, "engine"):
        return [stack.engine]
    reference = Reference.of(stack)
    if (local or rehearsing()) and not reference.rehearsal:
        from gpupool.stack.stack import Stack

        reference = Stack(stack, local=True).reference
    projects = [find_project(reference.name, reference.start), *projects_to_read(reference.start)]
    return [Engine(project, reference.name) for project in dict.fromkeys(projects)]


def default_stack() -> str | None:
    """`GPUPOOL_STACK`, or else the project's selected Pulumi stack."""
    selected = (project.selected_stack() for project in projects_to_read(Path.cwd()))
    return os.environ.get("GPUPOOL_STACK") or next(filter(None, selected), None)


def find_runner(stack: Any, local: bool = False, fresh: bool = False) -> Runner:
    if isinstance(stack, Runner):
        return stack
    if not (stack := stack or default_stack()):
        raise NotUp("No stack is named. Name one, set GPUPOOL_STACK, or start one with `gpupool up STACK`.")
    if known.is_id(stack) and not Reference.of(stack).definition:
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
    raise failures[0]


def attach(stack: Any = None, local: bool = False) -> Runner:
    """A runner on a stack that is up. Leaving its `with` block leaves the stack up."""
    return find_runner(stack, local, fresh=True)


def attach_for_results(stack: str | None, local: bool, job: str | None = None) -> Runner:
    """Like `attach`, but if the stack is gone or lacks the job, an earlier one of its name may have left it."""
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
    search = runner.directory.search(job)
    return job in search.found or bool(search.problems)
