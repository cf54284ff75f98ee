"""What a head does with a job's store: before each attempt, after it, and for whoever fetches."""

from __future__ import annotations

import math
import shutil
import time
from dataclasses import replace

from gpupool.node.head.active_job import ActiveJob
from gpupool.node.head.members import Members
from gpupool.node.head.states import States
from gpupool.node.host.worker import Worker
from gpupool.node.storage.bulk import Progress
from gpupool.node.storage.job_output import plain_output, read_output
from gpupool.node.storage.manifests import MANIFESTS, OUTPUT, SAVED
from gpupool.node.storage.saver import LocalState, Saver
from gpupool.node.storage.store import StoreError
from gpupool.node.storage.upload import local_files
from gpupool.protocol.failures import JOB_FAULTS, Failure, FailureKind, Refused
from gpupool.protocol.job_folder import JobFolder
from gpupool.protocol.records import JobRecord
from gpupool.protocol.stored import JobOutput, Listing, Place
from gpupool.protocol.tree import scan
from gpupool.util.files import Corrupt
from gpupool.util.log import ignoring
from gpupool.util.units import show_duration

# A failure that comes later than this after the ranks' start is not put down to the state that they started from.
FALLBACK_SECONDS = 900


class JobSaves:
    """The stores of a head's jobs: in the bucket if the stack has one, and else in their folders here."""

    def __init__(self, worker: Worker, members: Members) -> None:
        self._worker = worker
        self._members = members

    def on_node(self, name: str, url: str) -> Place:
        """The place of a folder that lies in a member's own."""
        member = self._members.get(name)
        host, port = (member.info.host, member.info.port) if member else (None, None)
        return Place(url, node=name, host=host, port=port)

    def place_of(self, record: JobRecord, folder: JobFolder) -> Place:
        """Where a job's nodes save. One that began before the stack had a bucket goes on without."""
        bucket = self._worker.settings.storage
        if bucket and not (record.output_in_place or (folder.path / SAVED).exists()):
            return Place(bucket.url, bucket.region, by_role=True).below(f"jobs/{record.id}")
        return self.on_node(self._worker.name, f"jobs/{record.id}")

    def before_attempt(self, job: ActiveJob) -> tuple[Place, States]:
        """Find the state that an attempt starts from, and say so in the job's log."""
        place, attempt = self.place_of(job.record, job.folder), job.record.attempt
        states = States(self._worker.stores.open(place), attempt)
        try:
            if attempt > 1 or job.record.resumed or job.record.has_saved:
                states.load()
            self._commit_first_files(job, place, states)
        except StoreError as error:
            raise Refused(f"could not read what the job has saved: {error}") from None
        if attempt > 1 and states.kept:
            age = show_duration(round(time.time() - states.kept[-1].at))
            job.remark(f"Attempt {attempt} starts from the job's files as they were {age} ago.")
        elif attempt > 1 and job.record.has_saved:
            job.remark(
                f"Attempt {attempt} starts with no files: they never stood still, so no checkpoint is known to be "
                "whole. Call gp.runtime.commit() after each."
            )
        if attempt > 2:
            # The last attempt's nodes may still be saving.
            with ignoring("deleting what earlier attempts have saved", StoreError, OSError, Corrupt):
                states.prune(before_attempt=attempt - 1)
        return place, states

    def _commit_first_files(self, job: ActiveJob, place: Place, states: States) -> None:
        """Make a state of what lies in the job's own output folder: sent with it, or left by a job of format 1."""
        tree = scan(job.folder.output)
        if tree.is_empty or (job.record.output_in_place and len(job.record.nodes) == 1):
            return
        store = self._worker.stores.open(place)
        if not (states.kept or store.list(MANIFESTS).files):
            saver = Saver(store, attempt=0, node_rank=0, node=self._worker.name)
            rest = Listing({}, tree.folders, tree.links).under(OUTPUT)
            saver.save(LocalState(local_files(job.folder.output, tree, f"{OUTPUT}/"), rest), Progress())
            states.add([saver.offer()], attempt=0)
        elif not states.kept:
            states.load()
        if not job.record.output_in_place:
            job.change(lambda record: replace(record, has_saved=True))
            shutil.rmtree(job.folder.output)

    def fall_back(self, job: ActiveJob, states: States, failure: Failure, seconds: float, written_bytes: int) -> bool:
        """Go back one state, if an attempt seems to have failed on the one that it started from."""
        is_early = failure.kind in JOB_FAULTS and seconds < FALLBACK_SECONDS
        if not (is_early or failure.kind is FailureKind.DAMAGED):
            return False
        with ignoring("going back to an earlier state", StoreError, OSError):
            if states.fall_back(written_bytes):
                job.remark("The job failed before it got any further, so its last checkpoint may not be whole.")
                return True
        return False

    def after_success(self, job: ActiveJob) -> None:
        """Delete the states of a job that needs no retry any more."""
        if job.record.retries and job.record.has_saved:
            with ignoring("deleting the states of a job that is over", StoreError, OSError, Corrupt):
                store = self._worker.stores.open(self.place_of(job.record, job.folder))
                States(store, job.record.attempt).prune(math.inf, keep_states=False)

    def output(self, record: JobRecord, folder: JobFolder) -> JobOutput:
        """What a job's output is now."""
        place = self.place_of(record, folder)
        if not record.has_saved:
            place = self.on_node(self._worker.name, f"jobs/{record.id}")
        store = self._worker.stores.open(place)

        def plain() -> Listing:
            live = self._worker.live_listing(record.id)
            return plain_output(store) if live is None else live

        try:
            return read_output(store, place, record, plain)
        except StoreError as error:
            raise Refused(f"cannot read the job's files: {error}", FailureKind.SETUP) from None
