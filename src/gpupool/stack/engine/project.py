"""The Pulumi project that a folder's stacks belong to."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from gpupool.clouds.project_file import read_project_file, set_toolchain
from gpupool.clouds.registry import move_stacks, project_of
from gpupool.errors import SpecError
from gpupool.stack.engine.origin import Origin, definition_digest
from gpupool.util.files import read_cache
from gpupool.util.home import home, write_private
from gpupool.util.names import label
from gpupool.util.terminal import say_once

log = logging.getLogger(__name__)

STARTER = Path(__file__).parents[2] / "starter"
TEMPORARY = "tmp-"
REHEARSAL = ".local"
_PROJECT_FILE = """\
name: {name}
description: GPU pools, declared in stacks/
runtime:
  name: python
  options:
    # Else the engine takes up a uv.lock or poetry.lock in any folder above, and syncs that environment.
    toolchain: pip
main: stacks/
options:
  # Nodes end themselves, so the state is checked against the cloud first.
  refresh: always
"""


class _WorkspaceSettings(TypedDict, total=False):
    """The engine's record of the selected stack. Newer engines keep one for each backend."""

    stack: str
    stacks: dict[str, str]


@dataclass(frozen=True)
class PulumiProject:
    """A Pulumi project: a folder that has a Pulumi.yaml."""

    folder: Path

    @property
    def name(self) -> str:
        """The name in its Pulumi.yaml."""
        return read_project_file(self.folder).name

    @property
    def backend(self) -> str | None:
        """The URL of the backend that its Pulumi.yaml names, if any."""
        return read_project_file(self.folder).backend or None

    @property
    def is_gpupools(self) -> bool:
        """Whether its program is gpupool's. Any other would lose its resources if it were run with a definition."""
        program = self.folder / "stacks" / "__main__.py"
        if not program.is_file() or b"gpupool" not in program.read_bytes():
            return False
        return read_project_file(self.folder).main.strip("./") == "stacks"

    def pin_toolchain(self) -> None:
        """Add `toolchain: pip` to a project that release 0.1.0 wrote. The engine takes it from no other place."""
        if not self.is_gpupools or read_project_file(self.folder).toolchain:
            return
        path = self.folder / "Pulumi.yaml"
        try:
            set_toolchain(self.folder)
        except OSError as error:
            say_once(f"{path} cannot be written: {error.strerror}. Add `toolchain: pip` to its runtime's options.")
            return
        if not self.folder.is_relative_to(home()):
            say_once(f"Added `toolchain: pip` to {path}, so that Pulumi leaves your uv or Poetry environment alone.")

    def selected_stack(self) -> str | None:
        """Return the selected stack's name, from the engine's own file. Asking the SDK would run the engine."""
        file = os.path.realpath(self.folder / "Pulumi.yaml")
        name = f"{self.name}-{hashlib.sha1(os.fsencode(file)).hexdigest()}-workspace.json"
        settings = read_cache(pulumi_home() / "workspaces" / name, _WorkspaceSettings())
        selected = settings.get("stack") or next(iter(settings.get("stacks", {}).values()), "")
        return selected.rpartition("/")[2] or None


def pulumi_home() -> Path:
    """Return the folder of Pulumi's own settings and plugins."""
    return Path(os.environ.get("PULUMI_HOME") or "~/.pulumi").expanduser()


def _own_folder(key: str) -> Path:
    return home("projects") / hashlib.sha256(os.fsencode(key)).hexdigest()[:16]


def _new_name(stem: str) -> str:
    """Make a project's name. Its ending is random, since projects of one name on one backend share their stacks."""
    cleaned = re.sub(r"[^A-Za-z0-9_.-]+", "-", stem).strip("-.")[:40]
    return f"{cleaned or 'gpupool'}-{secrets.token_hex(4)}"


def _write_project(folder: Path, name: str) -> None:
    (folder / "stacks").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(STARTER / "stacks" / "__main__.py", folder / "stacks" / "__main__.py")
    draft = write_private(folder / f".{secrets.token_hex(4)}", _PROJECT_FILE.format(name=name))
    draft.chmod(0o644)
    try:
        os.link(draft, folder / "Pulumi.yaml")
    except FileExistsError:
        log.debug("Another process has just written the project in %s", folder)
    except OSError as error:
        log.debug("Copying Pulumi.yaml, since %s takes no links: %s", folder, error)
        shutil.copyfile(draft, folder / "Pulumi.yaml")
    draft.unlink()


def _base(start: Path) -> Path:
    return start.parent if start.name == "stacks" else start


def find_project(stack: str, start: Path) -> PulumiProject:
    """Find a stack's project, at or above `start`. A folder that has none gets one under gpupool's home."""
    start = _base(start.resolve())
    if stack.startswith(TEMPORARY):
        return _own_project(_own_folder("temporary"))
    folder = project_of(start)
    if folder and PulumiProject(folder).is_gpupools:
        return PulumiProject(folder)
    # From a subfolder, a stack is found in the folder that made it.
    folders = [start, *start.parents]
    served = next((each for each in folders if _holds(_own_folder(str(each)), stack)), None)
    if not served and (moved := _follow_move(stack, folders)):
        return PulumiProject(moved)
    project = _own_project(_own_folder(str(served or start)))
    if not (project.folder / Origin.FILE).exists():
        Origin.of(served or start).write(project.folder)
    return project


def _holds(own_folder: Path, stack: str) -> bool:
    return (own_folder / f"Pulumi.{stack}.yaml").exists()


def _own_project(folder: Path, name: str | None = None) -> PulumiProject:
    if not (folder / "Pulumi.yaml").exists():
        _write_project(folder, name or _new_name("gpupool"))
    return PulumiProject(folder)


def _follow_move(stack: str, folders: list[Path]) -> Path | None:
    """If one of `folders` has been moved here with this stack, move its project under gpupool's home after it."""
    for own in [each for each in home("projects").iterdir() if _holds(each, stack)]:
        origin = Origin.read(own)
        for folder in folders:
            if origin and origin.has_moved_to(folder, stack, definition_beside(stack.removesuffix(REHEARSAL), folder)):
                new = _own_folder(str(folder))
                if any(new.glob("Pulumi.*.yaml")):
                    return own  # the new place has stacks of its own already
                shutil.rmtree(new, ignore_errors=True)
                own.rename(new)
                move_stacks(own, new)
                Origin.of(folder, origin.definitions).write(new)
                say_once(f"The project in {origin.path} has moved to {folder}, and its stacks with it.")
                return new
    return None


def note_definition(project: PulumiProject, stack: str, definition: Path | None) -> None:
    """Remember a stack's definition, by which its folder is known again after a move to another disk."""
    if not (definition and definition.is_file() and project.folder.is_relative_to(home())):
        return
    if origin := Origin.read(project.folder):
        definitions = {**origin.definitions, stack: definition_digest(definition)}
        Origin.of(Path(origin.path), definitions).write(project.folder)


def folder_served_by(project_folder: Path) -> Path:
    """The user's folder that a project is for. That is the project's own, unless it lies under gpupool's home."""
    origin = Origin.read(project_folder) if project_folder.is_relative_to(home()) else None
    return Path(origin.path) if origin else project_folder


def stand_in_project(name: str) -> PulumiProject:
    """A project of this name, through which its stacks in gpupool's own backend can be read and destroyed."""
    return _own_project(home("stand-ins") / name, name)


def projects_to_read(start: Path) -> list[PulumiProject]:
    """List the projects that exist for a folder. A user's own program counts, since it may hold a GpuCluster."""
    folders = [project_of(start.resolve()), _own_folder(str(_base(start.resolve())))]
    return [PulumiProject(folder) for folder in folders if folder and (folder / "Pulumi.yaml").exists()]


def init(folder: Path) -> list[Path]:
    """Make a folder a gpupool project, and return the files that were missing. Stacks that it has stay its own."""
    folder = folder.resolve()
    written = []
    if (folder / "Pulumi.yaml").exists() and not PulumiProject(folder).is_gpupools:
        name = read_project_file(folder).name
        raise SpecError(f"{folder} holds another Pulumi project, {name!r}. Run `gpupool init` in a subfolder.")
    if not (folder / "Pulumi.yaml").exists():
        for path in [*home("projects").glob("*/Pulumi.*.yaml")]:
            _follow_move(path.name.removeprefix("Pulumi.").removesuffix(".yaml"), [folder])
        for path in _own_folder(str(folder)).glob("Pulumi*.yaml"):
            shutil.move(path, folder / path.name)
        _write_project(folder, _new_name(folder.name))
        move_stacks(_own_folder(str(folder)), folder)
        written += [folder / "Pulumi.yaml", folder / "stacks" / "__main__.py"]
    PulumiProject(folder).pin_toolchain()
    for source in sorted(STARTER.glob("*/*.yaml")):
        target = folder / source.relative_to(STARTER)
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            written.append(Path(shutil.copyfile(source, target)))
    return written


@dataclass(frozen=True)
class Reference:
    """What a user's STACK means: a definition's path, or a name."""

    name: str
    definition: Path | None
    start: Path

    @classmethod
    def of(cls, given: str | os.PathLike[str], local: bool = False) -> Reference:
        """Read a user's STACK. With `local` it means the stack's rehearsal."""
        text = os.fspath(given)
        if text.lower().endswith((".yaml", ".yml")) or os.sep in text:
            path = Path(text).expanduser()
            return cls(stack_name(path.stem, local), path, path.absolute().parent)
        bare = text.removesuffix(REHEARSAL)
        return cls(stack_name(bare, local or bare != text), definition_of(bare, Path.cwd()), Path.cwd())

    @property
    def rehearsal(self) -> bool:
        """Whether it names a rehearsal on this machine."""
        return self.name.endswith(REHEARSAL)


def stack_name(text: str, local: bool) -> str:
    """Turn a text into a name that Pulumi takes for a stack, or with `local` for its rehearsal."""
    name = text if re.fullmatch(r"\w[\w.-]{0,79}", text, re.ASCII) else label(text, 80)
    return name + REHEARSAL if local else name


def definition_of(name: str, start: Path) -> Path | None:
    """Find stacks/NAME.yaml, in `start` or in its project."""
    folders = [start, project_of(start) or start]
    paths = [folder / "stacks" / f"{name}{suffix}" for folder in folders for suffix in (".yaml", ".yml")]
    return next((Path(os.path.relpath(path)) for path in paths if os.path.isfile(path)), None)


def definition_beside(name: str, start: Path) -> Path | None:
    """Find a stack's definition as `definition_of` does, or else in `start` itself."""
    beside = (start / f"{name}{suffix}" for suffix in (".yaml", ".yml"))
    return definition_of(name, start) or next((path for path in beside if os.path.isfile(path)), None)
