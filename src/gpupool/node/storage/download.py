"""Copies files from a store to this machine. Each arrives whole or not at all, with its mode and time."""

from __future__ import annotations

import io
import os
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gpupool.node.storage.bulk import Batches, Progress, patiently
from gpupool.node.storage.pieces import has_pieces
from gpupool.node.storage.snapshots import content_digest
from gpupool.node.storage.store import Store
from gpupool.protocol.stored import Listing, Span, StoredFile, piece_digest
from gpupool.protocol.transfer import keep_status
from gpupool.protocol.tree import apply_layout, is_log, stamp_of
from gpupool.protocol.wire import CHUNK
from gpupool.util.files import DRAFT, flush, inside
from gpupool.util.log import ignoring

GONE = "changed or went while it was copied"
DAMAGED = "is damaged in the store"


class _Draft:
    """One file on its way, whose spans arrive in any order."""

    def __init__(self, name: str, path: Path, file: StoredFile, spans: int) -> None:
        self.name = name
        self.target = path
        self.file = file
        self.path = path.with_name(f"{DRAFT}{os.urandom(6).hex()}")
        self.problem: str | None = None
        self._spans_left = spans
        self._lock = threading.Lock()

    def write(self, offset: int, data: bytes) -> None:
        """Put bytes in their place."""
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)

    def count_span(self) -> bool:
        """Count a span as dealt with. Returns whether it was the last."""
        with self._lock:
            self._spans_left -= 1
            return self._spans_left <= 0


class Download:
    """One copy of some files into `folder`.

    `durable` files are on the disk when they get their names. `pauses` are the seconds between further tries, after a
    store has failed. `on_arrival` is told of each file, from any thread.
    """

    def __init__(
        self,
        store: Store,
        folder: Path,
        progress: Progress,
        durable: bool = False,
        pauses: Sequence[int] = (),
        on_arrival: Callable[[str], None] = lambda name: None,
    ) -> None:
        self._store = store
        self._folder = folder
        self._progress = progress
        self._durable = durable
        self._pauses = pauses
        self._on_arrival = on_arrival
        self._drafts: set[_Draft] = set()
        self._missing: dict[str, str] = {}

    def run(self, files: Mapping[str, StoredFile]) -> dict[str, str]:
        """Copy the files. Returns those that did not arrive, each with the reason."""
        self._progress.total += sum(file.size for file in files.values())
        for parent in {inside(self._folder, name).parent for name in files}:
            parent.mkdir(parents=True, exist_ok=True)
        try:
            with Batches[tuple[_Draft, int, Span]](self._store, self._fetch, self._progress) as batches:
                for name, file in files.items():
                    spans = list(file.spans())
                    draft = _Draft(name, self._folder / name, file, len(spans))
                    self._drafts.add(draft)
                    if not spans:
                        draft.write(0, b"")
                        self._finish(draft)
                    for offset, span in spans:
                        batches.add((draft, offset, span), span.size)
        finally:
            for draft in self._drafts:
                draft.path.unlink(missing_ok=True)
        return self._missing

    def _fetch(self, items: list[tuple[_Draft, int, Span]]) -> None:
        for (draft, offset, span), data in zip(items, self._get([span for _, _, span in items]), strict=True):
            if data is not None and _is_damaged(draft.file, span, data):
                # Perhaps only on the way.
                (data,) = self._get([span])
                if data is not None and _is_damaged(draft.file, span, data):
                    draft.problem = DAMAGED
            if data is None:
                draft.problem = GONE
            elif not draft.problem:
                draft.write(offset, data)
            if draft.count_span():
                self._finish(draft)

    def _get(self, spans: list[Span]) -> Sequence[bytes | None]:
        return patiently(lambda: self._store.get(spans), self._pauses, self._progress)

    def _finish(self, draft: _Draft) -> None:
        if draft.problem:
            self._missing[draft.name] = draft.problem
            return
        was_extended = is_log(draft.name) and _extend(draft.target, draft.path)
        with io.FileIO(draft.target if was_extended else draft.path) as file:
            keep_status(file.fileno(), draft.file.mode, draft.file.modified)
            if self._durable:
                os.fsync(file.fileno())
        if was_extended:
            draft.path.unlink()
        else:
            os.replace(draft.path, draft.target)
        self._drafts.discard(draft)
        self._on_arrival(draft.name)


def _is_damaged(file: StoredFile, span: Span, data: bytes) -> bool:
    return file.pieces is not None and content_digest(data) != piece_digest(span.key)


def _extend(log: Path, newer: Path) -> bool:
    """Append to a log what its newer version has more, if that starts with it. So a reader that has it open goes on."""
    if log.is_symlink() or not log.is_file() or log.stat().st_nlink > 1 or not os.access(log, os.W_OK):
        return False
    with log.open("r+b") as old, newer.open("rb") as new:
        while chunk := old.read(CHUNK):
            if new.read(len(chunk)) != chunk:
                return False
        shutil.copyfileobj(new, old)
    return True


def is_copy_of(path: Path, file: StoredFile) -> bool:
    """Whether a file here has the size and time of a stored one, and its content too where the store has digests."""
    with ignoring("comparing a file with its stored copy", OSError):
        if path.is_file() and stamp_of(path.stat()) == (file.size, file.modified):
            return file.pieces is None or has_pieces(path, file.pieces)
    return False


def copy_listing(store: Store, listing: Listing, folder: Path, progress: Progress) -> dict[str, str]:
    """Put a whole listing on this disk, except what an earlier copy has brought. Returns what is missing, and why."""
    lacking = {name: file for name, file in listing.files.items() if not is_copy_of(inside(folder, name), file)}
    missing = Download(store, folder, progress, durable=True).run(lacking)
    folder.mkdir(parents=True, exist_ok=True)
    apply_layout(folder, listing.layout)
    flush({folder, *(folder / name for name in listing.folders), *((folder / name).parent for name in lacking)})
    return listing.missing | missing


def read_file(store: Store, file: StoredFile, start: int = 0) -> bytes | None:
    """A small file's bytes from `start` on. None if it has changed or gone."""
    spans = []
    for offset, span in file.spans():
        skipped = max(start - offset, 0)
        if skipped < span.size:
            spans.append(Span(span.key, span.offset + skipped, span.size - skipped, span.version))
    content = b""
    for span in spans:
        (data,) = store.get([span])
        if data is None:
            return None
        content += data
    return content


def read_object(store: Store, key: str) -> bytes | None:
    """A small object's bytes. None if there is none."""
    file = store.list(key).files.get(key)
    return read_file(store, file) if file else None
