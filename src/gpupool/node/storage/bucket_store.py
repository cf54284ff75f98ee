"""A folder in a bucket as a store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gpupool.node.storage.store import NewObject
from gpupool.protocol.stored import MOST_FILES, Listing, Span, StoredFile
from gpupool.protocol.transfer import Changed
from gpupool.protocol.tree import parents_of
from gpupool.util.log import ignoring

if TYPE_CHECKING:
    from gpupool.node.storage.bucket import Bucket


class BucketStore:
    """The objects of a bucket whose keys start with `prefix`, which is empty or ends in a slash."""

    batch = 1
    at_once = 64

    def __init__(self, bucket: Bucket, prefix: str = "") -> None:
        self._bucket = bucket
        self._prefix = prefix

    def list(self, name: str, most: int = MOST_FILES) -> Listing:
        listing = Listing()
        for key, file in self._files(f"{name}/" if name else ""):
            if {"", ".", ".."} & set(key.split("/")):
                if file.size:
                    listing.missing[key] = "has a name that no file can have"
            else:
                listing.files[key] = file
            if len(listing.files) > most:
                break
        if name and listing.is_empty:
            # Keys come in order, so the object of that very name would be the first.
            key, first = next(self._files(name), ("", None))
            return Listing({key: first}) if first and key == name else listing
        _drop_folder_markers(listing)
        return listing

    def _files(self, start: str) -> Iterator[tuple[str, StoredFile]]:
        for each in self._bucket.objects(self._prefix + start):
            key = start + each.key
            yield key, StoredFile(each.size, 0o644, each.modified, each.version, key)

    def get(self, spans: Sequence[Span]) -> Sequence[bytes | None]:
        return [self._bucket.read(self._prefix + span.key, span.offset, span.size, span.version) for span in spans]

    def put(self, objects: Sequence[NewObject]) -> dict[str, str]:
        versions = {}
        for new in objects:

            def check(new: NewObject = new) -> None:
                if not new.is_whole():
                    raise Changed

            with ignoring(f"uploading {new.key!r}", Changed):
                versions[new.key] = self._bucket.put(self._prefix + new.key, new.file, check)
        return versions

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._bucket.delete(self._prefix + key)


def _drop_folder_markers(listing: Listing) -> None:
    """Leave out the objects that have a folder's name. Consoles and pyarrow make an empty one for each folder."""
    for key in parents_of(listing.files) & listing.files.keys():
        if listing.files.pop(key).size:
            listing.missing[key] = "has the name of a folder"
