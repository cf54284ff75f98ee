"""Finds a stack by its id, from any folder, wherever its project has gone."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from gpupool.clouds.registry import entries, registered
from gpupool.errors import CouldNotLook, GpuPoolError, SpecError
from gpupool.home import home
from gpupool.spec.cluster import CLOUDS
from gpupool.stack.engine import Engine
from gpupool.stack.project import Project, folder_served_by, stand_in_project
from gpupool.stack.remains import Remains, take_census
from gpupool.stack.state import State


@dataclass
class Held:
    """A stack whose state still has its resources."""

    engine: Engine
    state: State


def is_id(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch("[0-9a-f]{12}", text))


def _held_by(engine: Engine, stack_id: str) -> Held | None:
    try:
        state = engine.state(secrets=True)
    except GpuPoolError as error:
        raise CouldNotLook(f"The state of {engine.stack} in {engine.project.folder} cannot be read. {error}") from None
    return Held(engine, state) if state and state.id == stack_id else None


def find_state(stack_id: str) -> Held | None:
    """The state that holds a stack. Raises CouldNotLook if it may be in a backend that only its lost project names."""
    entry = registered(stack_id)
    has_project = entry and (entry.folder / "Pulumi.yaml").is_file()
    if entry and has_project and (held := _held_by(Engine(Project(entry.folder), entry.stack), stack_id)):
        return held
    # In gpupool's own backend a stack can be read without its project, and without the registry.
    paths = [*home("state").glob(f".pulumi/stacks/*/{entry.stack if entry else '*'}.json")]
    for path in paths:
        holds_it = stack_id.encode() in path.read_bytes()
        if holds_it and (held := _held_by(Engine(stand_in_project(path.parent.name), path.stem), stack_id)):
            return held
    if entry and not has_project and not paths:
        raise CouldNotLook(f"The project of {entry.stack} is no longer in {entry.folder}. Run this where it is now.")
    return None


def find_remains(stack_id: str) -> Remains:
    """What the clouds hold of a stack. Unless the registry says where it was, it is searched for everywhere."""
    entry = registered(stack_id)
    if entry and entry.places is not None:
        return Remains.of(entry)
    census = take_census()
    if found := next((each for each in census.stacks if each.id == stack_id), None):
        return found
    if entry and len(census.unused) == len(CLOUDS):
        return Remains(stack_id, [])
    census.require_complete()
    if not entry:
        raise SpecError(f"There is no stack with the id {stack_id}. {describe_known()}")
    return Remains(stack_id, [])


def describe_known() -> str:
    """A list of the stacks that this user has made and not taken down."""
    lines = [f"\n  {entry.stack} ({entry.id}) of {folder_served_by(entry.folder)}" for entry in entries()]
    if not lines:
        return "This machine knows of no stack. `gpupool stacks --cloud` asks the clouds."
    return "These are known, and a command takes a stack's id from any folder:" + "".join(lines)


def earlier_ids(folder: Path, stack: str) -> list[str]:
    """The stacks that have had this name in this project and were not taken down with `down`, the latest last."""
    return [entry.id for entry in entries() if entry.stack == stack and entry.folder == folder]
