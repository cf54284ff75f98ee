"""What a stack is doing and costing now."""

from __future__ import annotations

import collections
import time
from dataclasses import dataclass, field, replace

from gpupool.clouds.registry import Receipt
from gpupool.clouds.scan import CloudResource, IncompleteScan
from gpupool.errors import CouldNotLook, NodeError, ProvisionError
from gpupool.protocol.codec import StrEnum
from gpupool.protocol.failures import FailureKind
from gpupool.protocol.records import JobRecord
from gpupool.protocol.rpc import GetAllocations, GetLimits
from gpupool.protocol.scaling import AllocationStatus
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.errors import Ended
from gpupool.runner.nodes.group import on_each
from gpupool.runner.runner import Runner
from gpupool.stack.accounts import Accounts
from gpupool.stack.spending import seen_receipts, spent_by_node, stored_receipts
from gpupool.util.frozen import frozen


class NodeState(StrEnum):
    """Where a node stands."""

    UP = "up"
    PENDING = "pending"
    DRAINED = "drained"
    """Its GPUs keep it from taking work."""
    LEAVING = "leaving"
    PREEMPTED = "preempted"
    ENDED = "ended"
    UNREACHABLE = "unreachable"


@dataclass(kw_only=True)
class NodeStatus:
    """One row of `gpupool status`. What is not known is None."""

    name: str
    pool: str
    machine_type: str | None
    host: str | None
    zone: str | None
    capacity: str | None
    usd_per_hour: float | None
    spent_usd: float | None
    state: NodeState
    problem: str | None = None
    gpu_notes: list[str] = field(default_factory=list)
    up_seconds: float | None = None
    idle_seconds: float | None = None
    seconds_left: float | None
    cpu: float | None
    gpu_use: float | None
    gpu_memory: int | None
    gpu_memory_total: int | None = None
    """Of the GPUs that jobs hold, as are the two above."""


@frozen()
class StrayCost:
    """Something that bills, and is no running node."""

    what: str
    usd_per_hour: float | None


@frozen(kw_only=True)
class StackStatus:
    """All that `gpupool status` shows. A total that depends on one of the `problems` is None."""

    stack: str
    nodes: list[NodeStatus]
    allocations: list[AllocationStatus]
    """Of the pools that size themselves. Their nodes are among `nodes`."""
    refusals: dict[str, str]
    """By the name of such a pool: why it is not asking for the nodes that it lacks."""
    jobs: list[JobRecord]
    """Those that are queued or running."""
    ended: dict[str, int]
    """How many of the other jobs on its nodes are in each state."""
    unfetched: list[str]
    usd_per_hour: float | None
    spent_usd: float | None
    seconds_left: float | None
    billing_without_a_node: list[StrayCost]
    problems: list[str]
    """What could not be looked at."""


@dataclass
class Costs:
    """What the clouds and the buckets hold of a stack that bills, or has billed."""

    found: list[CloudResource] = field(default_factory=list)
    receipts: dict[str, Receipt] = field(default_factory=dict)
    problem: str | None = None
    """Why that may not be all."""


def look_at_costs(runner: Runner, accounts: Accounts) -> Costs:
    """Ask a stack's clouds and buckets."""
    costs = Costs()
    try:
        costs.found = accounts.find()
        costs.receipts = stored_receipts(runner.finder.buckets)
    except (CouldNotLook, ProvisionError) as error:
        if isinstance(error, IncompleteScan):
            costs.found = error.found
        costs.problem = str(error)
    return costs


def stack_status(runner: Runner, accounts: Accounts, costs: Costs | None = None) -> StackStatus:
    """Ask a stack's nodes how it is, and its clouds unless recent `costs` are given."""
    runner.stop_waiting_for_boots()
    answers = on_each(runner.finder.agents.values(), lambda agent: _ask(runner, agent))
    search = runner.finder.search_nodes(agent for agent, answer in answers.items() if isinstance(answer, NodeStatus))
    records = sorted((each.record for each in search.found.values()), key=lambda record: record.submitted)
    jobs = [record for record in records if record.state.is_active]
    nodes = [_silent(agent, answer) if isinstance(answer, NodeError) else answer for agent, answer in answers.items()]
    problems = [node.problem for node in nodes if node.problem and node.state is NodeState.UNREACHABLE]
    problems += search.problems
    allocations, refusals = [], {}
    for agent, answer in on_each(_scaling_heads(answers), lambda head: head.ask(GetAllocations())).items():
        if problem := str(answer) if isinstance(answer, NodeError) else answer.problem:
            problems.append(problem)
        if not isinstance(answer, NodeError):
            allocations += answer.allocations
            if answer.refusal:
                refusals[agent.pool.name] = answer.refusal
            for each in answer.allocations:
                nodes += [
                    _with_health(node, each.unfit.get(node.name), each.gpu_notes.get(node.name))
                    for node in _launched(agent, each)
                ]

    costs = costs or look_at_costs(runner, accounts)
    found, saw_all_costs = costs.found, not costs.problem
    if costs.problem:
        problems.append(costs.problem)
    spent = spent_by_node(seen_receipts(runner.inventory, found), costs.receipts)
    for node in nodes:
        _add_usage(node, jobs)
        # A launched node that its head's ledger lacks has cost nothing yet.
        is_free = node.usd_per_hour == 0 or runner.finder.head_of(node.name)
        node.spent_usd = spent.setdefault(node.name, 0 if is_free else None)

    staying = [node for node in nodes if node.state in (NodeState.UP, NodeState.DRAINED)]
    times_left = [node.seconds_left for node in staying if node.seconds_left is not None]
    return StackStatus(
        stack=runner.inventory.name,
        nodes=nodes,
        allocations=allocations,
        refusals=refusals,
        jobs=jobs,
        ended=dict(collections.Counter(record.state.value for record in records if record.ended).most_common()),
        unfetched=sorted(record.id for record in records if record.unfetched and not record.state.is_active),
        usd_per_hour=_total([each.usd_per_hour for each in found]) if saw_all_costs else None,
        spent_usd=_total(list(spent.values())) if saw_all_costs else None,
        seconds_left=min(times_left, default=None),
        billing_without_a_node=[StrayCost(str(each), each.usd_per_hour) for each in found if _is_stray(each)],
        problems=list(dict.fromkeys(problems)),
    )


def _described(agent: AgentClient, state: NodeState) -> NodeStatus:
    node = agent.node
    return NodeStatus(
        name=node.name,
        pool=agent.pool.name,
        machine_type=node.machine_type or agent.pool.machine_type,
        host=node.host,
        zone=node.zone,
        capacity=node.capacity,
        usd_per_hour=node.usd_per_hour,
        spent_usd=None,
        state=state,
        seconds_left=None,
        cpu=None,
        gpu_use=None,
        gpu_memory=None,
    )


def _scaling_heads(answers: dict[AgentClient, NodeStatus | NodeError]) -> list[AgentClient]:
    return [agent for agent, answer in answers.items() if agent.pool.scaling and isinstance(answer, NodeStatus)]


def _launched(head: AgentClient, allocation: AllocationStatus) -> list[NodeStatus]:
    like = _described(head, NodeState(allocation.phase.value))
    if machine := allocation.machine:
        rented = {name: getattr(machine, name) for name in ("machine_type", "zone", "capacity", "usd_per_hour", "host")}
        return [replace(like, name=name, **rented) for name in allocation.hosts]
    if head.pool.cloud_range:
        like = replace(like, machine_type=None, zone=None, capacity=None, usd_per_hour=None)
    return [replace(like, name=name, host=host) for name, host in allocation.hosts.items()]


def _with_health(node: NodeStatus, unfit: str | None, notes: list[str] | None) -> NodeStatus:
    if unfit:
        node = replace(node, state=NodeState.DRAINED, problem=f"Node {node.name} {unfit}.")
    return replace(node, gpu_notes=notes or [])


def _ask(runner: Runner, agent: AgentClient) -> NodeStatus:
    limits = runner.agent(agent.node.name).ask(GetLimits())
    facts = agent.greet()
    status = _with_health(_described(agent, NodeState.UP), facts.unfit, facts.gpu_notes)
    if leaving := facts.leaving:
        status.state = NodeState.ENDED if leaving.kind is FailureKind.ENDED else NodeState.PREEMPTED
    status.up_seconds = time.time() - limits.started
    status.idle_seconds = max(min(limits.idle_for, status.up_seconds), 0)
    if limits.end:
        status.seconds_left = max(limits.end - time.time(), 0)
    return status


def _silent(agent: AgentClient, error: NodeError) -> NodeStatus:
    status = _described(agent, NodeState.ENDED if isinstance(error, Ended) else NodeState.UNREACHABLE)
    status.problem = str(error)
    return status


def _add_usage(node: NodeStatus, jobs: list[JobRecord]) -> None:
    samples = [job.usage.now[node.name] for job in jobs if node.name in job.usage.now]
    if samples:
        node.cpu = samples[-1].cpu
    if gpus := [gpu for sample in samples for gpu in sample.gpus]:
        node.gpu_use = sum(gpu.use for gpu in gpus) / len(gpus)
        node.gpu_memory = sum(gpu.memory for gpu in gpus)
        node.gpu_memory_total = sum(gpu.memory_total for gpu in gpus)


def _is_stray(resource: CloudResource) -> bool:
    return not resource.started if resource.kind == "instance" else resource.usd_per_hour != 0


def _total(amounts: list[float | None]) -> float | None:
    return None if None in amounts else sum(filter(None, amounts))
