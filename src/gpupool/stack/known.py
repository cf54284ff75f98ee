"""Finds a stack by its id, from any folder, wherever its project has gone."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpupool.catalog.kinds import CLOUDS
from gpupool.clouds.registry import entries, registered
from gpupool.errors import CouldNotLook, GpuPoolError, SpecError
from gpupool.stack.engine.driver import Engine
from gpupool.stack.engine.project import PulumiProject, folder_served_by, stand_in_project
from gpupool.stack.engine.state import State
from gpupool.util.home import home

if TYPE_CHECKING:
    from gpupool.stack.tagged import TaggedStack


@dataclass
class ManagedStack:
    """A stack that Pulumi still manages: its state has its resources."""

    engine: Engine
    state: State


def is_id(text: object) -> bool:
    """Whether it has the form of a stack's id."""
    return isinstance(text, str) and bool(re.fullmatch("[0-9a-f]{12}", text))


def _held_by(engine: Engine, stack_id: str) -> ManagedStack | None:
    try:
        state = engine.state(secrets=True)
    except GpuPoolError as error:
        raise CouldNotLook(f"The state of {engine.stack} in {engine.project.folder} cannot be read. {error}") from None
    return ManagedStack(engine, state) if state and state.id == stack_id else None


def find_state(stack_id: str) -> ManagedStack | None:
    """The state that holds a stack. Raises CouldNotLook if it may be in a backend that only its lost project names."""
    entry = registered(stack_id)
    has_project = entry and (entry.folder / "Pulumi.yaml").is_file()
    if entry and has_project:
        held = _held_by(Engine(PulumiProject(entry.folder), entry.stack), stack_id)
        if held:
            return held
    # In gpupool's own backend a stack can be read without its project, and without the registry.
    paths = [*home("state").glob(f".pulumi/stacks/*/{entry.stack if entry else '*'}.json")]
    for path in paths:
        if stack_id.encode() in path.read_bytes():
            held = _held_by(Engine(stand_in_project(path.parent.name), path.stem), stack_id)
            if held:
                return held
    if entry and not has_project and not paths:
        raise CouldNotLook(f"The project of {entry.stack} is no longer in {entry.folder}. Run this where it is now.")
    return None


def find_tagged(stack_id: str) -> TaggedStack:
    """What the clouds hold of a stack. Unless the registry says where it was, it is searched for everywhere."""
    from gpupool.stack.tagged import TaggedStack, scan_clouds

    entry = registered(stack_id)
    if entry and entry.places is not None:
        return TaggedStack.of(entry)
    scan = scan_clouds()
    if found := next((each for each in scan.stacks if each.id == stack_id), None):
        return found
    if entry and len(scan.unused) == len(CLOUDS):
        return TaggedStack(stack_id, [])
    scan.require_complete()
    if not entry:
        raise SpecError(f"There is no stack with the id {stack_id}. {describe_known()}")
    return TaggedStack(stack_id, [])


def describe_known() -> str:
    """A list of the stacks that this user has made and not taken down."""
    lines = [f"\n  {entry.stack} ({entry.id}) of {folder_served_by(entry.folder)}" for entry in entries()]
    if not lines:
        return "This machine knows of no stack. `gpupool stacks --cloud` asks the clouds."
    return "These are known, and a command takes a stack's id from any folder:" + "".join(lines)


def earlier_ids(folder: Path, stack: str) -> list[str]:
    """The stacks that have had this name in this project and were not taken down with `down`, the latest last."""
    return [entry.id for entry in entries() if entry.stack == stack and entry.folder == folder]
