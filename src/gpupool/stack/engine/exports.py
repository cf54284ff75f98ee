"""Keeps a copy of what `pulumi stack export` gave, for as long as the state's own file is the same.

The engine takes several times as long to start and to decrypt as a short command takes in all. The file is read anew
each time, so no change is missed, whoever made it.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from gpupool.stack.engine import backend
from gpupool.stack.engine.project import PulumiProject
from gpupool.stack.engine.state import State
from gpupool.util.files import digest_of, read_cache, write_whole
from gpupool.util.home import home
from gpupool.util.log import ignoring


class ExportCache:
    """The copies of one stack's state: one with its secrets in the clear, and one without."""

    def __init__(self, project: PulumiProject, stack: str, env: Mapping[str, str]) -> None:
        self._project = project
        self._stack = stack
        self._env = env

    def stamp(self, secrets: bool) -> str | None:
        """A digest of all that an export depends on. None if that is not on this disk, so no copy can be trusted."""
        root = backend.file_backend(self._project, self._env)
        sources = backend.state_files(root, self._project, self._stack) if root else []
        if not sources:
            return None
        if secrets:
            # Secrets are written in the clear only on a disk that has their passphrase anyway.
            if "PULUMI_CONFIG_PASSPHRASE" in self._env:
                return None
            sources.append(self._project.folder / self._env["PULUMI_CONFIG_PASSPHRASE_FILE"])
        with ignoring("reading a state's own files, whose faults are for the engine to tell", OSError):
            return digest_of([hashlib.sha256(path.read_bytes()).hexdigest() for path in sources])
        return None

    def load(self, stamp: str, secrets: bool) -> State | None:
        """The copy, if it was made under this stamp."""
        stored = read_cache(self._path(secrets), dict[str, object]())
        match stored:
            case {"stamp": str(made_under), "deployment": dict(deployment), "version": int(version)}:
                return State(deployment, version) if made_under == stamp else None
        return None

    def keep(self, state: State, stamp: str, secrets: bool) -> None:
        """Store what an export has given. `stamp` is from before it began."""
        if self.stamp(secrets) != stamp or (secrets and not state.has_passphrase):
            return
        stored = {"stamp": stamp, "deployment": state.deployment, "version": state.version}
        with ignoring("keeping a copy of a state", OSError):
            write_whole(self._path(secrets), [json.dumps(stored).encode()])

    def clear(self) -> None:
        """Remove the copies, so that no key outlasts its stack."""
        for secrets in (False, True):
            self._path(secrets).unlink(missing_ok=True)

    def _path(self, secrets: bool) -> Path:
        return home("exports") / digest_of([str(self._project.folder), self._stack, secrets])
