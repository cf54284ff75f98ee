"""Stores files as pieces that are named by their content.

So a piece is sent once, whatever files have it: a rename costs nothing, a log sends only what it has gained, and an
upload that broke off goes on where it was. An earlier version of a file stays whole beside the next.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gpupool.node.storage.bulk import Batches, Progress, delete_all
from gpupool.node.storage.snapshots import content_digest
from gpupool.node.storage.store import NewObject, Store
from gpupool.node.storage.upload import CHANGED, UNREADABLE, LocalFile
from gpupool.protocol.stored import PIECE_BYTES, Piece, StoredFile, piece_digest
from gpupool.protocol.transfer import Changed, is_unchanged
from gpupool.protocol.tree import is_log

# A log gains a short piece with each save. Past this many they are joined.
MOST_SHORT_PIECES = 32


def _matching(file: io.FileIO, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Those of `pieces` that a file starts with."""
    offset = 0
    for key, size in pieces:
        if content_digest(os.pread(file.fileno(), size, offset)) != piece_digest(key):
            return
        offset += size
        yield key, size


def has_pieces(path: Path, pieces: list[Piece]) -> bool:
    """Whether a file starts with all these pieces."""
    with io.FileIO(path) as file:
        return list(_matching(file, pieces)) == pieces


def keys_of(files: Iterable[StoredFile]) -> set[str]:
    """The keys of all the pieces of these files."""
    return {key for file in files for key, _ in file.pieces or ()}


class PieceWriter:
    """Writes pieces into one folder of a store. One thread at a time may use it."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._held: dict[str, str] = {}
        """The key of each piece that the store is known to have, by its digest."""

    def know_of(self, keys: Iterable[str]) -> None:
        """Take note of pieces that the store has already, in any folder."""
        self._held |= {piece_digest(key): key for key in keys}

    def write(
        self, files: Mapping[str, LocalFile], before: Mapping[str, StoredFile], progress: Progress
    ) -> tuple[dict[str, StoredFile], dict[str, str]]:
        """Store the files whose versions differ from those `before`.

        Returns them, and those that were no longer as listed, each with the reason.
        """
        changed = {
            name: file for name, file in files.items() if name not in before or before[name].version != file.version
        }
        written: dict[str, StoredFile] = {}
        missing: dict[str, str] = {}
        queued: set[str] = set()
        progress.total += sum(file.signed[0] for file in changed.values())

        def store_piece(data: bytes) -> Piece:
            digest = content_digest(data)
            key = self._held.get(digest) or f"{self._folder}/{digest}"
            if digest in self._held or digest in queued:
                progress.check()
                progress.add(len(data))
            else:
                queued.add(digest)
                batches.add(NewObject(key, io.BytesIO(data)), len(data))
            return key, len(data)

        with Batches[NewObject](self._store, self._put, progress) as batches:
            for name, local in changed.items():
                try:
                    file = io.FileIO(local.path)
                except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
                    missing[name] = UNREADABLE if isinstance(error, PermissionError) else CHANGED
                    continue
                with file:
                    try:
                        pieces = _kept_of_log(file, before.get(name)) if is_log(name) else []
                        progress.add(start := sum(size for _, size in pieces))
                        pieces += map(store_piece, _read(name, file, local, start))
                    except Changed:
                        missing[name] = CHANGED
                        continue
                    mode = os.fstat(file.fileno()).st_mode & 0o777
                size = sum(size for _, size in pieces)
                written[name] = StoredFile(size, mode, local.signed[1], local.version, pieces=pieces)
        return written, missing

    def _put(self, objects: list[NewObject]) -> None:
        for key in self._store.put(objects):
            self._held[piece_digest(key)] = key

    def keep_only(self, keys: set[str]) -> None:
        """Delete the other pieces of its own folder."""
        doomed = [key for key in self._held.values() if key not in keys and key.startswith(f"{self._folder}/")]
        for key in doomed:
            del self._held[piece_digest(key)]
        delete_all(self._store, doomed)


def _kept_of_log(file: io.FileIO, before: StoredFile | None) -> list[Piece]:
    """The pieces of a log's last version that its next one can start with."""
    pieces = list(_matching(file, before.pieces or ())) if before else []
    short = [index for index, (_, size) in enumerate(pieces) if size < PIECE_BYTES]
    return pieces[: short[0]] if len(short) > MOST_SHORT_PIECES else pieces


def _read(name: str, file: io.FileIO, local: LocalFile, start: int) -> Iterator[bytes]:
    """A file's bytes from `start` to where it ended when it was listed. Raises Changed if they are no longer those."""
    end = local.signed[0]
    if not is_unchanged(name, file, local.signed):
        raise Changed
    for offset in range(start, end, PIECE_BYTES):
        size = min(PIECE_BYTES, end - offset)
        data = os.pread(file.fileno(), size, offset)
        if len(data) < size or not is_unchanged(name, file, local.signed):
            raise Changed
        yield data
