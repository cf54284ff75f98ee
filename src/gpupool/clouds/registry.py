"""The stacks that this user has made, in gpupool's home: where each one's project is, and where its results are.

An entry outlives a plain `pulumi destroy`, which leaves the bucket. Only `down` and `sweep` remove it.
"""

from __future__ import annotations

import json
import time
from pathlib import Path

from gpupool.clouds.project_file import read_project_file
from gpupool.errors import ProvisionError
from gpupool.home import home, write_private
from gpupool.inventory import Storage, Stored
from gpupool.node.files import read_json


class Receipt(Stored):
    """How long a node is known to have run."""

    seconds: float
    usd_per_hour: float | None


class Entry(Stored):
    """What is known of one stack without its state."""

    format: int = 1
    id: str
    stack: str
    folder: Path
    """Where its Pulumi project was last seen."""
    made: float = 0
    storage: dict[str, Storage] = {}
    places: list[tuple[str, str | None]] | None = None
    """Each cloud with a region, or on GCP a project. Release 0.1.0 did not record them."""
    receipts: dict[str, Receipt] = {}
    """For the nodes that `status` has seen, by NODE.START."""


def project_of(folder: str | Path) -> Path | None:
    return next((each for each in (Path(folder), *Path(folder).parents) if (each / "Pulumi.yaml").is_file()), None)


def registered(stack_id: str) -> Entry | None:
    fields = read_json(home("known") / stack_id) if stack_id.isalnum() else None
    return Entry.model_validate({**fields, "id": stack_id}) if fields else None


def entries() -> list[Entry]:
    found = filter(None, (registered(path.name) for path in home("known").iterdir()))
    return sorted(found, key=lambda entry: entry.made)


def _write(entry: Entry) -> None:
    if entry != registered(entry.id):
        write_private(home("known") / entry.id, json.dumps(entry.model_dump(), default=str))


def register(stack_id: str, folder: str | Path, stack: str) -> None:
    entry = registered(stack_id) or Entry(id=stack_id, stack=stack, folder=Path(folder), made=time.time())
    _write(entry.model_copy(update={"folder": project_of(folder) or Path(folder), "stack": stack}))


def remember(stack_id: str, **fields: object) -> None:
    """Set some fields of a stack's entry, if it has one."""
    if entry := registered(stack_id):
        _write(Entry.model_validate({**entry.model_dump(), **fields}))


def unregister(stack_id: str) -> None:
    (home("known") / stack_id).unlink(missing_ok=True)


def move_stacks(old: Path, new: Path) -> None:
    for entry in entries():
        if entry.folder.resolve() == old.resolve():
            register(entry.id, new, entry.stack)


def check_folder(stack_id: str, folder: str | Path) -> None:
    """A copy of a project has its name, and so its stacks. A project that has moved is no copy."""
    entry, here = registered(stack_id), project_of(folder)
    if not (entry and here and (entry.folder / "Pulumi.yaml").is_file()):
        return
    if not entry.folder.samefile(here) and read_project_file(entry.folder).name == read_project_file(here).name:
        raise ProvisionError(
            f"The stack {entry.stack} belongs to {entry.folder}, whose project has the same name as this one. "
            f"Work from there, or change `name` in {here / 'Pulumi.yaml'}."
        )
