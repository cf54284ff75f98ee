"""Takes over the jobs of a lost head from the stack's bucket, where `archive.py` has put them."""

from __future__ import annotations

import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from gpupool.node.head.archive import JOBS_AT_ONCE, Archive
from gpupool.node.head.readers import gather_records
from gpupool.node.storage.job_logs import download_from_job
from gpupool.protocol.records import JobRecord, load_record
from gpupool.util.files import inside
from gpupool.util.threads import in_background, logging_faults

RETRY_SECONDS = 15
# A client gives up on an answer after two minutes.
READER_SECONDS = 60


class Adoption:
    """A fixed pool's head adopts when a client asks. A cloud pool's own head does so as it starts, with none there."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._head = archive.head
        self._has_begun = False
        self._has_tried = threading.Event()

    def on_configured(self) -> None:
        """Begin to take over its forerunner's queue, if this node is a cloud pool's own head."""
        if self._head.allowance and not self._has_begun:
            self._has_begun = True
            in_background(self._adopt_queue)

    def on_request(self, absent: list[str]) -> None:
        """Begin to take over the jobs of the heads in `absent`, and of this node's forerunner."""
        if self._archive.is_enabled and not self._has_begun:
            in_background(self._try_to_adopt, absent)

    def wait_for_queue(self) -> None:
        """Hold a reader back, which would take the jobs that are still on their way for lost."""
        if self._has_begun:
            self._has_tried.wait(READER_SECONDS)

    def _adopt_queue(self) -> None:
        while not self._try_to_adopt([]):
            self._has_tried.set()
            time.sleep(RETRY_SECONDS)
        self._has_tried.set()

    def _try_to_adopt(self, absent: list[str]) -> bool:
        with self._archive.lock, logging_faults("taking over the jobs of a lost head"):
            jobs = [job for job in self._archive.bucket.names("active/") if job not in self._head.jobs.active]
            with ThreadPoolExecutor(JOBS_AT_ONCE) as threads:
                found = filter(None, threads.map(functools.partial(self._orphan, absent), jobs))
                orphans = sorted(found, key=lambda record: record.submitted)
                for record in threads.map(self._download, orphans):
                    self._download_code(record)
                    self._head.resume(record, "was lost")
            return True
        return False

    def _orphan(self, absent: list[str], job: str) -> JobRecord | None:
        """The record of a job in the bucket, if its head is gone and it has not ended."""
        head = self._head
        record = load_record(self._archive.bucket.read_json(f"records/{job}"), f"records/{job}")
        if not (record and record.state.is_active) or record.pool != head.worker.settings.pool:
            return None
        # A member of its head's name is that head still, or has replaced it and holds no such job.
        member = head.members.get(record.head)
        may_be_gone = member.is_reachable if member else record.head in (*absent, head.worker.name)
        return record if may_be_gone and not gather_records(head, record.id).own else None

    def _download(self, record: JobRecord) -> JobRecord:
        stored, folder = self._archive.copy_of(record.id)[0], self._head.jobs.folder_of(record.id)
        for file in (folder.request, folder.call, folder.log, folder.usage):
            download_from_job(stored, file.name, folder.path)
        stored.download("output", folder.output)
        return record

    def _download_code(self, record: JobRecord) -> None:
        snapshots = self._head.worker.snapshots
        while record.snapshot and (missing := snapshots.missing(record.snapshot)):
            for digest in missing:
                self._archive.bucket.download(f"blobs/{digest}", inside(snapshots.blobs, digest))
