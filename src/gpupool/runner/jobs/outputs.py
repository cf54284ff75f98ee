"""Finds what a job's output is now, and the store from which this machine can read it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpupool.errors import ProvisionError
from gpupool.node.storage.bucket_folder import BucketFolder
from gpupool.node.storage.job_output import read_output
from gpupool.node.storage.manifests import OUTPUT
from gpupool.node.storage.store import Store, StoreError
from gpupool.protocol.records import JobRecord
from gpupool.protocol.stored import GetOutput, JobOutput, Place
from gpupool.protocol.wire import OUTPUT_PROTOCOL
from gpupool.runner.data.places import open_on
from gpupool.runner.jobs.finder import JobFinder
from gpupool.runner.jobs.sources import InBucket, OnNode, Source
from gpupool.util.terminal import say_once

if TYPE_CHECKING:
    from gpupool.node.storage.bucket import Bucket


def _from_bucket(bucket: Bucket, record: JobRecord) -> tuple[Store, JobOutput]:
    stored = BucketFolder(bucket, f"jobs/{record.id}/")
    place = Place(bucket.url).below(f"jobs/{record.id}")
    return stored.store, read_output(stored.store, place, record, lambda: stored.list(OUTPUT))


def open_output(finder: JobFinder, record: JobRecord, source: Source) -> tuple[Store, JobOutput] | None:
    """Straight from the bucket if the job's nodes save there, and else from its head.

    None if only the source's own `copy` can bring it, as under the head of an earlier release.
    """
    if isinstance(source, InBucket):
        return _from_bucket(source.bucket, record)
    if not isinstance(source, OnNode) or source.agent.facts.protocol < OUTPUT_PROTOCOL:
        return None
    bucket = finder.buckets_by_cloud.get(source.agent.pool.cloud)
    if bucket and record.has_saved and not record.output_in_place:
        try:
            store, output = _from_bucket(bucket, record)
            if output.saved:
                return store, output
        except (StoreError, ProvisionError) as error:
            say_once(f"Fetching through node {record.head}, since the bucket cannot be read from here: {error}")
    output = source.agent.ask(GetOutput(record.id))
    return open_on(source.agent, output.place), output
