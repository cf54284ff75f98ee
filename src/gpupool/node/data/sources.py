"""Lists what a source of a job's data holds, and says why if it cannot be used."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from gpupool.node.data.cache import NoRoom, SourceChanged
from gpupool.node.data.stores import Stores
from gpupool.node.storage.bucket_settings import KEY_VARIABLES
from gpupool.node.storage.download import read_object
from gpupool.node.storage.job_output import plain_output, read_output
from gpupool.node.storage.manifests import SavedListing, decode_saved
from gpupool.node.storage.store import Denied, Store, StoreError
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.records import JobRecord, load_record
from gpupool.protocol.request import DataSource, JobSecrets, SourceKind
from gpupool.protocol.rpc import GetNodeRecords
from gpupool.protocol.stored import MOST_FILES, GetOutput, Listing, Place


@dataclass(frozen=True)
class SourceContent:
    """What a source holds, by the names that it has in the cache."""

    store: Store
    listing: Listing
    folder: str
    """The folder in the store at which those names start."""
    only_file: str | None
    """Its name, if the source is one file."""


def refusal(source: DataSource, problem: str) -> Refused:
    """The error for a source that cannot be used."""
    return Refused(f"cannot use {source.label} as {source.path}: {problem}", FailureKind.DATA)


@contextlib.contextmanager
def explaining(source: DataSource) -> Iterator[None]:
    """Raise a failure to read a source as a refusal, with its remedy."""
    try:
        yield
    except Denied as error:
        raise refusal(source, f"{str(error).rstrip('.')}. {_how_to_get_access(source.place)}") from None
    except SourceChanged as error:
        raise refusal(source, f"{error}. Submit the job again once nothing writes there") from None
    except NoRoom as error:
        raise refusal(source, f"it {error}. {MORE_ROOM}") from None
    except StoreError as error:
        raise refusal(source, f"{str(error).rstrip('.')}. Submit the job again once that is mended") from None


MORE_ROOM = "Name a part of it, raise the pool's `disk`, or name a folder on a larger disk as the pool's `cache`"


def _how_to_get_access(place: Place) -> str:
    if place.by_role:
        return "Check its name. If that is right, add it to the pool's `buckets`, and run `gpupool up`"
    names = list(KEY_VARIABLES[place.scheme or "s3"].values())[:2]
    return f"Check its name. If that is right, pass on keys that may read it, with secrets={names}"


def record_of(stores: Stores, source: DataSource) -> JobRecord | None:
    """The record of the job whose output a source is, as its head or the bucket has it."""
    place, job = source.place, str(source.job)
    if place.node:
        return next(iter(stores.talk(place, lambda link: link.ask(GetNodeRecords(job))).own), None)
    return load_record(stores.stack_bucket().read_json(f"records/{job}"), f"records/{job}")


def _output_of_job(stores: Stores, source: DataSource) -> tuple[Store, Listing]:
    place = source.place
    if place.node:
        output = stores.talk(place, lambda link: link.ask(GetOutput(str(source.job))))
        return stores.open(output.place), output.listing
    store = stores.open(place)
    if not (record := record_of(stores, source)):
        raise refusal(source, "the bucket no longer has that job. Pass the folder to which it was fetched")
    return store, read_output(store, place, record, lambda: plain_output(store)).listing


def read_source(stores: Stores, source: DataSource, secrets: JobSecrets, most: int = MOST_FILES) -> SourceContent:
    """List a source. With a lower `most`, the listing may be only its start. Raises Refused if it cannot be used."""
    with explaining(source):
        if source.kind is SourceKind.JOB:
            store, whole = _output_of_job(stores, source)
        elif source.listing:
            store = stores.open(source.place)
            if not (stored := read_object(store, source.listing)):
                raise refusal(source, "its upload is gone. Submit the job again")
            whole = decode_saved(SavedListing, stored, source.listing)
        else:
            store = stores.open(source.place, secrets)
            whole = store.list(source.name, most)
    if file := whole.files.get(source.name):
        folder, name = posixpath.split(source.name)
        return SourceContent(store, Listing({name: file}), folder, only_file=name)
    listing = whole.below(source.name)
    if len(listing.files) > MOST_FILES:
        raise refusal(source, f"it has over {MOST_FILES:,} files. Name a part of it, or pack them into archives")
    may_be_empty = source.kind in (SourceKind.VOLUME, SourceKind.UPLOAD) or source.name in whole.folders
    if listing.is_empty and not may_be_empty:
        has = sorted({name.partition("/")[0] for name in whole.files})[:10]
        raise refusal(
            source, "there is nothing there. " + (f"That job has {', '.join(has)}" if has else "Check its name")
        )
    return SourceContent(store, listing, source.name, only_file=None)
