"""The resource through which a definition's `users`, and the stack's changed keys, reach running nodes.

Pulumi stores this module's path and the provider's name in state: keep them.
"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import pulumi
import pulumi.dynamic
from pulumi.dynamic import CreateResult, DiffResult, ResourceProvider, UpdateResult
from pydantic import BaseModel, TypeAdapter

from gpupool.clouds.dynamic import Props
from gpupool.errors import NodeError, ProvisionError
from gpupool.protocol.access import AccessSet, SetAccess
from gpupool.protocol.inventory import Inventory, Node, Pool
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.errors import Ended
from gpupool.runner.nodes.group import on_each
from gpupool.util.files import digest_of

if TYPE_CHECKING:
    from gpupool.clouds.context import ClusterContext


class AccessOrder(BaseModel):
    """All that one visit to the nodes needs. It is a secret input, and no output."""

    inventory: Inventory
    client_key: tuple[str, str]
    """The stack's own, private and public. Cloud nodes let it in only while the stack lists no users."""
    host_keys: dict[str, tuple[str, str]]
    """Of the cloud nodes, by name."""
    running: list[str]
    """The `launch_id` of each cloud node that ran before this update. A new one has all this from its user-data."""


class AccessProvider(ResourceProvider):
    """The provider of `AccessResource`. An update that misses a node fails, so the next one visits all again."""

    def create(self, props: Props) -> CreateResult:
        """Take the users' keys to the nodes for the first time."""
        return CreateResult("access", _visit(props, earlier_host_keys={}))

    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        """Report a change if the users, the stack's keys or the nodes differ."""
        return DiffResult(changes=olds["digest"] != news["digest"])

    def update(self, _id: str, olds: Props, news: Props) -> UpdateResult:
        """Take the new keys to the nodes."""
        return UpdateResult(_visit(news, json.loads(olds["host_keys"])))


class AccessResource(pulumi.dynamic.Resource, module="gpupool", name="Access"):
    """Who may log in, in Pulumi's state, with the public host keys that the nodes were last given."""


def _visit(props: Props, earlier_host_keys: Mapping[str, str]) -> Props:
    order = AccessOrder.model_validate_json(props["order"])
    with contextlib.ExitStack() as connections:
        visit = _Visit(order, earlier_host_keys, connections)
        visit.run()
    for line in visit.warnings:
        print(f"gpupool: {line}", file=sys.stderr, flush=True)
    if visit.missed:
        causes = " ".join(map(str, visit.missed))
        raise ProvisionError(f"Some nodes still let in whom they did before. {causes} Run `up` again once they answer.")
    host_keys = {name: key[1] for name, key in order.host_keys.items()}
    return {"digest": props["digest"], "host_keys": json.dumps(host_keys)}


class _Visit:
    """Logs in to all nodes and only then changes them, so that they have different link keys for only a moment."""

    def __init__(
        self, order: AccessOrder, earlier_host_keys: Mapping[str, str], connections: contextlib.ExitStack
    ) -> None:
        self.missed: list[NodeError] = []
        self.warnings: list[str] = []
        self._order = order
        self._earlier_host_keys = earlier_host_keys
        self._connections = connections

    def run(self) -> None:
        inventory = self._order.inventory
        nodes = [(pool, node) for pool in inventory.pools for node in pool.nodes if self._needs_it(pool, node)]
        logins = on_each([self._client(pool, node, "") for pool, node in nodes], self._log_in)
        answers = on_each([each for each in logins.values() if isinstance(each, AgentClient)], self._set)
        for outcome in [*logins.values(), *answers.values()]:
            if isinstance(outcome, NodeError) and not isinstance(outcome, Ended):
                self.missed.append(outcome)
        for agent, answer in answers.items():
            for name in answer.still_let_in if isinstance(answer, AccessSet) else []:
                self.warnings.append(
                    f"{name} can still log in to {agent.node.host}: its ~/.ssh/authorized_keys has that key on a line "
                    "that this stack did not write. Remove the line."
                )

    def _needs_it(self, pool: Pool, node: Node) -> bool:
        return node.launch_id in self._order.running if pool.on_cloud else pool.is_on_hosts

    def _client(self, pool: Pool, node: Node, client_key: str) -> AgentClient:
        inventory = self._order.inventory
        inventory = replace(inventory, keys=replace(inventory.keys, client=client_key))
        if node.host_key:
            # A visit that was cut short has left some nodes with each.
            either = {node.host_key, self._earlier_host_keys.get(node.name, node.host_key)}
            node = replace(node, host_key="\n".join(either))
        return self._connections.enter_context(contextlib.closing(AgentClient(inventory, pool, node)))

    def _log_in(self, agent: AgentClient) -> AgentClient:
        """Connect with the user's own keys, or to a cloud node that does not let those in yet with the stack's."""
        try:
            agent.open()
        except NodeError as error:
            if not (agent.pool.on_cloud and "Permission denied" in str(error)):
                raise
            agent = self._client(agent.pool, agent.node, self._order.client_key[0])
        if not agent.facts.is_current:
            raise NodeError(f"Node {agent.node.name} is running jobs under another release of gpupool.")
        return agent

    def _set(self, agent: AgentClient) -> AccessSet:
        inventory = self._order.inventory
        own = {"gpupool": [self._order.client_key[1]]} if agent.pool.on_cloud else {}
        host_key = self._order.host_keys.get(agent.node.name)
        return agent.ask(SetAccess(logins=inventory.users or own, link_key=inventory.keys.link, host_key=host_key))


def declare_access(
    context: ClusterContext, inventory: Mapping[str, object], client_key: str, running: Sequence[str]
) -> AccessResource | None:
    """Declare the resource, if the stack lists users or ever has. `inventory` has Outputs in it."""
    if not (context.placement.spec.users or context.key_changes):
        return None

    def order_for(stored: dict[str, object]) -> AccessOrder:
        # pydantic makes whole numbers of those that Pulumi hands over as floats.
        known = TypeAdapter(Inventory).validate_python(stored)
        on_clouds = [node.name for pool in known.pools if pool.on_cloud for node in pool.nodes]
        host_keys = {name: context.host_key(name) for name in on_clouds}
        own = client_key, context.client_key
        return AccessOrder(inventory=known, client_key=own, host_keys=host_keys, running=list(running))

    def digest(order: AccessOrder) -> str:
        nodes = [[node.name, node.generation or node.launch_id] for node in order.inventory.nodes]
        return digest_of([order.inventory.users, context.key_changes, nodes])

    # It is a secret, as the inventory's keys are.
    order = pulumi.Output.from_input(dict(inventory)).apply(order_for)
    props = {
        "order": order.apply(AccessOrder.model_dump_json),
        "digest": pulumi.Output.unsecret(order.apply(digest)),
        "host_keys": None,
    }
    options = pulumi.ResourceOptions(parent=context.parent)
    return AccessResource(AccessProvider(), context.name_of("access"), props, options)
