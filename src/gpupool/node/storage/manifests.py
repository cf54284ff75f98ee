"""What each node has saved of a job. It lies in the job's folder, in the bucket or else on the head:

    saved/pieces/PART/DIGEST       the files' content
    saved/manifests/PART/NUMBER    each names all of a part's files at one moment, and is written after them
    saved/states.json              the committed states, each with one manifest for every part

PART is ATTEMPT.NODE_RANK.RANDOM. A file's name starts with `output/` or `work/`, for the folder that it was in.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from gpupool.errors import GpuPoolError
from gpupool.node.storage.download import read_file, read_object
from gpupool.node.storage.store import Store
from gpupool.protocol.codec import BadData, decode
from gpupool.protocol.job_folder import name_in_output
from gpupool.protocol.stored import Listing, StoredFile
from gpupool.util.files import Corrupt

T = TypeVar("T")

SAVED_FORMAT = 1
SAVED = "saved"
PIECES = f"{SAVED}/pieces"
MANIFESTS = f"{SAVED}/manifests"
STATES = f"{SAVED}/states.json"
OUTPUT, WORK = "output", "work"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that one node had of one attempt, at one moment."""

    format: int = SAVED_FORMAT
    attempt: int
    """0 stands for the files that the job was submitted with."""
    node_rank: int
    node: str
    at: float = field(default=0, compare=False)
    listing: Listing
    deleted: dict[str, StoredFile] = field(default_factory=dict)
    """What the job has deleted since the last committed state. It may be the only whole checkpoint."""
    replaced: dict[str, str] = field(default_factory=dict)
    """What the node got from an earlier attempt, and has changed or deleted: each with its content or target then."""

    def all_files(self) -> list[StoredFile]:
        """The files whose pieces it needs."""
        return [*self.listing.files.values(), *self.deleted.values()]


@dataclass
class SavedListing(Listing):
    """A listing that is itself stored."""

    format: int = SAVED_FORMAT


def decode_saved(kind: type[T], content: bytes, key: str) -> T:
    """What a stored manifest or listing holds. Raises Corrupt, and refuses a newer format."""
    try:
        data = json.loads(content)
        if isinstance(data, dict) and data.get("format", SAVED_FORMAT) > SAVED_FORMAT:
            raise GpuPoolError(f"{key} has format {data['format']}, from a newer gpupool. Upgrade gpupool.")
        return decode(kind, data)
    except (ValueError, TypeError, BadData):
        raise Corrupt(key) from None


def shown_name(name: str) -> str:
    """What a manifest's name is in the output that comes home."""
    top, _, rest = name.partition("/")
    return rest if top == OUTPUT else name_in_output(rest)


def attempt_of(key: str) -> int:
    """The attempt that a piece or a manifest belongs to."""
    return int(key.split("/")[2].partition(".")[0])


def read_manifests(store: Store, keys: Iterable[str]) -> list[Manifest]:
    """These manifests, in their order. Raises Corrupt if one is gone."""

    def read(key: str) -> Manifest:
        return decode_saved(Manifest, read_object(store, key) or b"", key)

    with ThreadPoolExecutor(store.at_once) as threads:
        return list(threads.map(read, keys))


def latest_manifests(store: Store) -> dict[str, Manifest]:
    """The last manifest of each part of each attempt, by its key."""
    while True:
        listed = store.list(MANIFESTS).files
        keys = list({key.rpartition("/")[0]: key for key in sorted(listed)}.values())
        with ThreadPoolExecutor(store.at_once) as threads:
            contents = list(threads.map(lambda key: read_file(store, listed[key]), keys))  # noqa: B023
        # A running part deletes a manifest once it has written later ones.
        if all(contents) or store.list(MANIFESTS).files == listed:
            return {key: decode_saved(Manifest, text or b"", key) for key, text in zip(keys, contents, strict=True)}
