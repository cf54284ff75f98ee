"""Which folder each stack belongs to, so that none is shared by accident or swept while it lives."""

from __future__ import annotations

import json
from pathlib import Path

from gpupool.clouds.project_file import read_project_file
from gpupool.errors import ProvisionError
from gpupool.home import home, write_private
from gpupool.node.files import read_json


def project_of(folder: str | Path) -> Path | None:
    return next((each for each in (Path(folder), *Path(folder).parents) if (each / "Pulumi.yaml").is_file()), None)


def check_folder(stack_id: str, folder: str | Path) -> None:
    """A copy of a project has its name, and so its stacks. A project that has moved is no copy."""
    known = registered(stack_id)
    first, here = known and Path(known["folder"]), project_of(folder)
    if not (known and first and here and (first / "Pulumi.yaml").is_file()):
        return
    if not first.samefile(here) and read_project_file(first).name == read_project_file(here).name:
        raise ProvisionError(
            f"The stack {known['stack']} belongs to {first}, whose project has the same name as this one. "
            f"Work from there, or change `name` in {here / 'Pulumi.yaml'}."
        )


def register(stack_id: str, folder: str | Path, stack: str) -> None:
    known = {"format": 1, "folder": str(project_of(folder) or folder), "stack": stack}
    write_private(home("known") / stack_id, json.dumps(known))


def unregister(stack_id: str) -> None:
    (home("known") / stack_id).unlink(missing_ok=True)


def move_stacks(old: Path, new: Path) -> None:
    for path in [*home("known").iterdir()]:
        if (known := registered(path.name)) and Path(known["folder"]).resolve() == old.resolve():
            register(path.name, new, known["stack"])


def registered(stack_id: str) -> dict[str, str] | None:
    return read_json(home("known") / stack_id) if stack_id.isalnum() else None
