"""The stores that a node can reach: its own folders, other nodes' folders, and buckets."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gpupool.node.storage.bucket_settings import keys_in
from gpupool.node.storage.bucket_store import BucketStore
from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.remote_store import RemoteStore
from gpupool.node.storage.store import Store, StoreError
from gpupool.protocol.failures import Refused
from gpupool.protocol.nodes import NodeSettings
from gpupool.protocol.request import JobSecrets
from gpupool.protocol.stored import Place
from gpupool.protocol.wire import Link, LinkLost, LinkPool

if TYPE_CHECKING:
    from gpupool.node.storage.bucket import Bucket

T = TypeVar("T")

# The other node may have to list a large folder, or wait for its disk.
ANSWER_SECONDS = 120


class Stores:
    """Opens a store by its place. `connect` gives a link to the agent of the node that a place is on."""

    def __init__(self, root: Path, settings: Callable[[], NodeSettings], connect: Callable[[Place], Link]) -> None:
        self.connect = connect
        self._root = root
        self._settings = settings
        self._links: dict[tuple[object, ...], LinkPool] = {}
        self._lock = threading.Lock()

    def stack_bucket(self) -> Bucket:
        """The stack's bucket."""
        address = self._settings().storage
        if address is None:
            raise Refused("has no bucket")
        with self._lock:
            return _bucket(address.url, address.region, None)

    def path_of(self, place: Place) -> Path:
        """Where a folder is, on a node that sees it."""
        head = self._settings().head
        root = Path(head.root) if head and place.node == head.name else self._root
        return root / os.path.expanduser(place.url)

    def sees(self, place: Place) -> bool:
        """Whether this node reaches a place with no other node's help."""
        settings = self._settings()
        return place.node in (None, settings.name, settings.head and settings.head.name)

    def open(self, place: Place, secrets: JobSecrets | None = None) -> Store:
        """The store at a place. A bucket that the node's role is not for takes a job's keys, or else the login's."""
        if place.scheme:
            return self._open_bucket(place, place.scheme, secrets)
        if self.sees(place):
            return FolderStore(self.path_of(place))
        return RemoteStore(place, functools.partial(self.talk, place))

    def _open_bucket(self, place: Place, scheme: str, secrets: JobSecrets | None) -> Store:
        url = place.url.rstrip("/") + "/"
        own = self._settings().storage
        if place.by_role and own and url.startswith(own.url):
            return BucketStore(self.stack_bucket(), url.removeprefix(own.url))
        keys = None
        if not place.by_role:
            given = secrets and (keys_in(secrets.job, scheme) or secrets.buckets.get(scheme))
            keys = tuple((given or keys_in(os.environ, scheme)).items())
        with self._lock:
            return BucketStore(_bucket(url, place.region, keys, place.endpoint))

    def talk(self, place: Place, dialogue: Callable[[Link], T]) -> T:
        """Hold a conversation with the node that a place is on. It is repeated once on a new link."""
        links = self._links.setdefault((place.node, place.host, place.port), LinkPool(lambda: self.connect(place)))
        for _ in range(2):
            try:
                with links.conversation() as link:
                    link.stream.settimeout(ANSWER_SECONDS)
                    return dialogue(link)
            except LinkLost as lost:
                cause = lost
            except Refused as refusal:
                raise StoreError(f"node {place.node} {refusal}") from None
        raise StoreError(f"node {place.node} cannot be reached at {place.host}: {cause}")


@functools.lru_cache(32)
def _bucket(
    url: str, region: str | None, keys: tuple[tuple[str, str], ...] | None, endpoint: str | None = None
) -> Bucket:
    """With None for `keys`, by the node's role. Its modules take memory, so only a node that needs them loads them."""
    from gpupool.node.storage.bucket import Bucket

    return Bucket(url, region, None if keys is None else lambda: dict(keys), endpoint)
