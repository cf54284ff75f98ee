"""The stacks that this user has made, in gpupool's home: where each one's project is, and where its results are.

An entry outlives a plain `pulumi destroy`, which leaves the bucket. Only `down` and `sweep` remove it.
"""

from __future__ import annotations

import logging
import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpupool.clouds.location import Scope
from gpupool.clouds.project_file import read_project_file
from gpupool.errors import ProvisionError
from gpupool.protocol.codec import decode, to_json
from gpupool.protocol.inventory import Storage
from gpupool.util.files import read_json
from gpupool.util.home import home, write_private

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Receipt:
    """How long a node is known to have run."""

    seconds: float
    usd_per_hour: float | None


@dataclass(kw_only=True)
class RegisteredStack:
    """What is known of one stack without its state."""

    format: int = 1
    id: str
    stack: str
    folder: Path
    """Where its Pulumi project was last seen."""
    made: float = 0
    storage: dict[str, Storage] = field(default_factory=dict)
    places: list[tuple[str, str | None]] | None = None
    """Its scopes, as they are stored. None is unknown: release 0.1.0 did not record them."""
    receipts: dict[str, Receipt] = field(default_factory=dict)
    """For the nodes that `status` has seen, by NODE.START."""

    @property
    def scopes(self) -> list[Scope]:
        """Where in the clouds it is known to be."""
        return [Scope(*pair) for pair in self.places or []]


def project_of(folder: str | Path) -> Path | None:
    """The nearest folder, from this one upwards, that has a Pulumi.yaml."""
    for each in (Path(folder), *Path(folder).parents):
        if (each / "Pulumi.yaml").is_file():
            return each
    return None


def registered(stack_id: str) -> RegisteredStack | None:
    """What is known of the stack with this id, if anything."""
    fields = read_json(home("known") / stack_id) if stack_id.isalnum() else None
    return decode(RegisteredStack, {**fields, "id": stack_id}) if fields else None


def entries() -> list[RegisteredStack]:
    """Every registered stack, the oldest first."""
    found = filter(None, (registered(path.name) for path in home("known").iterdir()))
    return sorted(found, key=lambda entry: entry.made)


def _write(entry: RegisteredStack) -> None:
    if entry != registered(entry.id):
        write_private(home("known") / entry.id, to_json(entry))


def register(stack_id: str, folder: str | Path, stack: str) -> None:
    """Record a stack's name, and the project that `folder` lies in."""
    entry = registered(stack_id) or RegisteredStack(id=stack_id, stack=stack, folder=Path(folder), made=time.time())
    _write(replace(entry, folder=project_of(folder) or Path(folder), stack=stack))


def remember_places(stack_id: str, storage: dict[str, Storage], scopes: list[Scope]) -> None:
    """Record a registered stack's buckets, and where in the clouds it is."""
    if entry := registered(stack_id):
        _write(replace(entry, storage=storage, places=list(scopes)))


def remember_receipts(stack_id: str, receipts: dict[str, Receipt]) -> None:
    """Record how long a registered stack's nodes are known to have run."""
    if entry := registered(stack_id):
        _write(replace(entry, receipts=receipts))


def unregister(stack_id: str) -> None:
    """Forget a stack of which nothing is left."""
    log.info("Forgetting the stack %s", stack_id)
    (home("known") / stack_id).unlink(missing_ok=True)
    # The keys that `gpupool ssh-config` has written.
    shutil.rmtree(home() / "ssh" / stack_id, ignore_errors=True)


def move_stacks(old: Path, new: Path) -> None:
    """Record that the stacks of one project folder are now those of another."""
    for entry in entries():
        if entry.folder.resolve() == old.resolve():
            register(entry.id, new, entry.stack)


def check_folder(stack_id: str, folder: str | Path) -> None:
    """Refuse to work on a stack from a copy of its project, which has the same name. A moved project is no copy."""
    entry = registered(stack_id)
    here = project_of(folder)
    if not (entry and here and (entry.folder / "Pulumi.yaml").is_file()):
        return
    if not entry.folder.samefile(here) and read_project_file(entry.folder).name == read_project_file(here).name:
        raise ProvisionError(
            f"The stack {entry.stack} belongs to {entry.folder}, whose project has the same name as this one. "
            f"Work from there, or change `name` in {here / 'Pulumi.yaml'}."
        )
