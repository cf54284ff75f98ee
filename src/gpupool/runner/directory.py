"""Finds a stack's jobs: on its heads, in their deputies' copies, and in its buckets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpupool.errors import CouldNotLook, NodeError
from gpupool.inventory import Inventory
from gpupool.node.files import Corrupt
from gpupool.node.folders import Record, checked
from gpupool.node.wire import Message
from gpupool.runner.door import Door
from gpupool.runner.faults import Ended, NotSetUp
from gpupool.runner.group import CloudView, Group, on_each
from gpupool.runner.sources import InBucket, Nowhere, OnNode, Source, bucket_errors

if TYPE_CHECKING:
    from gpupool.node.bucket import Bucket


@dataclass
class Sighting:
    """A job's record, and where its files can be read."""

    record: Record
    source: Source


@dataclass
class Search:
    """The jobs that were found, and the places that could not be looked at."""

    found: dict[str, Sighting] = field(default_factory=dict)
    silent: dict[str, NodeError] = field(default_factory=dict)
    """The nodes that could not be asked, and that may still be there."""
    ended: list[NodeError] = field(default_factory=list)
    """An error for each pool that is known to hold no job: it is gone, or was never set up."""
    unreadable: list[str] = field(default_factory=list)
    """The buckets and records that could not be read."""

    @property
    def problems(self) -> list[str]:
        return [*dict.fromkeys(map(str, self.silent.values())), *self.unreadable]

    def require_complete(self) -> None:
        if self.problems:
            raise CouldNotLook("\n".join(self.problems))


class Directory:
    """All the places that hold a stack's jobs."""

    def __init__(self, inventory: Inventory, groups: list[Group], cloud: CloudView | None) -> None:
        self.inventory, self.groups, self.cloud = inventory, groups, cloud
        self.doors: dict[str, Door] = {door.node.name: door for group in groups for door in group.doors}

    def group_of(self, node: str) -> Group | None:
        return next((group for group in self.groups if self.doors.get(node) in group.doors), None)

    def is_gone(self, node: str) -> bool:
        """Whether a node is known to be no more: it has left the stack, or its cloud says so."""
        group = self.group_of(node)
        return group is None or group.gone(self.doors[node])

    @functools.cached_property
    def buckets(self) -> list[Bucket]:
        if not (self.cloud and self.inventory.storage):
            return []
        from gpupool.node.bucket import open_bucket

        return [
            open_bucket(storage.model_dump(), functools.partial(self.cloud.credentials, name))
            for name, storage in self.inventory.storage.items()
        ]

    def search(self, job: str | None = None) -> Search:
        """One job or all, as each pool's head knows them from its nodes."""
        search, answers = Search(), []
        for group in self.groups:
            try:
                answers.append(known := group.ask("records", job=job))
            except (Ended, NotSetUp) as error:
                search.ended.append(error)
            except NodeError as error:
                search.silent |= {door.node.name: error for door in group.doors if not group.gone(door)}
            else:
                if any(record["id"] == job for record in known["own"]):
                    return self._gather(Search(), [known], buckets=[])
                # A host that nothing can reach or hear from counts as lost. A cloud can say better.
                up = [node for node in known.get("silent", []) if group.pool.on_cloud and not self.is_gone(node)]
                for node in [*up, *known.get("unasked", [])]:
                    search.silent[node] = CouldNotLook(f"Node {node} is up, and cannot be reached.")
        return self._gather(search, answers, self.buckets, job)

    def search_nodes(
        self, doors: Iterable[Door], first: Callable[[Door], None] | None = None, with_buckets: bool = True
    ) -> Search:
        """All jobs, as each of these nodes knows them once `first` was done to it. No node speaks for another."""

        def known(door: Door) -> Message:
            if group := self.group_of(door.node.name):
                group.reach(door)
            if first:
                first(door)
            answer = door.ask("known")
            return {**answer, "corrupt": [f"Node {door.node.name}: {text}" for text in answer.get("corrupt", [])]}

        search, answers = Search(), []
        for door, answer in on_each(doors, known).items():
            if not isinstance(answer, NodeError):
                answers.append(answer)
            elif not isinstance(answer, Ended | NotSetUp):
                search.silent[door.node.name] = answer
        return self._gather(search, answers, self.buckets if with_buckets else [])

    def _gather(self, search: Search, answers: list[Message], buckets: list[Bucket], job: str | None = None) -> Search:
        """A head's own record counts before the bucket's, and that before a deputy's copy."""
        live = {}
        for answer in answers:
            search.unreadable += answer.get("corrupt", [])
            for record in answer["copies"]:
                search.found[record["id"]] = Sighting(self.without_head(record, search), Nowhere())
            for record in answer["own"]:
                door = self.doors.get(record["head"])
                live[record["id"]] = Sighting(record, OnNode(door) if door else Nowhere())
        for bucket in buckets:
            try:
                for record in self._stored(bucket, job, live, search):
                    search.found[record["id"]] = Sighting(self.without_head(record, search), InBucket(bucket))
            except CouldNotLook as error:
                search.unreadable.append(str(error))
        search.found |= live
        return search

    def _stored(self, bucket: Bucket, job: str | None, skip: dict[str, Sighting], search: Search) -> list[Record]:
        def read(name: str) -> Record | None:
            try:
                return checked(bucket.read_json(f"records/{name}"), f"{bucket.url.rstrip('/')}/records/{name}")
            except Corrupt as error:
                search.unreadable.append(str(error))
                return None

        with bucket_errors(), ThreadPoolExecutor(16) as threads:
            names = [name for name in ([job] if job else bucket.names("records/")) if name not in skip]
            return [*filter(None, threads.map(read, names))]

    def without_head(self, record: Record, search: Search) -> Record:
        """The record of a job whose head did not give it. If it had not ended, it is `lost`, or else `unknown`."""
        if record["ended"]:
            return record
        kept_on = sorted({*record.get("kept_on", []), *record["nodes"]} - {record["head"]})
        record = {**record, "unfetched": ["result", "output"], "kept_on": kept_on}
        if record["head"] in search.silent:
            return {**record, "state": "unknown", "error": None}
        error = {"kind": "node", "node": record["head"], "message": "was the job's head, and is gone"}
        return {**record, "state": "lost", "error": error}
