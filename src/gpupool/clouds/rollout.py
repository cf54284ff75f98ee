"""Takes a stack's limits to the nodes that run, over SSH and with no agent."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from gpupool.errors import NodeError
from gpupool.node import set_limits, watchdog
from gpupool.protocol.codec import decode
from gpupool.protocol.inventory import Limits, Node, Pool
from gpupool.protocol.nodes import LimitsStatus
from gpupool.runner.nodes.deadlines import LimitedNode, settle
from gpupool.runner.nodes.session import Answer, NoAnswer, run_session
from gpupool.util.units import NEVER

log = logging.getLogger(__name__)

AT_ONCE = 32
LIFT_SECONDS = 10


@functools.cache
def watchdog_source() -> str:
    """The text of the watchdog, which cloud nodes run as one file."""
    return Path(watchdog.__file__).read_text(encoding="utf-8")


class DesiredLimits(BaseModel):
    """The limits that a stack's nodes should hold. It is stored."""

    limits: Limits
    pools: list[Pool]
    watchdog_digest: str | None = None
    watch_additions: dict[str, str | float] = {}
    """What the watchdog's settings lack on a leased node of an earlier release."""

    @property
    def nodes(self) -> list[Node]:
        """The nodes of all pools."""
        return [node for pool in self.pools for node in pool.nodes]

    def is_tighter_than(self, before: DesiredLimits) -> bool:
        """Whether a node that kept the limits of `before` could outlive these."""
        idle_before = {pool.name: pool.idle_seconds for pool in before.pools}
        pairs = [(self.limits.ttl_seconds, before.limits.ttl_seconds), (self._affordable, before._affordable)]
        pairs += [(pool.idle_seconds, idle_before[pool.name]) for pool in self.pools if pool.name in idle_before]
        return any(_is_lower(new, old) for new, old in pairs)

    @property
    def _affordable(self) -> float | None:
        rate = sum(node.ceiling_usd_per_hour or 0 for node in self.nodes if not node.budget_usd)
        return self.limits.budget_usd / rate if self.limits.budget_usd and rate else None


def _is_lower(new: float | None, old: float | None) -> bool:
    return (new or NEVER) < (old or NEVER)


class Rollout:
    """One visit to a stack's nodes: it reads what each holds, and then writes what they should share."""

    def __init__(self, wanted: DesiredLimits, client_key: str) -> None:
        self.wanted = wanted
        self._client_key = client_key
        self.missed: dict[str, str] = {}
        """Why, for each node that keeps its old limits."""
        self.outdated: dict[str, str] = {}
        """Why, for each node that has the limits and keeps an earlier release's watchdog."""
        self._pools = {node.name: pool for pool in wanted.pools for node in pool.nodes}
        self._held: dict[str, LimitsStatus] = {}
        self._not_running: set[str] = set()

    def apply(self, before: DesiredLimits | None, running: Sequence[str]) -> bool:
        """Give every node its limits, and return whether they got tighter.

        `running` are the launch ids of the nodes that ran already, which `before` may lack.
        """
        nodes = self.wanted.nodes
        earlier = before.nodes if before else []
        launched = {*running, *(node.launch_id for node in earlier)}
        new = [node for node in nodes if node.launch_id and node.launch_id not in launched]
        _on_each([node for node in nodes if node not in new], self._read)
        # A new node has its limits from its user-data. It needs a visit only to join a run that is under way.
        if self._held and (self.wanted.limits.ttl_seconds or self.wanted.limits.budget_usd):
            give_up_at = time.monotonic() + watchdog.BOOT_SECONDS
            _on_each(new, lambda node: self._read_once_booted(node, give_up_at))
        members = [
            LimitedNode(node, self._pools[node.name].idle_seconds, self._held.get(node.name))
            for node in nodes
            if node.name not in self._not_running
        ]
        present = {node.launch_id for node in nodes}
        departed = [node for node in earlier if node.launch_id and node.launch_id not in present]
        changes = settle(self.wanted.limits, members, time.time(), departed)
        changed = [node for node in nodes if node.name in changes]
        _on_each(changed, lambda node: self._ask(node, changes[node.name].as_stored()))
        if before:
            return self.wanted.is_tighter_than(before)
        # Only the nodes themselves know what an earlier release, or a stack with no limits, gave them.
        pairs = [(limits, self._held[name]) for name, limits in changes.items()]
        return any(
            _is_lower(new.deadline, old.deadline) or _is_lower(new.idle_seconds, old.idle_seconds) for new, old in pairs
        )

    def lift(self) -> None:
        """Take the limits off the local and ssh nodes that answer soon."""
        none = {"deadline": None, "extension": 0, "idle_seconds": None}
        hosts = [node for node in self.wanted.nodes if not self._pools[node.name].on_cloud]
        _on_each(hosts, lambda node: self._ask(node, none, LIFT_SECONDS))

    def _read(self, node: Node) -> None:
        answer = self._ask(node, {})
        if answer is None:
            return
        if answer.get("limits"):
            self._held[node.name] = decode(LimitsStatus, answer["limits"])
        elif answer.get("ended") or not self._pools[node.name].on_cloud:
            self._not_running.add(node.name)
        else:
            self.missed[node.name] = "it is still booting"

    def _read_once_booted(self, node: Node, give_up_at: float) -> None:
        self._read(node)
        while node.name in self.missed and time.monotonic() < give_up_at:
            time.sleep(2)
            del self.missed[node.name]
            self._read(node)

    def _ask(self, node: Node, changes: Mapping[str, object], seconds: float | None = None) -> Answer | None:
        """The node's answer, or None with the cause in `missed`."""
        pool = self._pools[node.name]
        order: dict[str, object] = {"root": node.root, "changes": changes, "watchdog": None}
        if changes and pool.on_cloud:
            # The additions are a lease's settings. A node with a limit on its run has no lease.
            additions = {} if pool.kind.has_run_limit else self.wanted.watch_additions
            order["watchdog"] = {"source": watchdog_source(), "additions": additions}
        code = Path(set_limits.__file__).read_text(encoding="utf-8")
        try:
            answer = run_session(pool, node, code, order, [seconds], self._client_key)
        except (NoAnswer, NodeError) as error:
            log.info("The limits did not reach %s: %s", node.name, error)
            answer = {"failed": str(error)}
        if "failed" in answer:
            self.missed[node.name] = answer["failed"]
            return None
        if "outdated" in answer:
            self.outdated[node.name] = answer["outdated"]
        return answer


def _on_each(nodes: Sequence[Node], visit: Callable[[Node], object]) -> None:
    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(visit, nodes))
