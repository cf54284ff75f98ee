"""A client of one stack that is up."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import IO, TYPE_CHECKING, Any

from gpupool.errors import CouldNotLook, NodeError, SpecError, argument, suggest
from gpupool.protocol.codec import to_json
from gpupool.protocol.inventory import Inventory, Node, SharedStack
from gpupool.protocol.records import JobRecord
from gpupool.protocol.request import JobKind
from gpupool.protocol.rpc import GetLimits
from gpupool.runner import blocks
from gpupool.runner.jobs.finder import JobFinder, JobSearch
from gpupool.runner.jobs.job import Job
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.errors import Ended
from gpupool.runner.nodes.group import CloudView, NodeGroup, on_all, on_each
from gpupool.runner.options import JobOptions, Options, explains_options
from gpupool.util.owner import owner, user
from gpupool.util.terminal import say, step
from gpupool.util.units import count, parse_duration

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from gpupool.node.job.script import Call
    from gpupool.runner.jobs.submission import Submission
    from gpupool.spec.arguments import DurationLike

log = logging.getLogger(__name__)


class Runner:
    """Submits jobs to a stack that is up, and finds them again. `gp.attach` and `Stack.up` give one.

    Inside `with runner:`, decorated functions run on its stack.
    """

    def __init__(
        self, inventory: Inventory, cloud: CloudView | None = None, in_place: bool = False, wait_for_boot: bool = True
    ) -> None:
        """`in_place` runs jobs in the caller's own folder. `wait_for_boot` waits for nodes that are booting."""
        self.inventory = inventory
        self.in_place = in_place
        self.groups: list[NodeGroup] = []
        for pool in inventory.pools:
            for zone in dict.fromkeys(node.zone for node in pool.nodes):
                agents = [AgentClient(inventory, pool, node, wait_for_boot) for node in pool.nodes if node.zone == zone]
                self.groups.append(NodeGroup(pool, agents, cloud))
        self.finder = JobFinder(inventory, self.groups, cloud, in_place)

    def __enter__(self) -> Runner:
        blocks.enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        if blocks.leave(self):
            self.close()

    def __repr__(self) -> str:
        return f"<Runner of {self.inventory.name}: {', '.join(node.name for node in self.nodes)}>"

    def close(self) -> None:
        """Drop the connections and tunnels. Jobs go on."""
        for agent in self.finder.agents.values():
            agent.close()

    def stop_waiting_for_boots(self) -> None:
        """Report at once a node that does not answer, even if it has only just started."""
        for agent in self.finder.agents.values():
            agent.wait_for_boot = False

    @property
    def nodes(self) -> list[Node]:
        """The stack's nodes, each with its `name`, `host`, `zone` and price. Of a pool that sizes itself, the head."""
        return self.inventory.nodes

    def agent(self, node: str | int | None = None) -> AgentClient:
        """Connect to a node, by its name or index. Default: the first pool's head."""
        agents = self.finder.agents
        self._require_nodes()
        if node is None:
            return self.groups[0].head()
        name = self.nodes[int(node)].name if str(node).isdigit() and int(node) < len(agents) else str(node)
        if head := self.finder.head_of(name):
            raise SpecError(f"Only its head reaches the node {name}. Name {head.node.name}, or run a job.")
        if not (group := self.finder.group_of(name)):
            raise SpecError(f"This stack has no node {node!r}. {suggest(name, agents)}")
        return group.reach(agents[name])

    def _require_nodes(self) -> None:
        if not self.groups:
            raise Ended(f"Of the stack {self.inventory.name}, only results are left. `gpupool up` starts new nodes.")

    def wait_ready(self) -> None:
        """Wait until every node has shown its GPUs, is known to its head, and holds the stack's limits."""
        from gpupool.runner.nodes import limits

        def ready(agent: AgentClient) -> None:
            facts = groups[agent].reach(agent, booting=True).greet(revive=True)
            if unfit := facts.unfit:
                raise NodeError(f"Node {agent.node.name} {unfit}.")

        groups = {agent: group for group in self.groups for agent in group.agents}
        with step("Waiting for the nodes"):
            on_all(groups, ready)
            limits.arm([*groups], self.inventory.limits)
            self._share_with_colleagues()
            for group in self.groups:
                group.forget_head()
                group.register_all()
                if not group.head().facts.is_current:
                    say(f"Pool {group.pool.name} is running jobs under another release. It takes new ones afterwards.")
                    continue
                for member in () if group.pool.scaling else group.members:
                    if member.unavailable:
                        remedy = "Let the nodes reach each other on all TCP ports, or set `private_hosts`."
                        raise NodeError(f"Node {member.name} {member.unavailable}. {remedy}")

    def _share_with_colleagues(self) -> None:
        """Leave on each ssh host what is needed to attach. A host whose disk is full goes without."""
        from gpupool.protocol.access import KeepStack

        if hosts := [agent for agent in self.finder.agents.values() if agent.pool.is_on_hosts]:
            request = KeepStack(to_json(SharedStack.of(self.inventory, user(), owner())).decode())
            on_each(hosts, lambda agent: agent.facts.is_current and agent.ask(request))

    def keep_alive(self) -> bool:
        """Count this moment as use. False if a pool has ended."""
        try:
            for group in self.groups:
                group.ask(GetLimits(in_use=True))
                group.head().greet()
        except NodeError as error:
            log.info("The stack %s cannot be kept alive: %s", self.inventory.name, error)
            return False
        return not any(group.head().facts.leaving for group in self.groups)

    def extend(self, duration: DurationLike) -> float:
        """Move the deadline later, on the nodes that have not ended. Returns it, in seconds since the epoch."""
        from gpupool.runner.nodes import limits

        with argument(f"{duration!r}"):
            seconds = parse_duration(duration)
        answers = on_each(self.finder.agents.values(), self._leaving)
        staying = [agent for agent, leaving in answers.items() if not leaving]
        unseen = [str(each) for each in answers.values() if isinstance(each, NodeError) and not isinstance(each, Ended)]
        if not staying and unseen:
            raise CouldNotLook("\n".join(unseen))
        if not staying:
            raise Ended("This stack has ended. `gpupool up` brings it back.")
        end = limits.extend(staying, self.inventory.limits, min(seconds, 3650 * 86400))
        if unseen:
            moved = f"The deadline has moved on {count(len(staying), 'node')}, and not on these. Try `gpupool up`:"
            raise CouldNotLook("\n".join([moved, *unseen]))
        return end

    def _leaving(self, agent: AgentClient) -> bool:
        """Count this moment as use of a node, and say whether it is on its way out."""
        self.agent(agent.node.name).ask(GetLimits(in_use=True))
        return bool(agent.greet().leaving)

    def jobs(self) -> list[Job[Any]]:
        """Return all the stack's jobs, oldest first. Raises CouldNotLook if there may be others."""
        search = self.finder.search()
        search.require_complete()
        return self.jobs_of(search)

    def job(self, job_id: str) -> Job[Any]:
        """Find a job by its id, the end of its id, or its name. Of several with one name, it is your latest."""
        return Job(self.finder, self.finder.find(job_id))

    def jobs_of(self, search: JobSearch) -> list[Job[Any]]:
        """The jobs that a search found, oldest first."""
        found_jobs = sorted(search.found.values(), key=lambda each: each.record.submitted)
        return [Job(self.finder, each) for each in found_jobs]

    @explains_options
    def launch(
        self, script: str | os.PathLike[str], args: Sequence[str] = (), ray: bool = False, **options: Unpack[JobOptions]
    ) -> Job[None]:
        """Submit a script, as torchrun would run it, or with `ray` as a Ray driver. Returns at once."""
        return self.submit_command([os.fspath(script), *map(str, args)], ray, Options().but(**options), detached=True)

    def forward(self, port: int, local_port: int | None = None, node: str | int | None = None) -> int:
        """Open a tunnel to a port on a node's loopback, by default the head's. Returns the port on this machine."""
        if isinstance(node, str) and (head := self.finder.head_of(node)):
            from gpupool.runner.nodes.tunnels import forward_through

            return forward_through(self.agent(head.node.name), node, port, local_port)
        return self.agent(node).forward(port, local_port)

    def submit_command(
        self, command: list[str], ray: bool, options: Options, detached: bool, group: NodeGroup | None = None
    ) -> Job[None]:
        """Submit a command line, to `group` if that is given. A `detached` job must not depend on this process."""
        from gpupool.runner.jobs.choosing import choose_groups
        from gpupool.runner.jobs.request import Work
        from gpupool.runner.jobs.submission import Submission

        options.refuse_reuse()
        work = Work.of_command(command, ray)
        fitting = choose_groups([group], work.kind, options, True) if group else self._groups_for(work.kind, options)
        submission = Submission.of(self.finder, fitting[0], work, options, self.in_place)
        return self._send_one(submission, None, None, detached)

    def submit(
        self, kind: JobKind, call: Call, options: Options, detached: bool, secret_env: dict[str, str] | None = None
    ) -> Job[Any]:
        """Submit a function's call. The decorators do this, and give the job's result its type."""
        from gpupool.runner.jobs.request import Work
        from gpupool.runner.jobs.submission import Submission
        from gpupool.runner.packing.call import pack

        options.refuse_reuse()
        pickled = pack(call)
        work = Work(kind, _name_of(call[0]), code=pickled.code)
        submission = Submission.of(self.finder, self._groups_for(kind, options)[0], work, options, self.in_place)
        return self._send_one(submission, call, pickled.file, detached, secret_env)

    def map(
        self,
        kind: JobKind,
        function: Callable[..., object],
        calls: Iterable[Call],
        options: Options,
        return_exceptions: bool,
    ) -> list[Any]:
        """Run a function's calls, which share their keywords, in every zone of the pool. The decorators do this."""
        from gpupool.runner.jobs import mapping
        from gpupool.runner.jobs.request import Work
        from gpupool.runner.jobs.submission import Submission
        from gpupool.runner.packing.call import pack

        calls, name = list(calls), _name_of(function)
        groups = self._groups_for(kind, options)

        def zones(work: Work, options: Options) -> list[mapping.Zone]:
            submissions = [Submission.of(self.finder, group, work, options, self.in_place) for group in groups]
            return [mapping.Zone(submission, self._job_of) for submission in submissions]

        # Not a line for each job, which would slow the map down. The head's events have those.
        log.info("Mapping %s in %d zones.", name, len(groups))
        if options.reuse and kind is JobKind.FUNCTION and calls:
            from gpupool.runner.jobs.reuse import run_reusing

            return run_reusing(zones, calls, name, options, return_exceptions)
        options.refuse_reuse()
        sample = pack((function, (), {}))
        sample.file.close()
        return mapping.run_all(zones(Work(kind, name, code=sample.code), options), calls, name, return_exceptions)

    def _groups_for(self, kind: JobKind, options: Options) -> list[NodeGroup]:
        from gpupool.runner.jobs.choosing import choose_groups

        self._require_nodes()
        return choose_groups(self.groups, kind, options, any_pool=self.in_place or options.makes_a_stack)

    def _send_one(
        self,
        submission: Submission,
        call: Call | None,
        pickled: IO[bytes] | None,
        detached: bool,
        secret_env: dict[str, str] | None = None,
    ) -> Job[Any]:
        from gpupool.runner.jobs.submission import Caller

        with step("Sending the job"):
            record = submission.send(call, pickled, Caller.LEAVES if detached else Caller.ATTENDS, secret_env)
        log.info("Job %s went to pool %s.", record.id, submission.group.pool.name)
        return self._job_of(record)

    def _job_of(self, record: JobRecord) -> Job[Any]:
        return Job(self.finder, self.finder.on_its_head(record))


def _name_of(function: Callable[..., object]) -> str:
    return getattr(function, "__name__", type(function).__name__)
