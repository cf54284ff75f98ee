"""Finds a stack's jobs: on its heads, in the copies on other nodes, and in its buckets."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

from gpupool.errors import CouldNotLook, NodeError, SpecError
from gpupool.node.storage.store import Store
from gpupool.protocol.failures import Failure, FailureKind, no_such_job
from gpupool.protocol.inventory import Inventory
from gpupool.protocol.job_folder import may_be_id
from gpupool.protocol.records import Artifact, JobRecord, JobState, load_record
from gpupool.protocol.rpc import GetNodeRecords, GetPoolRecords, RecordList
from gpupool.protocol.stored import Place
from gpupool.runner.jobs.naming import meant_by
from gpupool.runner.jobs.sources import InBucket, Nowhere, OnNode, Source, bucket_errors, next_requests
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.errors import Ended, NotSetUp
from gpupool.runner.nodes.group import CloudView, NodeGroup, on_each
from gpupool.util import forks
from gpupool.util.files import Corrupt
from gpupool.util.terminal import say

if TYPE_CHECKING:
    from gpupool.node.storage.bucket import Bucket

_WHOLE_ID = re.compile(r"\d{4}-\d{6}-[0-9a-f]{8}")


class NoSuchJob(SpecError):
    """Every place has answered, and none has the job."""


@dataclass
class FoundJob:
    """A job's record, and where its files can be read."""

    record: JobRecord
    source: Source


@dataclass
class JobSearch:
    """The jobs that were found, and the places that could not be looked at."""

    found: dict[str, FoundJob] = field(default_factory=dict)
    silent: dict[str, NodeError] = field(default_factory=dict)
    """The nodes that could not be asked, and that may still be there."""
    ended: list[NodeError] = field(default_factory=list)
    """An error for each pool that is known to hold no job: it is gone, or was never set up."""
    unreadable: list[str] = field(default_factory=list)
    """The buckets and records that could not be read."""

    @property
    def problems(self) -> list[str]:
        """A sentence for each place that could not be looked at."""
        return [*dict.fromkeys(map(str, self.silent.values())), *self.unreadable]

    def require_complete(self) -> None:
        """Raise CouldNotLook if there may be more than was found."""
        if self.problems:
            raise CouldNotLook("\n".join(self.problems))


class JobFinder:
    """All the places that hold a stack's jobs."""

    def __init__(
        self, inventory: Inventory, groups: list[NodeGroup], cloud: CloudView | None, in_place: bool = False
    ) -> None:
        self.in_place = in_place
        """Its jobs run in the caller's own folder and variables, on no stack."""
        self.inventory = inventory
        self.groups = groups
        self.cloud = cloud
        self.large_copy = forks.Lock()
        """Held while a large output is fetched. One such copy fills the line, and has its own threads and buffers."""
        self._groups = {agent.node.name: group for group in groups for agent in group.agents}
        self.agents: dict[str, AgentClient] = {agent.node.name: agent for group in groups for agent in group.agents}

    def group_of(self, node: str) -> NodeGroup | None:
        """The group of a node, if the stack has one of that name."""
        return self._groups.get(node)

    def head_of(self, node: str) -> AgentClient | None:
        """The head that launches the node of this name, if one does."""
        return next((group.agents[0] for group in self.groups if group.pool.scaling and node in group.node_names), None)

    def keepers_of(self, node: str) -> list[str]:
        """The nodes to ask for what one has kept of its jobs."""
        if not (head := self.head_of(node)):
            return [node]
        if not head.pool.cloud_range:
            return [head.node.name]
        # It puts that in the bucket under its own name. Its head tells whether it has yet to.
        return [node] if self.is_gone(head.node.name) else [head.node.name, node]

    def is_gone(self, node: str) -> bool:
        """Whether a node is known to be no more: it has left the stack, or its cloud says so."""
        group = self.group_of(node)
        return group is None or group.gone(self.agents[node])

    @functools.cached_property
    def buckets_by_cloud(self) -> dict[str, Bucket]:
        """The stack's buckets, opened with the user's credentials."""
        if not (self.cloud and self.inventory.storage):
            return {}
        from gpupool.node.storage.bucket import open_bucket

        return {
            name: open_bucket(asdict(storage), functools.partial(self.cloud.credentials, name))
            for name, storage in self.inventory.storage.items()
        }

    @property
    def buckets(self) -> list[Bucket]:
        """The same, as a list."""
        return list(self.buckets_by_cloud.values())

    def store_in_bucket(self, place: Place) -> Store | None:
        """A folder in one of those buckets, if the place is one."""
        from gpupool.node.storage.bucket_store import BucketStore

        url = f"{place.url}/"
        holding = [bucket for bucket in self.buckets if url.startswith(bucket.url)]
        return BucketStore(holding[0], url.removeprefix(holding[0].url)) if holding else None

    def own_keys(self, cloud: str) -> dict[str, str]:
        """The user's keys to a cloud's buckets."""
        if not self.cloud:
            raise SpecError("This runner has no cloud account. Pass keys in `secrets`.")
        return self.cloud.credentials(cloud)

    def search(self, job: str | None = None) -> JobSearch:
        """Look for one job or all, as each pool's head knows them from its nodes."""
        search, answers = JobSearch(), []
        # A head also answers for the other nodes.
        for agent in self.agents.values():
            agent.wait_until_told()
        for group in self.groups:
            try:
                known = group.ask(GetPoolRecords(job))
                answers.append(known)
            except (Ended, NotSetUp) as error:
                search.ended.append(error)
            except NodeError as error:
                search.silent |= {agent.node.name: error for agent in group.agents if not group.gone(agent)}
            else:
                if any(record.id == job for record in known.own):
                    return self._gather(JobSearch(), [known], buckets=[])
                # A host that nothing can reach or hear from counts as lost. A cloud can say better.
                up = [node for node in known.silent if group.pool.on_cloud and not self.is_gone(node)]
                for node in [*up, *known.unasked]:
                    search.silent[node] = CouldNotLook(f"Node {node} is up, and cannot be reached.")
        return self._gather(search, answers, self.buckets, job)

    def on_its_head(self, record: JobRecord) -> FoundJob:
        """A job that a head has just taken."""
        source = OnNode(self.agents[record.head])
        # A caller who is interrupted never reads the answers that it has asked for ahead.
        weakref.finalize(source, source.agent.abandon, *next_requests(record.id))
        return FoundJob(record, source)

    def search_for(self, text: str) -> JobSearch:
        """Look for the job with this id. For what may be a name or the end of an id, look for all."""
        search = self.search(text) if may_be_id(text) else JobSearch()
        return search if text in search.found or _WHOLE_ID.fullmatch(text) else self.search()

    def find(self, text: str, to_end: bool = False) -> FoundJob:
        """The job with this id, name or end of an id, as `naming.meant_by` chooses it."""
        search = self.search_for(text)
        record = meant_by(text, (each.record for each in search.found.values()), to_end)
        if record and not (search.unreadable and isinstance(search.found[record.id].source, Nowhere)):
            if record.id != text and search.problems:
                say("\n".join([*search.problems, f"So there may be another job than {record.id} that {text} means."]))
            return search.found[record.id]
        search.require_complete()
        raise next(iter(search.ended), NoSuchJob(str(no_such_job(text))))

    def search_nodes(
        self,
        agents: Iterable[AgentClient],
        first: Callable[[AgentClient], None] | None = None,
        with_buckets: bool = True,
    ) -> JobSearch:
        """Look for all jobs, as each of these nodes knows them once `first` was done to it. None speaks for another."""

        def known(agent: AgentClient) -> RecordList:
            if group := self.group_of(agent.node.name):
                group.reach(agent)
            if first:
                first(agent)
            answer = agent.ask(GetNodeRecords())
            return replace(answer, corrupt=[f"Node {agent.node.name}: {text}" for text in answer.corrupt])

        search, answers = JobSearch(), []
        for agent, answer in on_each(agents, known).items():
            if not isinstance(answer, NodeError):
                answers.append(answer)
            elif not isinstance(answer, Ended | NotSetUp):
                search.silent[agent.node.name] = answer
        return self._gather(search, answers, self.buckets if with_buckets else [])

    def _gather(
        self, search: JobSearch, answers: list[RecordList], buckets: list[Bucket], job: str | None = None
    ) -> JobSearch:
        """Add the records to a search. A head's own counts before the bucket's, and that before another node's copy."""
        live = {}
        for answer in answers:
            search.unreadable += answer.corrupt
            for record in answer.copies:
                search.found[record.id] = FoundJob(self.without_head(record, search), Nowhere())
            for record in answer.own:
                agent = self.agents.get(record.head)
                live[record.id] = FoundJob(record, OnNode(agent) if agent else Nowhere())
        for bucket in buckets:
            try:
                for record in self._stored(bucket, job, live, search):
                    search.found[record.id] = FoundJob(self.without_head(record, search), InBucket(bucket))
            except CouldNotLook as error:
                search.unreadable.append(str(error))
        search.found |= live
        return search

    def _stored(self, bucket: Bucket, job: str | None, skip: dict[str, FoundJob], search: JobSearch) -> list[JobRecord]:
        def read(name: str) -> JobRecord | None:
            try:
                return load_record(bucket.read_json(f"records/{name}"), f"{bucket.url.rstrip('/')}/records/{name}")
            except Corrupt as error:
                search.unreadable.append(str(error))
                return None

        with bucket_errors(), ThreadPoolExecutor(16) as threads:
            names = [name for name in ([job] if job else bucket.names("records/")) if name not in skip]
            return [*filter(None, threads.map(read, names))]

    def without_head(self, record: JobRecord, search: JobSearch) -> JobRecord:
        """The record of a job whose head did not give it. If it had not ended, it is `lost`, or else `unknown`."""
        if record.ended:
            return record
        record = replace(record, unfetched=list(Artifact), kept_on=record.workers_with_files())
        if record.head in search.silent:
            return replace(record, state=JobState.UNKNOWN, error=None)
        error = Failure(FailureKind.NODE, "was the job's head, and is gone", record.head)
        return replace(record, state=JobState.LOST, error=error)
