"""A store that is reached through a node's agent: both ends of that conversation."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.store import NewObject, Store
from gpupool.protocol.stored import (
    MOST_FILES,
    DeleteStored,
    GetStored,
    Listing,
    ListStored,
    Place,
    PutStored,
    Span,
    SpansRead,
    Versions,
)
from gpupool.protocol.transfer import put_in_place, receive_files, send_file
from gpupool.protocol.wire import Empty, Link, Message
from gpupool.util.files import inside

T = TypeVar("T")
StoreRequest = ListStored | GetStored | PutStored | DeleteStored


class Talk(Protocol):
    """Holds a conversation with an agent, perhaps more than once."""

    def __call__(self, dialogue: Callable[[Link], T], /) -> T: ...


class RemoteStore:
    """The store at `place`, as the agent behind `talk` sees it."""

    batch = 256
    at_once = 4

    def __init__(self, place: Place, talk: Talk) -> None:
        self._place = place
        self._talk = talk

    def list(self, name: str, most: int = MOST_FILES) -> Listing:
        return self._talk(lambda link: link.ask(ListStored(self._place, name, most)))

    def get(self, spans: Sequence[Span]) -> Sequence[bytes | None]:
        read = self._talk(lambda link: link.ask(GetStored(self._place, [*spans])))
        body = io.BytesIO(read.body)
        return [body.read(span.size) if found else None for span, found in zip(spans, read.found, strict=True)]

    def put(self, objects: Sequence[NewObject]) -> dict[str, str]:
        def dialogue(link: Link) -> dict[str, str]:
            link.send(PutStored(self._place))
            for new in objects:
                send_file(link, new.key, new.file, new.mode, new.modified, new.is_whole)
            link.send(Empty())
            return link.receive(Versions).by_key

        return self._talk(dialogue)

    def delete(self, keys: Sequence[str]) -> None:
        self._talk(lambda link: link.ask(DeleteStored(self._place, [*keys])))


def serve_store(link: Link, request: StoreRequest, store: Store) -> Message:
    """Do to `store` what a `RemoteStore` asks."""
    match request:
        case ListStored(_, name, most):
            return store.list(name, most)
        case GetStored(_, spans):
            read = store.get(spans)
            return SpansRead([data is not None for data in read], b"".join(filter(None, read)))
        case PutStored():
            return Versions(_receive(link, store))
        case DeleteStored(_, keys):
            store.delete(keys)
    return Empty()


def _receive(link: Link, store: Store) -> dict[str, str]:
    if isinstance(store, FolderStore):
        return store.confirm(_receive_into(link, store.root))
    with tempfile.TemporaryDirectory() as folder:
        versions: dict[str, str] = {}
        for key in _receive_into(link, Path(folder)):
            with Path(folder, key).open("rb") as file:
                versions |= store.put([NewObject(key, file)])
        return versions


def _receive_into(link: Link, folder: Path) -> Sequence[str]:
    keys = []

    def place(draft: Path, key: str) -> None:
        put_in_place(draft, inside(folder, key))
        keys.append(key)

    receive_files(link, folder, durable=True, place=place)
    return keys
