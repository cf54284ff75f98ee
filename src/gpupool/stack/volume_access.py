"""Opens a stack's volumes from this machine. A bucket or a local folder needs no node, so the stack may be down."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from gpupool.catalog.kinds import kind_of
from gpupool.errors import GpuPoolError, SpecError
from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.store import Store
from gpupool.protocol.inventory import Volume
from gpupool.protocol.stored import Place
from gpupool.runner.data.places import (
    folder_of,
    keeper_of,
    named_volume,
    open_bucket_store,
    open_on,
)
from gpupool.runner.data.volume_files import VolumeFiles
from gpupool.runner.data_notation import NamedSource, parse_source
from gpupool.runner.jobs.sources import bucket_errors
from gpupool.stack import volumes
from gpupool.stack.accounts import Accounts
from gpupool.stack.attachment import NotUp, attach
from gpupool.stack.stack import Stack


class VolumeAccess:
    """The volumes of the stack that a command names. A `path` is VOLUME or VOLUME/PATH."""

    def __init__(self, stack: str, local: bool) -> None:
        self._name = stack
        self._local = local
        self._stack = Stack(stack, local=local)

    @functools.cached_property
    def volumes(self) -> dict[str, Volume]:
        """By name."""
        return volumes.volumes_of(self._stack)

    def _find(self, path: str) -> tuple[NamedSource, Volume]:
        source = parse_source(f"volume:{path.removeprefix('volume:')}")
        return source, named_volume(self.volumes, source.root)

    def url_of(self, path: str) -> str:
        """Where a path's volume lies."""
        volume = self._find(path)[1]
        return volume.url if Place(volume.url).scheme else folder_of(volume)

    @contextlib.contextmanager
    def open(self, path: str, for_writing: bool = False) -> Iterator[VolumeFiles]:
        """The files at a path. `for_writing` makes gpupool's own bucket if there is none yet."""
        source, volume = self._find(path)
        if for_writing:
            volume = volumes.ensure_bucket(self._stack, volume)
        try:
            with bucket_errors(f"The volume {source.root}"):
                yield VolumeFiles(self._store(source.root, volume), volume.url, source.name, path)
        except OSError as error:
            raise GpuPoolError(f"Cannot use {error.filename or path}: {error.strerror}. Mend that.") from None

    def _store(self, name: str, volume: Volume) -> Store:
        place = Place(volume.url, volume.region)
        if place.scheme:
            if volume.kept_on and not volumes.has_bucket(self._stack, volume):
                raise SpecError(f"The volume {name} is empty. A job or `gpupool volume put` fills it.")
            return open_bucket_store(place, Accounts("", []))
        pools = self._stack.spec.pools.values() if self._stack.has_definition else ()
        is_here = bool(pools) and all(kind_of(pool.cloud).is_local for pool in pools)
        if is_here or (volume.kept_on and kind_of(volume.kept_on).is_local):
            return FolderStore(Path(folder_of(volume)).expanduser())
        try:
            runner = attach(self._name, self._local)
        except NotUp as error:
            raise NotUp(f"The volume {name} is on the stack's hosts, which only its agents reach. {error}") from None
        agent = keeper_of(runner.groups, volume) if volume.kept_on else runner.agent()
        return open_on(agent, Place(folder_of(volume)))

    def remove_bucket_if_empty(self, path: str) -> bool:
        """Delete gpupool's own bucket, if it holds no volume and the stack is down. Returns whether it did."""
        return volumes.remove_bucket_if_empty(self._stack, self._find(path)[1])
