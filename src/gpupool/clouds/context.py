"""What a cloud's `declare` is given, and what it gives back."""

from __future__ import annotations

import datetime
import functools
import time
from dataclasses import dataclass, field
from typing import Any

import pulumi

from gpupool.catalog.machine import Machine
from gpupool.clouds.contract import ID_TAG, OWNER_TAG, POOL_TAG, STACK_TAG, Landing, group_name
from gpupool.clouds.memory import Memory
from gpupool.images.compatibility import driver_to_install
from gpupool.images.user_data import Watch, render_cloud_init, render_setup
from gpupool.keys import ssh_key
from gpupool.names import label_value
from gpupool.placement import Group, Placement, PoolPlacement
from gpupool.spec import ImageSpec, PoolSpec
from gpupool.units import finite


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
        seconds = placed.spec.reserve_for or self.placement.spec.ttl
        end = time.time() + seconds
        stamp = datetime.datetime.fromtimestamp(end, datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        return self.sticky(self.name_of("reservation-end", placed), stamp, seconds, expires=end)

    def host_key(self, node: str) -> tuple[str, str]:
        return ssh_key(self.seed, f"host {node}")

    def user_data(self, placed: Placed, node: str) -> str:
        """It holds the host key: pass it on as a secret."""
        watch = Watch(
            placed.spec.cloud,
            spot=placed.landing.capacity == "spot",
            lifetime=finite(self.placement.lifetime),
            idle_seconds=finite(self.placement.spec.idle_seconds(placed.spec)),
        )
        return render_cloud_init(placed.setup, watch, ssh_key(self.seed, "client")[1], self.host_key(node))


@dataclass
class Declared:
    nodes: dict[str, dict[str, pulumi.Input[Any]]] = field(default_factory=dict)
    """By node name: `host`, `private_host` and `instance_id`."""
    reservations: dict[str, pulumi.Input[str]] = field(default_factory=dict)
    """By pool name, for those that the stack creates."""
    storage: dict[str, Any] | None = None
    backstop: float | None = None
