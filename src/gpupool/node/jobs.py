"""The jobs that a node holds as head, in memory and on disk."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpupool.node.files import Corrupt, read_json, write_json, write_whole
from gpupool.node.folders import ACTIVE, JobFolder, Record, checked, no_such_job, remark, whole_length
from gpupool.node.wire import Message

KEEP_SECONDS = 7 * 86400
KEEP_FETCHED = 500
MOST_MISSING = 20
_ID = re.compile(r"\w[\w-]{0,99}")
# Room that is given up when the disk is full, so that a job's end can still be recorded.
RESERVE_BYTES = 256 << 10


class Job:
    """A job that is queued or running."""

    def __init__(self, folder: JobFolder, record: Record, request: Message, secrets: Message | None) -> None:
        self.folder, self.record, self.request, self.secrets = folder, record, request, secrets
        self.id: str = record["id"]
        self.changed = threading.Condition()
        self.log_size = whole_length(folder.log) if folder.log.exists() else 0
        self.stop: Callable[[Message], None] | None = None
        self.not_before = 0.0
        self.samples = 0
        self._remarked: set[str] = set()
        self.saved: Record | None = None

    @property
    def withdrawn(self) -> Message | None:
        """Why it is being stopped for good. It is in the record, so that the next agent does not retry it."""
        return self.record.get("withdrawn")

    def settled_record(self) -> Record:
        """Waits for an update that is being saved, so that nobody hears of an end that a restart would undo."""
        with self.changed:
            return self.record

    def change(self, **changes: Any) -> None:
        """A record is replaced and never altered, so that any thread can read it."""
        with self.changed:
            self.record = {**self.record, **changes}

    def log(self, entries: bytes) -> None:
        with self.changed:
            with open(os.open(self.folder.log, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(self.log_size)
                file.write(entries)
            self.log_size += len(entries)
            self.changed.notify_all()

    def remark(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self.log(remark(text))

    def remark_once(self, text: str) -> None:
        if text not in self._remarked:
            self._remarked.add(text)
            self.remark(text)

    def note_sync(self, node: str, missing: dict[str, str]) -> None:
        """Record that a node's files have just been copied, and the first few that could not be."""
        with self.changed:
            sync = {"at": time.time(), "missing": dict(sorted(missing.items())[:MOST_MISSING])}
            self.change(synced={**self.record.get("synced", {}), node: sync})

    def add_usage(self, node: str, sample: Message) -> None:
        sample = {"node": node, "at": round(time.time(), 1), "cpu": sample["cpu"], "gpus": sample["gpus"]}
        with self.changed, self.folder.usage.open("a") as file:
            file.write(json.dumps(sample) + "\n")
            usage = {**self.record["usage"], "now": {**self.record["usage"].get("now", {}), node: sample}}
            for gpu in sample["gpus"]:
                self.samples += 1
                mean = usage.get("mean_gpu", 0)
                usage["mean_gpu"] = mean + (gpu["use"] - mean) / self.samples
            self.change(usage=usage)


class Jobs:
    def __init__(self, root: Path) -> None:
        self.folder, self._copies = root / "jobs", root / "copies"
        self.active: dict[str, Job] = {}
        self.watchers: list[Callable[[Record], None]] = []
        self._unsaved: dict[str, Record] = {}
        self._reserve = root / "reserve"
        self._lock = threading.Lock()
        for folder in (self.folder, self._copies):
            folder.mkdir(exist_ok=True)

    def folder_of(self, job: str) -> JobFolder:
        if not _ID.fullmatch(job):
            raise no_such_job(job)
        return JobFolder(self.folder / job)

    def record(self, job: str) -> Record | None:
        if held := self.active.get(job):
            return held.settled_record()
        return self._unsaved.get(job) or self.folder_of(job).read_record()

    def records(self) -> list[Record]:
        """Those that can be read. `known` names the others."""
        return self.known()["own"]

    def is_on_disk(self, job: str) -> bool:
        return job not in self._unsaved

    def update(self, job: Job, **changes: Any) -> None:
        with job.changed:
            job.change(**changes)
            self.save(job)
            if job.record["state"] not in ACTIVE:
                # Only now: a job whose stored record is active must be able to run again.
                job.folder.call.unlink(missing_ok=True)
                if job.id in self._unsaved:
                    self._save(job.record)  # into the space that this freed
                self.active.pop(job.id, None)
            job.changed.notify_all()

    def save(self, job: Job) -> None:
        with job.changed:
            if job.saved is not job.record:
                job.saved = job.record
                self._save(job.record)

    def _save(self, record: Record) -> None:
        """With a full disk the record lives in memory, so that the client still hears what happened."""
        if not self._write(record):
            self._reserve.unlink(missing_ok=True)
            if not self._write(record):
                self._unsaved[record["id"]] = record
        for watcher in self.watchers:
            watcher(record)

    def _write(self, record: Record) -> bool:
        try:
            write_json(self.folder_of(record["id"]).record, record)
        except OSError:
            return False
        self._unsaved.pop(record["id"], None)
        return True

    def catch_up(self) -> None:
        """Write the records of ended jobs that found no room, and set the reserve aside again."""
        with self._lock:
            for record in [*self._unsaved.values()]:
                if record["id"] not in self.active:
                    self._write(record)
        if not self._reserve.exists() and shutil.disk_usage(self._reserve.parent).free > 4 * RESERVE_BYTES:
            write_whole(self._reserve, [os.urandom(RESERVE_BYTES)])

    def mark_fetched(self, job: str, what: list[str]) -> Message:
        with self._lock:
            if (record := self.record(job)) and record["state"] not in ACTIVE:
                self._save({**record, "unfetched": [each for each in record["unfetched"] if each not in what]})
        return {}

    def keep_copies(self, records: list[Record]) -> Message:
        """Another head's records, so that its jobs can be reported if it is lost."""
        for record in records:
            write_json(self._copies / self.folder_of(record["id"]).path.name, record)
        return {}

    def known(self, job: str | None = None) -> Message:
        """The records of one job or of all: this node's `own`, its `copies` of others', and what is `corrupt`."""
        known: Message = {"own": [], "copies": [], "corrupt": []}
        readers = {"own": self.record, "copies": self._copy_of}
        for kind, folder in [("own", self.folder), ("copies", self._copies)]:
            for name in [self.folder_of(job).path.name] if job else filter(_ID.fullmatch, os.listdir(folder)):
                try:
                    if record := readers[kind](name):
                        known[kind].append(record)
                except Corrupt as error:
                    known["corrupt"].append(str(error))
        return known

    def _copy_of(self, job: str) -> Record | None:
        return checked(read_json(self._copies / job), self._copies / job)

    def prune(self) -> None:
        """Remove jobs that were fetched long ago, and never one that is still to be fetched."""
        before = time.time() - KEEP_SECONDS
        known = self.known()
        for records, folder in [(known["own"], self.folder), (known["copies"], self._copies)]:
            fetched = [record for record in records if record["ended"] and not record["unfetched"]]
            for index, record in enumerate(sorted(fetched, key=lambda record: -record["ended"])):
                if index >= KEEP_FETCHED or record["ended"] < before:
                    path = folder / record["id"]
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
