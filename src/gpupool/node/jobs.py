"""The jobs that a node holds as head, in memory and on disk."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpupool.node.files import listing, read_json, write_json
from gpupool.node.folders import ACTIVE, JobFolder, Record, checked, no_such_job, remark, whole_length
from gpupool.node.wire import Message

KEEP_SECONDS = 7 * 86400
KEEP_FETCHED = 500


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
        self._lock = threading.Lock()
        for folder in (self.folder, self._copies):
            folder.mkdir(exist_ok=True)

    def folder_of(self, job: str) -> JobFolder:
        if not re.fullmatch(r"\w[\w-]{0,99}", job):
            raise no_such_job(job)
        return JobFolder(self.folder / job)

    def record(self, job: str) -> Record | None:
        if held := self.active.get(job):
            return held.settled_record()
        return self._unsaved.get(job) or self.folder_of(job).read_record()

    def records(self) -> Iterator[Record]:
        return filter(None, map(self.record, os.listdir(self.folder)))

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
        try:
            write_json(self.folder_of(record["id"]).record, record)
            self._unsaved.pop(record["id"], None)
        except OSError:
            self._unsaved[record["id"]] = record
        for watcher in self.watchers:
            watcher(record)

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
        names = [self.folder_of(job).path.name] if job else listing(self._copies)
        own = filter(None, [self.record(job)]) if job else self.records()
        copies = filter(None, (checked(read_json(self._copies / name)) for name in names))
        return {"own": [*own], "copies": [*copies]}

    def prune(self) -> None:
        """Never what is still to be fetched."""
        before = time.time() - KEEP_SECONDS
        known = self.known()
        for records, folder in [(known["own"], self.folder), (known["copies"], self._copies)]:
            fetched = [record for record in records if record["ended"] and not record["unfetched"]]
            for index, record in enumerate(sorted(fetched, key=lambda record: -record["ended"])):
                if index >= KEEP_FETCHED or record["ended"] < before:
                    path = folder / record["id"]
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
