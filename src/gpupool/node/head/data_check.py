"""Refuses a job whose data cannot be had or held, or whose nodes cannot share a folder, before it takes a GPU."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor

from gpupool.node.data.sources import MORE_ROOM, read_source
from gpupool.node.head.allotment import allot
from gpupool.node.head.members import Member, Members
from gpupool.node.host.worker import Worker
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.request import DataSource, JobRequest, JobSecrets, SourceKind
from gpupool.protocol.rpc import GetRoom, NodeRoom
from gpupool.protocol.wire import LinkLost
from gpupool.util.log import ignoring
from gpupool.util.units import show_bytes

# Listing more would keep the client waiting. The node that fetches a source checks all of it.
MOST_LISTED = 100_000
# A `map` submits many jobs with the same data.
FRESH_SECONDS = 5


def room_of(worker: Worker, folders: list[str]) -> NodeRoom:
    """A node's room. The head of a pool that sizes itself answers for its nodes, which may be still to come."""
    scaling = worker.settings.scaling
    if scaling and scaling.cloud:
        # Each node finds out for itself whether it has the folders.
        return NodeRoom(scaling.cloud.disk_bytes, lacks=[], sharing_obstacle=None)
    return worker.room(folders)


def _lack(room: NodeRoom, sizes: dict[DataSource, int], paths: list[DataSource]) -> str | None:
    """What keeps a node from having a job's data."""
    if lacking := [source for source in paths if source.place.url in room.lacks]:
        return f"has no folder {lacking[0].place.url}, which is {lacking[0].label}. Make or mount it on every host"
    if sum(sizes.values()) > room.cache_bytes:
        listed = ", ".join(f"{source.label} has {show_bytes(size)}" for source, size in sizes.items())
        return f"has room for {show_bytes(room.cache_bytes)} of data, and {listed}. {MORE_ROOM}"
    return None


class DataCheck:
    """Lists a job's sources as its nodes will, and asks those how much room they have."""

    def __init__(self, worker: Worker, members: Members) -> None:
        self._worker = worker
        self._members = members
        self._passed: tuple[JobRequest, float] | None = None

    def check(self, request: JobRequest, secrets: JobSecrets, with_jobs: bool) -> None:
        """Raise Refused if the job could not start. Other jobs' output counts only `with_jobs`."""
        if not (request.data or request.shared):
            return
        if self._passed and self._passed[0] == request and time.monotonic() - self._passed[1] < FRESH_SECONDS:
            return
        paths = [source for source in request.data if source.kind is SourceKind.PATH]
        fetched = [each for each in request.data if each not in paths and (with_jobs or not each.job)]
        sizes = {
            source: read_source(self._worker.stores, source, secrets, MOST_LISTED).listing.size for source in fetched
        }
        self._check_nodes(request, sizes, paths)
        if len(fetched) + len(paths) == len(request.data):
            self._passed = request, time.monotonic()

    def _check_nodes(self, request: JobRequest, sizes: dict[DataSource, int], paths: list[DataSource]) -> None:
        folders = [source.place.url for source in paths]
        if self._worker.settings.scaling:
            if problem := _lack(room_of(self._worker, folders), sizes, paths):
                raise Refused(problem, FailureKind.DATA)
            return
        # A node that sees this has the head's own disk.
        probe = self._worker.root / f"probe-{os.urandom(8).hex()}"
        probe.mkdir()
        try:
            rooms = self._ask_all(GetRoom([str(probe), *folders]))
        finally:
            probe.rmdir()
        all_slots = {member.name: member.info.slots.of(request.slot) for member in rooms}
        has_several_nodes = len(allot(request.shape, all_slots) or ()) > 1
        must_mount = request.shared and has_several_nodes and any(str(probe) in room.lacks for room in rooms.values())
        problems = {}
        for member, room in rooms.items():
            if problem := _lack(room, sizes, paths):
                problems[member.name] = problem
            elif must_mount and room.sharing_obstacle:
                problems[member.name] = room.sharing_obstacle
        fit = {name: slots for name, slots in all_slots.items() if name not in problems}
        if problems and len(allot(request.shape, fit) or ()) != len(allot(request.shape, all_slots) or ()):
            node, problem = next(iter(problems.items()))
            where = "" if node == self._worker.name else f"cannot start the job, since node {node} "
            raise Refused(where + problem, FailureKind.DATA)

    def _ask_all(self, question: GetRoom) -> dict[Member, NodeRoom]:
        def ask(member: Member) -> NodeRoom | None:
            with ignoring(f"asking {member.name} for its room", LinkLost):
                return member.links.ask(question)
            return None

        available = [member for member in self._members if not member.unavailable]
        with ThreadPoolExecutor(16) as threads:
            answers = zip(available, threads.map(ask, available), strict=True)
            return {member: room for member, room in answers if room}
