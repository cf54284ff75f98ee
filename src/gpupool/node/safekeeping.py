"""Keeps a head's jobs elsewhere too: records on another node, and whole folders in the stack's bucket.

The bucket holds `jobs/ID/...`, `records/ID` and `receipts/NODE.START`; for a job that may be retried `active/ID` and
`blobs/...`; and `parts/ID/NODE.PART/...` for what a worker could not give to its head.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import threading
import time
from typing import TYPE_CHECKING

from gpupool.node.bucket_folder import BucketFolder, let_expire
from gpupool.node.files import inside, listing
from gpupool.node.folders import ACTIVE, UNFINISHED, JobFolder, Record
from gpupool.node.head import Head
from gpupool.node.jobs import Job
from gpupool.node.output import BEING_WRITTEN, saveable
from gpupool.node.readers import gather_records
from gpupool.node.replica import Replica
from gpupool.node.threads import log
from gpupool.node.tree import Tree
from gpupool.node.wire import LinkLost, Refused

if TYPE_CHECKING:
    from gpupool.node.bucket import Bucket

SYNC_SECONDS = 15
# A file that is rewritten again and again is finished for only moments at a time.
RETRY_SECONDS = 2
RECEIPT_SECONDS = 60


class Deputy:
    """Copies each changed record to the node that would be head next."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self._pending: dict[str, Record] = {}
        self._wake = threading.Event()

    def note(self, record: Record) -> None:
        if len(self.head.members) > 1:
            self._pending[record["id"]] = record
            self._wake.set()

    def step(self) -> None:
        self._wake.wait()
        self._wake.clear()
        records = [self._pending.pop(job) for job in [*self._pending]]
        for member in [*self.head.members.values()][1:]:
            with contextlib.suppress(LinkLost, Refused):
                if member.reachable:
                    member.links.ask("keep_copies", records=records)
                    break


class Archive:
    """Keeps this node's jobs in the stack's bucket."""

    def __init__(self, head: Head) -> None:
        self.head, self.jobs, self.store = head, head.jobs, head.worker.store
        self._due = {path.name for path in self.jobs.folder.glob("*") if not JobFolder(path).archived.exists()}
        self._copies: dict[str, tuple[Replica, BucketFolder]] = {}
        self._blobs: set[str] = set()
        self._complaint = ""
        self._behind: set[str] = set()
        self._synced = self._receipted = -float("inf")
        self._wake, self._lock = threading.Event(), threading.Lock()

    @functools.cached_property
    def bucket(self) -> Bucket:
        from gpupool.node.bucket import open_bucket

        return open_bucket(self.head.worker.settings["storage"])

    @property
    def _enabled(self) -> bool:
        return bool(self.head.worker.settings.get("storage"))

    def note(self, record: Record) -> None:
        if self._enabled:
            self._due.add(record["id"])
            self._wake.set()

    def step(self) -> None:
        """Wait until there is something to save, and save it."""
        woken = self._wake.wait(RETRY_SECONDS)
        self._wake.clear()
        if woken or time.monotonic() - self._synced >= SYNC_SECONDS:
            self.sync()
        elif self._behind:
            self._catch_up()
        if time.monotonic() - self._receipted >= RECEIPT_SECONDS:
            self.leave_receipt()

    def sync(self) -> bool:
        """Save all that is due. Returns whether the bucket now has it all, or there is no bucket."""
        if not self._enabled:
            return True
        with self._lock:
            self._synced, failed = time.monotonic(), set()
            for job in {*self._due, *self.jobs.active}:
                self._due.discard(job)
                try:
                    self._save(job)
                except Exception as error:
                    failed.add(job)
                    self._complain(job, error)
            self._due |= failed
            return self._save_kept_parts() and not failed

    def _complain(self, job: str, error: Exception) -> None:
        if str(error) != self._complaint:
            self._complaint = str(error)
            log.warning("Job %s could not be saved to the bucket: %s", job, error)
            if held := self.jobs.active.get(job):
                held.remark(f"This job could not be saved to the bucket, which is tried again: {error}")

    def _catch_up(self) -> None:
        """Save the output of jobs that were in the middle of a file the last time. The next sync reports any fault."""
        with self._lock, contextlib.suppress(Exception):
            for job in [*self._behind]:
                self._upload(job, saveable(self.jobs.folder_of(job), "output"), succeeded=False)

    def _copy_of(self, job: str) -> tuple[Replica, BucketFolder]:
        if job not in self._copies:
            self._copies[job] = Replica(self.jobs.folder_of(job).path), BucketFolder(self.bucket, f"jobs/{job}/")
        return self._copies[job]

    def _upload(self, job: str, tree: Tree, succeeded: bool) -> None:
        copy, stored = self._copy_of(job)
        self._behind.discard(job)
        stored.upload(copy, tree, succeeded)
        if job in self.jobs.active and (BEING_WRITTEN in tree.missing.values() or copy.outdated(tree.files)):
            self._behind.add(job)

    def _save(self, job: str) -> None:
        """The record goes last, so that it never promises files that are not there."""
        if (record := self.jobs.record(job)) is None:
            return
        folder, over = self.jobs.folder_of(job), record["state"] not in ACTIVE
        retryable = record["retries"] and not over
        if retryable and not self._copy_of(job)[0].held:
            for digest in self.store.digests(record["snapshot"]) - self._blobs:
                with (self.store.blobs / digest).open("rb") as file:
                    self.bucket.put(f"blobs/{digest}", file)
                self._blobs.add(digest)
        began = time.time()
        if not folder.archived.exists():
            if record["resumed"] and over:
                self._restore(folder, job)
            tree = saveable(folder, "results", "output")
            tree.add_files(folder.request, folder.log, folder.exception, folder.usage)
            if retryable:
                tree.add_files(folder.call)
            self._upload(job, tree, record["state"] == "succeeded")
        self.bucket.put_bytes(f"records/{job}", json.dumps({**record, "saved": began}).encode())
        if retryable:
            self.bucket.put_bytes(f"active/{job}", b"{}")
        elif record["retries"]:
            self.bucket.delete(f"active/{job}")
        if over:
            self._copies.pop(job, None)
            self._behind.discard(job)
            with contextlib.suppress(OSError):
                folder.archived.touch()
        if over and not record["unfetched"]:
            with contextlib.suppress(Exception):  # the job is saved all the same, and only stays for longer
                let_expire(self.bucket, job)

    def _save_kept_parts(self) -> bool:
        worker = self.head.worker
        for folder in worker.kept.folders():
            job = folder.path.name.partition(".")[0]
            if not folder.archived.exists():
                try:
                    stored = BucketFolder(self.bucket, f"parts/{job}/{worker.name}.{folder.path.name}/")
                    tree = saveable(folder, "output")
                    tree.add_files(folder.sent)
                    stored.upload(Replica(folder.path), tree, succeeded=False)
                    folder.archived.touch()
                except Exception as error:
                    self._complain(job, error)
                    return False
        return True

    def restore(self, job: Job) -> None:
        """Bring back from the bucket the last whole copy of each file that a job was cut off in."""
        if self._enabled:
            self._restore(job.folder, job.id)

    def _restore(self, folder: JobFolder, job: str) -> None:
        stored = BucketFolder(self.bucket, f"jobs/{job}/")
        for name in listing(folder.output, "output/"):
            whole = name.removesuffix(UNFINISHED)
            if not os.path.lexists(folder.path / whole):
                with contextlib.suppress(Exception):  # there may never have been one
                    stored.download_file(whole, folder.path / whole)

    def leave_receipt(self) -> None:
        """Record what this node has cost so far, for `status` to count once it is gone."""
        self._receipted, settings = time.monotonic(), self.head.worker.settings
        if not self._enabled:
            return
        started = self.head.worker.lifetime.limits["started"]
        receipt = {"seconds": time.time() - started, "usd_per_hour": settings["usd_per_hour"]}
        with contextlib.suppress(Exception):
            self.bucket.put_bytes(f"receipts/{settings['name']}.{started:.0f}", json.dumps(receipt).encode())

    def adopt(self, absent: list[str]) -> None:
        """Take over the retryable jobs of a head that is gone: one in `absent`, or this node's forerunner."""
        if not self._enabled:
            return
        worker = self.head.worker
        with self._lock:
            for job in [*self.bucket.names("active/")]:
                record = self.bucket.read_json(f"records/{job}")
                if not record or record["state"] not in ACTIVE or record["pool"] != worker.settings["pool"]:
                    continue
                if record["head"] not in [*absent, *self.head.members] or gather_records(self.head, job)["own"]:
                    continue
                if (member := self.head.members.get(record["head"])) and not member.reachable:
                    continue
                copy, stored = self._copy_of(job)
                stored.download("", copy.folder)
                copy.held = listing(copy.folder)
                while missing := self.store.missing(record["snapshot"]):
                    for digest in missing:
                        self.bucket.download(f"blobs/{digest}", inside(self.store.blobs, digest))
                self.head.resume(record, "was lost")
