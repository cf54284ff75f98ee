"""Which stack a name means, the real one or its rehearsal, and the definition that goes with it."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from gpupool.catalog.kinds import kind_of
from gpupool.compute import rehearsing
from gpupool.errors import SpecError
from gpupool.stack.engine.project import REHEARSAL, Reference

if TYPE_CHECKING:
    from gpupool.spec import ClusterSpec


def is_own_rehearsal(spec: ClusterSpec) -> bool:
    """Whether all of a definition's pools are on this machine, and it has no volume for a rehearsal to spoil."""
    return not spec.volumes and all(kind_of(pool.cloud).is_local for pool in spec.pools.values())


def as_typed(stack: str) -> str:
    """A stack's name as the user gives it to a command."""
    return f"{stack.removesuffix(REHEARSAL)} --local" if stack.endswith(REHEARSAL) else stack


class StackDefinition:
    """A stack's reference and its definition. The definition's file is read once, when it is first needed."""

    def __init__(self, name: str | os.PathLike[str], given: ClusterSpec | None, local: bool) -> None:
        self._given = given
        self.reference = Reference.of(name)
        if (local or rehearsing()) and not self.reference.rehearsal:
            needs_no_other = self.exists and is_own_rehearsal(self._written)
            if not needs_no_other:
                self.reference = Reference.of(name, local=True)

    @property
    def exists(self) -> bool:
        """Whether a definition was given, or has a file."""
        path = self.reference.definition
        return self._given is not None or bool(path and os.path.isfile(path))

    @functools.cached_property
    def _written(self) -> ClusterSpec:
        from gpupool.spec import ClusterSpec

        if isinstance(self._given, ClusterSpec):
            return self._given
        if self._given is not None:
            raise SpecError(f"A stack's definition is a gp.ClusterSpec, not a {type(self._given).__name__}.")
        if self.reference.definition is None:
            name = self.reference.name.removesuffix(REHEARSAL)
            raise SpecError(f"There is no stacks/{name}.yaml. Give a definition's path, or run `gpupool init`.")
        return ClusterSpec.load(self.reference.definition)

    @functools.cached_property
    def spec(self) -> ClusterSpec:
        """The definition to apply: as it was written, or for a rehearsal its shape on this machine."""
        from gpupool.placement import rehearsal_of

        return rehearsal_of(self._written) if self.reference.rehearsal else self._written

    @property
    def stood_in_for(self) -> dict[str, str]:
        """The places of the user's own for which a rehearsal has volumes on this machine, by the volume's name."""
        from gpupool.spec.volumes import AUTO

        if not self.reference.rehearsal:
            return {}
        return {name: place for name, place in self._written.volumes.items() if place != AUTO}
