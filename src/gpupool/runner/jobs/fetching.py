"""Brings a job's output home: from its store, and from the nodes that kept files which that lacks."""

from __future__ import annotations

import contextlib
import filecmp
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpupool.errors import CouldNotLook, NodeError
from gpupool.node.storage.bucket_folder import MANIFEST, BucketFolder
from gpupool.node.storage.bulk import Progress
from gpupool.node.storage.download import GONE, copy_listing
from gpupool.protocol.job_folder import UNFINISHED, other_name
from gpupool.protocol.records import JobRecord, JobState
from gpupool.protocol.rpc import GetKeptFiles, ListKeptParts, MarkKeptFetched
from gpupool.protocol.transfer import put_in_place
from gpupool.protocol.tree import apply_layout, parents_of, scan, stamp_of
from gpupool.protocol.wire import SILENCE_SECONDS
from gpupool.runner.jobs.finder import JobFinder
from gpupool.runner.jobs.outputs import open_output
from gpupool.runner.jobs.sources import InBucket, Nowhere, Source, bucket_errors, receive_folder
from gpupool.runner.jobs.tracker import JobTracker
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.errors import Ended
from gpupool.util.files import DRAFT, listing, read_json
from gpupool.util.terminal import printable, say
from gpupool.util.units import show_duration

MOST_NAMED = 10
SMALL_FILES = 16
SMALL_BYTES = 1 << 20
Stamps = dict[str, list[int]]
"""The size and time of each file that a node knows the store to have had."""


@dataclass
class Fetched:
    """What a fetch has to say about the copy that it made."""

    remarks: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    """By name, with the reason."""
    unseen: list[str] = field(default_factory=list)
    """The places that may hold more, and could not be asked."""

    def lines(self) -> list[str]:
        """All of it, as sentences for the user."""
        named = [f"{printable(name)} {why}" for name, why in sorted(self.missing.items())]
        more = [f"and {len(named) - MOST_NAMED} more"] if len(named) > MOST_NAMED else []
        missing = ["Not in this copy: " + "; ".join([*named[:MOST_NAMED], *more]) + "."] if named else []
        return [*self.remarks, *missing, *self.unseen]


class Fetch:
    """One copy of a job's output into `target`."""

    def __init__(self, finder: JobFinder, tracker: JobTracker, target: Path) -> None:
        self._finder = finder
        self._tracker = tracker
        self._target = target
        self._job: str = tracker.record.id
        self._fetched = Fetched()
        self._has_main_copy = False
        self._saved: dict[str, float] = {}
        self._from_parts: set[str] = set()
        self._keepers: list[AgentClient] = []

    @property
    def _record(self) -> JobRecord:
        """The job's latest record, which changes if the head goes in the middle of the copy."""
        return self._tracker.record

    def run(self) -> Fetched:
        """Make the copy."""
        lost = f"Job {self._job}'s files are on {self._record.head}, which cannot be reached, and in no bucket."
        if not isinstance(self._tracker.source, Nowhere):
            try:
                self._fetched.missing = self._tracker.use(self._copy_from_store)
                self._has_main_copy = True
            except NodeError as error:
                if not self._record.kept_on:
                    raise
                lost = str(error)
        keepers = [keeper for node in self._record.kept_on for keeper in self._finder.keepers_of(node)]
        for node in dict.fromkeys(keepers):
            self._take_kept_parts(node)
        if not self._has_main_copy:
            if not self._from_parts:
                raise CouldNotLook(" ".join([lost, *self._fetched.unseen]))
            self._fetched.unseen.append(f"{lost} This copy has only what its other nodes kept.")
        self._describe_age()
        was_cut_off = self._record.error or self._record.attempt > 1
        names = listing(self._target) if was_cut_off else []
        if unfinished := sorted(name for name in names if name.endswith(UNFINISHED)):
            shown = ", ".join(map(printable, unfinished[:MOST_NAMED]))
            self._fetched.remarks.append(f"The job was cut off while it wrote these, so they may not be whole: {shown}")
        return self._fetched

    def _copy_from_store(self, source: Source) -> dict[str, str]:
        """Returns what is missing, each with the reason."""
        # A running job may replace a file between its listing and its copy.
        for _ in range(2):
            with bucket_errors():
                if not (opened := open_output(self._finder, self._record, source)):
                    return source.copy(self._job, "output", self._target)
                store, output = opened
                is_small = len(output.listing.files) <= SMALL_FILES and output.listing.size <= SMALL_BYTES
                with contextlib.nullcontext() if is_small else self._finder.large_copy:
                    progress = Progress(f"Fetching job {self._job}", say)
                    missing = copy_listing(store, output.listing, self._target, progress)
            self._saved = output.saved
            if GONE not in missing.values():
                break
        self._fetched.remarks += _explain_names(output.listing.files, self._record.nodes)[:MOST_NAMED]
        return missing

    def release_kept_parts(self) -> None:
        """Let the workers prune what they kept, now that it is here."""
        for agent in self._keepers:
            agent.ask(MarkKeptFetched(self._job))

    def _describe_age(self) -> None:
        record, remarks = self._record, self._fetched.remarks
        is_running = record.state.is_active
        if not record.ended and isinstance(self._tracker.source, InBucket):
            age = f"{_ago(record.saved)} ago" if record.saved else "at an unknown time"
            remarks.append(f"Job {self._job} was last saved {age}, before its end. This is that copy.")
        elif is_running:
            remarks.append(f"Job {self._job} is not over. This copy has what it has saved so far.")
        saving = [node for node in record.nodes if node != record.head or not record.output_in_place]
        for node in saving if record.format > 1 else ():
            if not record.ended or node in record.kept_on:
                last = (
                    f"last saved a change {_ago(self._saved[node])} ago" if node in self._saved else "has saved nothing"
                )
                remarks.append(f"Node {node} {last}.")
        if record.state is JobState.UNKNOWN:
            self._fetched.unseen.append(f"Its head, {record.head}, cannot be reached, and may have newer files.")

    def _take_kept_parts(self, node: str) -> None:
        try:
            parts = list(self._parts_on(node))
        except NodeError as error:
            parts = list(self._parts_in_bucket(node))
            if isinstance(error, Ended) and not parts:
                self._fetched.remarks.append(f"Node {node} is gone, with what the job had not saved from it.")
            elif not parts and self._record.state is JobState.SUCCEEDED and node not in self._record.unsaved_on:
                self._fetched.remarks.append(f"Node {node} may hold files of an earlier attempt. {error}")
            elif not parts:
                self._fetched.unseen.append(f"Node {node} may hold newer files. {error}")
        # The latest attempt has the first claim to a name.
        for name, download in sorted(parts, key=lambda part: -_attempt_of(part[0])):
            with tempfile.TemporaryDirectory(prefix=DRAFT, dir=self._target) as folder:
                sent = download(Path(folder))
                self._merge(node, Path(folder, "output"), sent, _attempt_of(name) < self._record.attempt)

    def _parts_on(self, node: str) -> Iterator[tuple[str, Callable[[Path], Stamps]]]:
        if not (group := self._finder.group_of(node)):
            raise Ended(f"Node {node} is no longer in the stack.")
        agent = group.reach(self._finder.agents[node])
        # A part whose head has just died takes a moment to end.
        deadline = time.monotonic() + 2 * SILENCE_SECONDS
        kept = agent.ask(ListKeptParts(self._job))
        while kept.running and not self._record.state.is_active:
            if time.monotonic() > deadline or self._record.state is JobState.UNKNOWN:
                raise CouldNotLook("Its part of the job has not ended yet, or is still to be saved.")
            time.sleep(0.2)
            kept = agent.ask(ListKeptParts(self._job))

        def download(part: str, folder: Path) -> Stamps:
            self._fetched.missing |= receive_folder(agent, folder / "output", GetKeptFiles(self._job, part))
            return kept.parts[part]

        self._keepers.append(agent)
        for part in kept.parts:
            yield part, functools.partial(download, part)

    def _parts_in_bucket(self, node: str) -> Iterator[tuple[str, Callable[[Path], Stamps]]]:
        def download(stored: BucketFolder, folder: Path) -> Stamps:
            with bucket_errors():
                self._fetched.missing |= stored.download("output", folder / "output")
                stored.download("sent.json", folder)
            return read_json(folder / "sent.json", {})

        prefix = f"parts/{self._job}/{node}."
        for bucket in self._finder.buckets:
            with bucket_errors():
                names = set(bucket.names(prefix))
            for part in {name.partition("/")[0] for name in names}:
                # It is stored after the files.
                if f"{part}/{MANIFEST}" not in names and any(name.startswith(f"{part}/output/") for name in names):
                    self._fetched.remarks.append(f"Node {node} went while it was saving, so files may be missing.")
                yield part, functools.partial(download, BucketFolder(bucket, f"{prefix}{part}/"))

    def _merge(self, node: str, part: Path, sent: Stamps, was_retried: bool) -> None:
        tree = scan(part)
        is_superseded = was_retried and self._record.state is JobState.SUCCEEDED
        for name, signed in tree.files.items():
            source, target = part / name, self._target / name
            if self._has_main_copy and sent.get(name) == [*signed[:2]]:
                continue
            is_taken = target.exists() and (self._has_main_copy or name in self._from_parts)
            if is_taken and filecmp.cmp(source, target, shallow=False):
                continue
            # The store may have an earlier version of this very file. If a retry succeeded with that one, it stands.
            is_newer_version = is_taken and sent.get(name) == [*stamp_of(target.stat())]
            if is_superseded or (is_taken and not is_newer_version):
                target = self._target / other_name(name, node)
                self._fetched.remarks.append(f"Node {node} kept its own {printable(name)}: {printable(target.name)}")
            put_in_place(source, target)
            self._from_parts.add(name)
        links = {name: to for name, to in tree.links.items() if not os.path.lexists(self._target / name)}
        # An empty folder would pass for a checkpoint that the retry has removed.
        wanted = parents_of(links) if is_superseded else tree.folders.keys()
        folders = {name: status for name, status in tree.folders.items() if name in wanted}
        apply_layout(self._target, {"folders": folders, "links": links})


def _explain_names(names: Iterable[str], nodes: list[str]) -> list[str]:
    """A sentence for each file that has another name here than the job gave it."""
    remarks = []
    for name in sorted(name for name in names if ".from-" in name):
        own, _, origin = map(printable, name.rpartition(".from-"))
        if origin in nodes:
            remarks.append(f"Several nodes wrote {own}. That of {origin} is {printable(name)}.")
        elif origin.startswith("attempt-"):
            attempt = origin.replace("-", " ")
            remarks.append(f"No retry got the {own} that {attempt} wrote last. It is {printable(name)}.")
    return remarks


def _attempt_of(part: str) -> int:
    """The number in a part's name, which is JOB.ATTEMPT with a + for each time that it started again."""
    return int(part.rpartition(".")[2].rstrip("+"))


def _ago(moment: float) -> str:
    return show_duration(round(time.time() - moment))
