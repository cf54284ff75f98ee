"""The one check before anything that holds results is deleted: there is a confirmed copy here, or consent.

`down`, the end of a `with` block and an `up` that removes nodes all come through `bring_home`.
"""

from __future__ import annotations

import contextlib
import enum
import time
from dataclasses import dataclass, field

from gpupool.clouds.scan import BILLING, CloudResource
from gpupool.clouds.tags import POOL_TAG, UNSAVED_TAG
from gpupool.errors import CouldNotLook, GpuPoolError, NodeError, ProvisionError
from gpupool.protocol.inventory import Inventory
from gpupool.protocol.records import JobState
from gpupool.protocol.rpc import EndNode, SaveNow, SetClosed, YesOrNo
from gpupool.runner.jobs.job import Job
from gpupool.runner.jobs.naming import is_own, title_of, titles_of
from gpupool.runner.jobs.sources import Nowhere, OnNode
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.group import on_all, on_each
from gpupool.runner.runner import Runner
from gpupool.stack.accounts import Accounts, remove, stop
from gpupool.stack.engine.state import State
from gpupool.stack.tagged import TaggedStack
from gpupool.util.terminal import say

JOBS_AT_ONCE = 25
"""Each takes several round trips to bring home."""


class Consent(enum.IntEnum):
    """What the user has agreed to lose. Each level includes those before it."""

    NOTHING = 0
    JOBS = 1
    """The jobs that are at work, as at the end of a `with` block."""
    MACHINES = 2
    """The machines, with what is only on the disks of cloud nodes: `--force`."""
    RESULTS = 3
    """Everything: `--discard`."""


def consent_of(force: bool, discard: bool) -> Consent:
    """What the flags `--force` and `--discard` agree to."""
    if discard:
        return Consent.RESULTS
    return Consent.MACHINES if force else Consent.NOTHING


class Busy(ProvisionError):
    """Jobs are at work on nodes that would go."""


class ResultsKept(ProvisionError):
    """The machines have ended, and the stack stays for the sake of results that could not be brought home."""


@dataclass
class Obstacles:
    """Why deleting now could lose something."""

    unseen: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.unseen or self.unsaved)

    def __str__(self) -> str:
        return "\n".join(dict.fromkeys([*self.unseen, *self.unsaved]))


class Rescue:
    """One pass over a stack's nodes, or only over those that are `going`. It closes them to new jobs."""

    def __init__(self, inventory: Inventory, accounts: Accounts, going: list[str] | None = None) -> None:
        self._inventory = inventory
        self._accounts = accounts
        self._only = going
        self._runner = Runner(inventory, accounts, wait_for_boot=False)
        agents = self._runner.finder.agents
        self._going = [agent for name, agent in agents.items() if going is None or name in going]
        self._closed: list[AgentClient] = []

    def run(self, end_jobs: bool) -> Obstacles:
        """Bring home all that can be. Raises Busy if jobs are at work and may not be ended."""
        obstacles = Obstacles(self._out_of_reach())
        finder = self._runner.finder
        live = [agent for agent in self._going if not finder.is_gone(agent.node.name)]
        if self._only is not None and not live:
            return obstacles
        # A job on a node that goes may have its head on one that stays.
        peers = [agent for group in finder.groups if set(live) & set(group.agents) for agent in group.agents]
        search = finder.search_nodes(peers, first=self._close, with_buckets=self._only is None)
        obstacles.unseen += [str(search.silent[agent.node.name]) for agent in live if agent.node.name in search.silent]
        obstacles.unseen += search.unreadable
        jobs = [job for job in self._runner.jobs_of(search) if self._is_affected(job)]
        unended = [job for job in jobs if job.is_active or job.record.state is JobState.UNKNOWN]
        at_work = [job.record for job in unended if not (job.record.service and is_own(job.record))]
        if at_work and not end_jobs:
            # Other people's first, so that those are among the few that are named.
            named = titles_of(sorted(at_work, key=is_own))
            problem = f"The stack {self._inventory.name} has jobs at work on nodes that would go: {named}."
            raise Busy(f"{problem} Wait for them, or end them with --force.\n{obstacles}".strip())
        if obstacles and not end_jobs:
            return obstacles
        # The queued ones first, so that none starts in the place of another.
        queued = [job for job in reversed(unended) if job.record.state is JobState.QUEUED]
        for batch in (queued, unended):
            obstacles.unseen += [str(error) for error in on_each(batch, _end, JOBS_AT_ONCE).values() if error]
        for unsaved in on_all(filter(self._needs_saving, jobs), self._save, JOBS_AT_ONCE).values():
            obstacles.unsaved += unsaved
        return obstacles

    def _close(self, agent: AgentClient) -> None:
        # An agent of an earlier release cannot be closed, and takes no job from this one.
        if agent in self._going and agent.facts.is_current:
            self._closed.append(agent)
            agent.ask(SetClosed(True))

    def reopen(self) -> None:
        """Let the nodes take jobs again, since they stay after all."""
        for agent, answer in on_each(self._closed, lambda agent: agent.ask(SetClosed(False))).items():
            if isinstance(answer, NodeError):
                say(f"Node {agent.node.name} takes no new job until the next `gpupool up`.")

    def close(self) -> None:
        """Drop the connections."""
        self._runner.close()

    def _instances(self) -> list[CloudResource]:
        instances = [each for each in self._accounts.find_what_can_be_seen() if each.kind == "instance"]
        going = {agent.node.instance_id for agent in self._going}
        return [each for each in instances if self._only is None or each.id in going]

    def _out_of_reach(self) -> list[str]:
        """The instances that may hold results, and that nothing here can log in to."""
        try:
            running = self._accounts.instances()
            stopped = [each for each in self._instances() if not each.started]
        except ProvisionError as error:
            return [str(error)]
        # `up` shows in its plan that it replaces a stopped node, unless that is known to hold unsaved results.
        # A launched node that is not known to is only on its way out.
        holding = [each for each in stopped if UNSAVED_TAG in each.tags or not (self._only or each.is_launched)]
        remedy = "Start it: it saves them to the bucket. With no bucket, run `gpupool up` and fetch them."
        unseen = [
            f"The {each} is stopped, and its disk may have the only copy of results. {remedy}" for each in holding
        ]
        if not self._inventory.pools:
            unseen += [f"The {each} is running, and its key went with the stack's state." for each in running]
        elif self._only is None:
            heads = {each.tags.get(POOL_TAG) for each in running if not each.is_launched}
            remedy = "It ends itself in some minutes, and `gpupool up` has it saved and ended at once."
            orphans = [each for each in running if each.tags.get(POOL_TAG) not in heads]
            unseen += [f"The {each} has lost its head, and may still be saving results. {remedy}" for each in orphans]
        return unseen

    def _is_affected(self, job: Job[object]) -> bool:
        nodes = {job.record.head, *job.record.nodes, *job.record.kept_on}
        return self._only is None or bool(nodes & set(self._only))

    def _needs_saving(self, job: Job[object]) -> bool:
        record = job.record
        if not record.unfetched or job.is_active or record.state is JobState.UNKNOWN:
            return False
        return self._only is None or bool({record.head, *record.kept_on} & set(self._only))

    def _save(self, job: Job[object]) -> list[str]:
        """Bring one job home. Returns what stood in the way."""
        # Decided now, since a head that falls silent during the copy would look the same.
        is_beyond_reach = isinstance(job.tracker.source, Nowhere)
        try:
            folder, fetched = job.rescue()
        except GpuPoolError as error:
            if not is_beyond_reach:
                return [f"Job {job.id} could not be brought home: {error}"]
            # If its head or the bucket is only out of reach, that is an obstacle already.
            say(f"Job {job.id} could not be brought home: {error}")
            return []
        say(" ".join([f"Job {title_of(job.record)} was not fetched. It is now in {folder}", *fetched.lines()]))
        return [] if is_beyond_reach else fetched.unseen

    def end_cloud_nodes(self, keep_disks: bool) -> list[str]:
        """End all that bills. With `keep_disks`, a node that has not saved everything is only stopped.

        Returns a sentence for each such node.
        """
        agents = [agent for agent in self._going if agent.pool.on_cloud and agent.is_open]
        answers = on_each(agents, lambda agent: agent.ask(SaveNow()))
        saved = {agent.node.instance_id for agent, said in answers.items() if said == YesOrNo(True)}
        billing = [each for each in self._accounts.find_what_can_be_seen() if each.kind in BILLING]
        # A head answers for the nodes that it has launched.
        saved_pools = {each.tags.get(POOL_TAG) for each in billing if each.id in saved}
        saved |= {each.id for each in billing if each.is_launched and each.tags.get(POOL_TAG) in saved_pools}
        kept = [each for each in billing if keep_disks and each.kind == "instance" and each.id not in saved]
        remove([each for each in billing if each not in kept])
        try:
            stop([each for each in kept if each.started])
        except ProvisionError as error:
            return [f"{error}\nWhat still runs ends itself when it is idle."]
        return [f"The {each} is stopped, with its disk. Start it, and run `gpupool up` to reach it." for each in kept]

    def end_hosts(self) -> list[str]:
        """End the agents on machines that stay on. Their folders stay. Returns what went wrong."""
        answers = on_each(
            [agent for agent in self._closed if not agent.pool.on_cloud], lambda agent: agent.ask(EndNode())
        )
        return [str(answer) for answer in answers.values() if isinstance(answer, NodeError)]


def _end(job: Job[object]) -> None:
    """Cancel a job. Unlike `Job.cancel`, this does not wait long for a head that falls silent."""
    if job.is_active and isinstance(job.tracker.source, OnNode):
        job.tracker.cancel()
        while JobState(job.status()).is_active:
            time.sleep(0.05)


def _where_results_are(inventory: Inventory) -> str:
    hosts = [node for pool in inventory.pools if not pool.on_cloud for node in pool.nodes]
    places = [storage.url for storage in inventory.storage.values()]
    places += [f"{node.host}:{node.root}/jobs" if node.host else f"{node.root}/jobs" for node in hosts]
    return ", ".join(places) or "the stopped nodes' disks"


def bring_home(inventory: Inventory, accounts: Accounts, consent: Consent, name: str) -> None:
    """Return only when the whole stack can be deleted. `name` is what the user calls it in a command.

    With consent to end its jobs, the machines end even if the results have to stay.
    """
    if consent is Consent.RESULTS:
        return
    with contextlib.ExitStack() as passes:
        rescue = passes.enter_context(contextlib.closing(Rescue(inventory, accounts)))
        if consent is Consent.NOTHING:
            _all_or_nothing(rescue, inventory.name, end_jobs=False, despite_unseen=False)
            return
        if not (obstacles := rescue.run(end_jobs=True)):
            return
        say(f"{obstacles}\nEnding the machines all the same.")
        stopped = rescue.end_cloud_nodes(keep_disks=consent is Consent.JOBS)
        if consent is Consent.MACHINES and accounts.has_clouds:
            # The cloud nodes that could not be asked are gone now, and what they saved is in the bucket.
            rescue = passes.enter_context(contextlib.closing(Rescue(inventory, accounts.uncached())))
            if not (obstacles := rescue.run(end_jobs=True)):
                return
        obstacles.unseen += rescue.end_hosts()
    raise ResultsKept(
        "\n".join(
            [
                f"The stack {inventory.name} is not all gone. The nodes that could be ended were, and its results stay "
                f"in {_where_results_are(inventory)}.",
                str(obstacles),
                *stopped,
                f"Once that is mended, `gpupool down {name}` brings them home, and `gpupool fetch {name} JOB --to DIR` "
                f"one of them. `gpupool down {name} --discard` gives them up.",
            ]
        )
    )


def has_been_reopened(inventory: Inventory) -> bool:
    """Whether a node takes jobs again, though a `down` had closed it and begun to destroy the stack."""
    with contextlib.closing(Runner(inventory, Accounts.of(inventory), wait_for_boot=False)) as runner:
        answers = on_each(runner.finder.agents.values(), lambda agent: runner.agent(agent.node.name).facts.closed)
    return any(closed is False for closed in answers.values())


def strays_among(found: list[CloudResource], state: State) -> list[CloudResource]:
    """What a cloud has made for an update, and the state never heard of."""
    known = {resource.get("id") for resource in state.resources}
    return [each for each in found if each.id not in known and not each.is_launched]


def remove_strays(stack_id: str, strays: list[CloudResource]) -> None:
    """Remove what a stack's state does not know of. An interrupted destroy drops a bucket that may hold results."""
    buckets = TaggedStack(stack_id, [each for each in strays if each.kind == "bucket"])
    if buckets.found and (holds := buckets.results_at_stake()):
        raise ProvisionError(f"The stack's bucket is no longer in its state, and {holds}. Run `gpupool down` first.")
    remove(strays)


def bring_buckets_home(stack_id: str, accounts: Accounts, consent: Consent) -> None:
    """Like `bring_home`, for a stack whose nodes never came up or are destroyed, and which may have a bucket."""
    buckets = TaggedStack(stack_id, [each for each in accounts.find_what_can_be_seen() if each.kind == "bucket"])
    if buckets.found and consent is not Consent.RESULTS and buckets.results_at_stake():
        bring_home(buckets.inventory, accounts, consent, stack_id)


def vacate(inventory: Inventory, nodes: list[str], force: bool) -> None:
    """Return only when these nodes of a stack can be deleted. `force` ends their jobs, and gives up silent ones."""
    with contextlib.closing(Rescue(inventory, Accounts.of(inventory), nodes)) as rescue:
        _all_or_nothing(rescue, inventory.name, end_jobs=force, despite_unseen=force)


def _all_or_nothing(rescue: Rescue, stack: str, end_jobs: bool, despite_unseen: bool) -> None:
    """Unless everything comes home, raise, and leave the nodes open to jobs as they were."""
    try:
        obstacles = rescue.run(end_jobs)
        if obstacles.unsaved:
            remedy = "Mend that, fetch those jobs to another folder, or give them up with `gpupool dismiss`."
            raise ProvisionError(f"Nothing of the stack {stack} was removed.\n{obstacles}\n{remedy}")
        if obstacles and not despite_unseen:
            raise CouldNotLook(
                f"Nothing of the stack {stack} was removed, since it may hold jobs or results that could not be seen."
                f"\n{obstacles}\nTry again, or use --force: it ends the machines, with what is only on their disks."
            )
    except BaseException:
        rescue.reopen()
        raise
    if obstacles:
        say(f"{obstacles}\nGoing on all the same.")
