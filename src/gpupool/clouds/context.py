"""What a cloud's `declare` is given, and what it gives back."""

from __future__ import annotations

import datetime
import functools
import time
from dataclasses import dataclass, field
from typing import Any

import pulumi

from gpupool.catalog.machine import Machine
from gpupool.clouds.contract import (
    ID_TAG,
    OWNER_TAG,
    POOL_TAG,
    STACK_TAG,
    UNSAVED_TAG,
    Landing,
    group_name,
    shared_account,
)
from gpupool.clouds.memory import Memory
from gpupool.errors import ProvisionError
from gpupool.images.compatibility import driver_to_install
from gpupool.images.user_data import Watch, render_cloud_init, render_setup
from gpupool.keys import ssh_key
from gpupool.names import label_value
from gpupool.placement import Group, Placement, PoolPlacement
from gpupool.spec import ImageSpec, PoolSpec
from gpupool.units import NEVER, finite

# A cloud refuses an end that has passed by the time that it hears of it.
SOONEST_END_SECONDS = 300


def _stamp(moment: float) -> str:
    return datetime.datetime.fromtimestamp(moment, datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass
class Placed:
    """A group of nodes, and where it lands."""

    pool: PoolPlacement
    group: Group
    landing: Landing
    machine: Machine
    clustered: bool
    """Fixed when the group is first made, because changing it would replace the nodes."""
    memory: Memory

    @property
    def spec(self) -> PoolSpec:
        return self.pool.spec

    @property
    def label(self) -> str:
        return self.pool.label_of(self.group)

    @property
    def place(self) -> list[str]:
        """Where to ask the cloud about it: the cloud, with the project on GCP and the region on AWS."""
        return [self.spec.cloud, self.landing.details.get("project", self.landing.region)]

    @property
    def ubuntu(self) -> str:
        return (self.spec.image or ImageSpec()).release

    @property
    def boots_plain_ubuntu(self) -> bool:
        return not self.machine.gpus or bool(driver_to_install(self.spec.image, self.machine.gpu, False))

    @property
    def uses_efa(self) -> bool:
        return self.clustered and bool(self.machine.efa_interfaces)

    @functools.cached_property
    def setup(self) -> str:
        return render_setup(self.spec.image, self.machine, bool(self.spec.machine_image), self.uses_efa)


@dataclass
class Context:
    cluster: str
    id: str
    """Twelve hex digits that last as long as the stack."""
    owner: str
    seed: str = field(repr=False)
    placement: Placement
    parent: pulumi.Resource
    memories: list[pulumi.Resource]

    def name_of(self, role: str, placed: Placed | None = None) -> str:
        """A resource's logical name."""
        return ".".join([self.cluster, *([group_name(placed.pool.name, placed.group.region)] if placed else []), role])

    def tags(self, placed: Placed | None = None) -> dict[str, str]:
        ours = {ID_TAG: self.id, STACK_TAG: label_value(pulumi.get_stack()), OWNER_TAG: self.owner}
        pool = {**placed.spec.tags, POOL_TAG: placed.label} if placed else {}
        return {**self.placement.spec.tags, **pool, **ours}

    def sticky(self, name: str, proposal: Any, basis: Any = None, expires: float | None = None) -> Any:
        return Memory(name, proposal, self.parent, basis, expires=expires).recall()

    def reservation_end(self, placed: Placed) -> str:
        """When the reservation that the stack creates for a group ends: as asked, or sooner for the budget."""
        ends: list[str] = []
        seconds, affordable = placed.spec.reserve_for or self.placement.spec.ttl, self.placement.affordable
        if seconds != NEVER:
            end = time.time() + seconds
            ends.append(self.sticky(self.name_of("reservation-end", placed), _stamp(end), seconds, expires=end))
        if affordable != NEVER:
            end = max(self._reserved_since(placed) + affordable, time.time() + SOONEST_END_SECONDS)
            basis = [affordable, *ends]
            ends.append(self.sticky(self.name_of("reservation-cap", placed), _stamp(end), basis, expires=end))
        return min(ends)

    def _reserved_since(self, placed: Placed) -> float:
        found = shared_account(placed.spec.cloud, placed.spec.project).find(self.id, [placed.landing.region])
        own = [each for each in found if each.kind == "reservation" and each.tags.get(POOL_TAG) == placed.label]
        return min((each.started for each in own if each.started), default=time.time())

    def host_key(self, node: str) -> tuple[str, str]:
        return ssh_key(self.seed, f"host {node}")

    def watch(
        self, placed: Placed, backstop_seconds: float, capacity_ends: float | None, schedule_prefix: str | None = None
    ) -> Watch:
        return Watch(
            placed.spec.cloud,
            spot=placed.landing.capacity == "spot",
            lifetime=finite(self.placement.lifetime),
            idle_seconds=finite(self.placement.spec.idle_seconds(placed.spec)),
            backstop_seconds=backstop_seconds,
            capacity_ends=capacity_ends,
            schedule_prefix=schedule_prefix,
        )

    def user_data(self, placed: Placed, node: str, watch: Watch) -> str:
        """It holds the host key: pass it on as a secret."""
        return render_cloud_init(placed.setup, watch, ssh_key(self.seed, "client")[1], self.host_key(node))


def refuse_to_replace(node: str, start: str, delete: str) -> None:
    """Stop an update that would delete the only copy of some results. `start` and `delete` are the cloud's commands."""
    problem = (
        f"Node {node} is stopped, and its disk has results that were never saved (it is tagged {UNSAVED_TAG}). "
        f"Start it with `{start}`: it saves them and deletes itself. Or give them up with `{delete}`."
    )
    if not pulumi.runtime.is_dry_run():
        raise ProvisionError(problem)
    pulumi.log.warn(f"gpupool: {problem}")


@dataclass
class Declared:
    nodes: dict[str, dict[str, pulumi.Input[Any]]] = field(default_factory=dict)
    """By node name: the fields of the inventory's Node that only the cloud knows, such as `host`."""
    reservations: dict[str, pulumi.Input[str]] = field(default_factory=dict)
    """By pool name, for those that the stack creates."""
    storage: dict[str, Any] | None = None
    running: list[str] = field(default_factory=list)
    """The `launch_id` of each node that ran before this update."""
    backstops: list[pulumi.Resource] = field(default_factory=list)
    watch_additions: dict[str, str | float] = field(default_factory=dict)
    """Settings for today's watchdog on a node that an earlier release launched."""
