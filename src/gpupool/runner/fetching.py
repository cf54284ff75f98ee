"""Brings a job's output home: from its head or the bucket, and from the workers that kept files which those lack."""

from __future__ import annotations

import filecmp
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpupool.errors import CouldNotLook, NodeError
from gpupool.node.bucket_folder import BucketFolder
from gpupool.node.files import DRAFT, listing, read_json
from gpupool.node.folders import ACTIVE, UNFINISHED, Record, other_name
from gpupool.node.transfer import put_in_place
from gpupool.node.tree import apply_layout, scan, stamp_of
from gpupool.node.wire import SILENCE_SECONDS
from gpupool.runner.directory import Directory
from gpupool.runner.door import Door
from gpupool.runner.faults import Ended
from gpupool.runner.sources import InBucket, Nowhere, bucket_errors, receive_folder
from gpupool.runner.whereabouts import Whereabouts
from gpupool.terminal import printable
from gpupool.units import show_duration

MOST_NAMED = 10
Stamps = dict[str, list[int]]
"""The size and time of each file that a worker knows its head to have had."""


@dataclass
class Fetched:
    """What a fetch has to say about the copy that it made."""

    remarks: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    """By name, with the reason."""
    unseen: list[str] = field(default_factory=list)
    """The places that may hold more, and could not be asked."""

    def lines(self) -> list[str]:
        named = [f"{printable(name)} {why}" for name, why in sorted(self.missing.items())]
        more = [f"and {len(named) - MOST_NAMED} more"] if len(named) > MOST_NAMED else []
        missing = ["Not in this copy: " + "; ".join([*named[:MOST_NAMED], *more]) + "."] if named else []
        return [*self.remarks, *missing, *self.unseen]


class Fetch:
    """One copy of a job's output into `target`."""

    def __init__(self, directory: Directory, whereabouts: Whereabouts, target: Path) -> None:
        self._directory, self._whereabouts, self._target = directory, whereabouts, target
        self._job: str = whereabouts.record["id"]
        self._fetched = Fetched()
        self._has_main_copy = False
        self._from_parts: set[str] = set()
        self._keepers: list[Door] = []

    @property
    def _record(self) -> Record:
        """It changes if the head goes in the middle of the copy."""
        return self._whereabouts.record

    def run(self) -> Fetched:
        if not isinstance(self._whereabouts.source, Nowhere):
            self._fetched.missing = self._whereabouts.use(lambda source: source.copy(self._job, "output", self._target))
            self._has_main_copy = True
        for node in self._record.get("kept_on", []):
            self._take_kept_parts(node)
        if not self._has_main_copy:
            lost = f"Job {self._job}'s files are on {self._record['head']}, which cannot be reached, and in no bucket."
            if not self._from_parts:
                raise CouldNotLook(" ".join([lost, *self._fetched.unseen]))
            self._fetched.unseen.append(f"{lost} This copy has only what its other nodes kept.")
        self._describe_age()
        was_cut_off = self._record["error"] or self._record.get("attempt", 1) > 1
        names = listing(self._target) if was_cut_off else []
        if unfinished := sorted(name for name in names if name.endswith(UNFINISHED)):
            shown = ", ".join(map(printable, unfinished[:MOST_NAMED]))
            self._fetched.remarks.append(f"The job was cut off while it wrote these, so they may not be whole: {shown}")
        return self._fetched

    def release_kept_parts(self) -> None:
        """Let the workers prune what they kept, now that it is here."""
        for door in self._keepers:
            door.ask("mark_kept_fetched", job=self._job)

    def _describe_age(self) -> None:
        record, remarks = self._record, self._fetched.remarks
        is_running = record["state"] in ACTIVE
        if not record["ended"] and isinstance(self._whereabouts.source, InBucket):
            age = f"{_ago(record['saved'])} ago" if "saved" in record else "at an unknown time"
            remarks.append(f"Job {self._job} was last saved {age}, before its end. This is that copy.")
        elif is_running:
            remarks.append(f"Job {self._job} is not over. This copy has what its head holds now.")
        for node in sorted({*record["nodes"]} - {record["head"]}):
            sync = record.get("synced", {}).get(node)
            if sync:
                self._fetched.missing |= {f"{name} on {node}": why for name, why in sync["missing"].items()}
            if not record["ended"] or node in record.get("kept_on", []):
                last = f"last sent its files {_ago(sync['at'])} ago" if sync else "has sent no files"
                remarks.append(f"Node {node} {last}.")
        if record["state"] == "unknown":
            self._fetched.unseen.append(f"Its head, {record['head']}, cannot be reached, and may have newer files.")

    def _take_kept_parts(self, node: str) -> None:
        try:
            parts = list(self._parts_on(node))
        except NodeError as error:
            parts = list(self._parts_in_bucket(node))
            if isinstance(error, Ended) and not parts:
                self._fetched.remarks.append(f"Node {node} is gone, with what the job had not saved from it.")
            elif not parts and self._record["state"] == "succeeded":
                self._fetched.remarks.append(f"Node {node} may hold files of an earlier attempt. {error}")
            elif not parts:
                self._fetched.unseen.append(f"Node {node} may hold newer files. {error}")
        # The latest attempt has the first claim to a name.
        for _, download in sorted(parts, key=lambda part: -int(part[0].rpartition(".")[2].rstrip("+"))):
            with tempfile.TemporaryDirectory(prefix=DRAFT, dir=self._target) as folder:
                self._merge(node, Path(folder, "output"), download(Path(folder)))

    def _parts_on(self, node: str) -> Iterator[tuple[str, Callable[[Path], Stamps]]]:
        if not (group := self._directory.group_of(node)):
            raise Ended(f"Node {node} is no longer in the stack.")
        door = group.reach(self._directory.doors[node])
        # A part whose head has just died takes a moment to end.
        deadline = time.monotonic() + 2 * SILENCE_SECONDS
        while (kept := door.ask("kept", job=self._job))["running"] and self._record["state"] not in ACTIVE:
            if time.monotonic() > deadline or self._record["state"] == "unknown":
                raise CouldNotLook("Its part of the job has not ended yet.")
            time.sleep(0.2)

        def download(part: str, folder: Path) -> Stamps:
            self._fetched.missing |= receive_folder(door, folder / "output", op="kept_files", job=self._job, part=part)
            return kept["parts"][part]

        self._keepers.append(door)
        for part in kept["parts"]:
            yield part, functools.partial(download, part)

    def _parts_in_bucket(self, node: str) -> Iterator[tuple[str, Callable[[Path], Stamps]]]:
        def download(stored: BucketFolder, folder: Path) -> Stamps:
            with bucket_errors():
                stored.download("", folder)
            return read_json(folder / "sent.json", {})

        prefix = f"parts/{self._job}/{node}."
        for bucket in self._directory.buckets:
            with bucket_errors():
                parts = {name.partition("/")[0] for name in bucket.names(prefix)}
            for part in parts:
                yield part, functools.partial(download, BucketFolder(bucket, f"{prefix}{part}/"))

    def _merge(self, node: str, part: Path, sent: Stamps) -> None:
        tree = scan(part)
        for name, signed in tree.files.items():
            source, target = part / name, self._target / name
            if self._has_main_copy and sent.get(name) == [*signed[:2]]:
                continue
            is_taken = target.exists() and (self._has_main_copy or name in self._from_parts)
            if is_taken and filecmp.cmp(source, target, shallow=False):
                continue
            # The head may have an earlier version of this very file. If a retry succeeded with that one, it stands.
            is_newer_version = is_taken and sent.get(name) == [*stamp_of(target.stat())]
            if self._record["state"] == "succeeded" or (is_taken and not is_newer_version):
                target = self._target / other_name(name, node)
                self._fetched.remarks.append(f"Node {node} kept its own {printable(name)}: {printable(target.name)}")
            put_in_place(source, target)
            self._from_parts.add(name)
        links = {name: to for name, to in tree.links.items() if not os.path.lexists(self._target / name)}
        apply_layout(self._target, {"folders": tree.folders, "links": links})


def _ago(moment: float) -> str:
    return show_duration(round(time.time() - moment))
