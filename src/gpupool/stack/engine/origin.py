"""The folder that a project under gpupool's home is for, and how that folder is known again after a move."""

from __future__ import annotations

import hashlib
import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

from gpupool.util.files import read_json
from gpupool.util.home import write_private

log = logging.getLogger(__name__)


def definition_digest(definition: Path) -> str:
    """Return the SHA-256 of a definition's file."""
    return hashlib.sha256(definition.read_bytes()).hexdigest()


def _inode(folder: Path) -> list[int] | None:
    try:
        status = folder.stat()
    except OSError as error:
        log.debug("%s has no inode to know it by: %s", folder, error)
        return None
    return [status.st_dev, status.st_ino]


@dataclass(frozen=True)
class Origin:
    """A folder that has stacks and no Pulumi.yaml. gpupool writes nothing into it."""

    FILE: ClassVar[str] = "origin.json"

    path: str
    inode: list[int] | None
    definitions: dict[str, str]
    """The digest of each stack's definition, as it was last applied."""

    @classmethod
    def of(cls, folder: Path, definitions: dict[str, str] | None = None) -> Origin:
        """Describe a folder as it is now."""
        return cls(str(folder), _inode(folder), definitions or {})

    @classmethod
    def read(cls, project_folder: Path) -> Origin | None:
        """Read a project's origin, if it has one."""
        stored = read_json(project_folder / cls.FILE)
        return cls(stored["path"], stored["inode"], stored["definitions"]) if stored else None

    def write(self, project_folder: Path) -> None:
        """Store this as a project's origin."""
        write_private(project_folder / self.FILE, json.dumps({"format": 1, **asdict(self)}))

    def has_moved_to(self, folder: Path, stack: str, definition: Path | None) -> bool:
        """Whether `folder` is this one in a new place.

        A rename keeps the inode. A move to another disk leaves nothing behind, and keeps the definition.
        """
        if str(folder) == self.path:
            return False
        # A new folder can get the inode of one that was deleted.
        if _inode(folder) == self.inode and (definition or stack not in self.definitions):
            return True
        is_same = definition is not None and definition_digest(definition) == self.definitions.get(stack)
        return is_same and not Path(self.path).exists()
