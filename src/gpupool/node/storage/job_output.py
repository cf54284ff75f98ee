"""Reads what a job's output is now from its store, for a fetch or for another job."""

from __future__ import annotations

from collections.abc import Callable

from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.manifests import OUTPUT, Manifest, latest_manifests
from gpupool.node.storage.merging import output_of, same_digests
from gpupool.node.storage.pieces import has_pieces
from gpupool.node.storage.store import Store
from gpupool.protocol.job_folder import STORAGE, other_name
from gpupool.protocol.records import JobRecord, JobState
from gpupool.protocol.stored import JobOutput, Listing, Place, StoredFile
from gpupool.util.log import ignoring


def read_output(store: Store, place: Place, record: JobRecord, plain: Callable[[], Listing]) -> JobOutput:
    """Merge what a job's nodes have saved in `store`, which is at `place`.

    `plain` lists the files that lie there under their own names, as a manifest names them. They are those of the
    head's own ranks if it kept them in place, and all the files of a job whose folder has format 1.
    """
    manifests = list(latest_manifests(store).values())
    saved = {part.node: part.at for part in manifests if part.attempt == record.attempt}
    if record.output_in_place or not manifests:
        on_head = Manifest(attempt=record.attempt, node_rank=0, node=record.head, listing=plain())
        manifests = [on_head, *(part for part in manifests if part.attempt)]

    def same(one: StoredFile, other: StoredFile) -> bool:
        if isinstance(store, FolderStore) and one.size == other.size:
            for whole, cut in [(one, other), (other, one)]:
                if whole.key and cut.pieces is not None:
                    with ignoring("comparing two nodes' files", OSError):
                        return has_pieces(store.root / whole.key, cut.pieces)
        return same_digests(one, other)

    listing = output_of(manifests, record.state is JobState.SUCCEEDED, same)
    if place.scheme:
        for name, file in store.list(STORAGE).files.items():
            if name != STORAGE:
                listing.files[other_name(name, "bucket") if name in listing.files else name] = file
    return JobOutput(place, listing, saved)


def plain_output(store: Store) -> Listing:
    """The files of a job's `output` folder."""
    return store.list(OUTPUT).below(OUTPUT).under(OUTPUT)
