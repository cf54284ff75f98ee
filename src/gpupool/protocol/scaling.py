"""A pool that sizes itself. Its head runs no job, and asks for allocations: nodes that come together."""

from __future__ import annotations

from dataclasses import field

from gpupool.protocol.codec import StrEnum
from gpupool.protocol.request import Shape, SlotKind
from gpupool.util.frozen import frozen

DEFAULT_RETRIES = 3
"""What a job gets that names none, since such a pool replaces a lost node."""


@frozen(kw_only=True)
class LaunchTemplate:
    """One way to launch a cloud pool's nodes: a type of machine, as one kind of capacity, in one zone. No secret."""

    machine_type: str
    capacity: str
    zone: str
    usd_per_hour: float | None
    ceiling_usd_per_hour: float | None
    request: str
    """What the cloud is sent, as JSON, without the count, the user-data and the token."""
    placement: str | None
    """The cloud's name for what puts the nodes of one request close together."""
    watch: str
    """The settings of its nodes' watchdog, as JSON."""

    def __str__(self) -> str:
        return f"{self.machine_type} {self.capacity} in {self.zone}"

    @property
    def site(self) -> str:
        """What all the nodes of a job have in common."""
        return f"{self.machine_type} in {self.zone}"


@frozen(kw_only=True)
class CloudRange:
    """What the head of a cloud pool needs to launch its nodes."""

    stack_id: str
    label: str
    """What stands for the pool in tags and names."""
    templates: list[LaunchTemplate]
    """In the order in which they are tried."""
    setups: dict[str, str]
    """The script of a node's first boot, by its type of machine."""
    node_digest: str
    """Of all in the definition whose change asks for new nodes."""
    client_key: str
    """The public keys that its nodes let in, each on a line."""
    driver: int | None
    """The driver that its nodes will have, if the definition tells."""
    disk_bytes: int
    """The size of a node's largest disk."""
    budget_usd: float | None
    """The pool's share of the stack's budget."""
    head_ceiling_usd_per_hour: float
    secret: str
    """The pool's entry in the cloud's secret store."""
    details: dict[str, str] = field(default_factory=dict)
    """What only its own cloud needs."""


@frozen(kw_only=True)
class Scaling:
    """A pool's range, and what its head asks for. The inventory stores it, so a new field needs a default."""

    kind: str
    """The kind of pool, whose package has the allocator."""
    tag: str = ""
    """Tells this pool's allocations from all others of the user's."""
    names: list[str]
    """One for each node of the full pool. A new node gets the first that is free."""
    least: int
    release_after: float | None = None
    """None is never."""
    gpus: int
    cpus: int
    """The fewest that a node has."""
    is_gang: bool = False
    """An allocation has all of a job's nodes, and they go together. Otherwise each node is one, and jobs span them."""
    time_limit: float | None = None
    """How long an allocation lasts, if the definition says."""
    arguments: list[str] = field(default_factory=list)
    """For the allocator, in its own words."""
    has_zones: bool = False
    """A job's nodes come in one request, or beside others of its own. So they are of one type, in one zone."""
    cloud: CloudRange | None = None
    """Set if its nodes are rented machines. Otherwise they share the head's disk."""

    @property
    def most(self) -> int:
        """How many nodes the full pool has."""
        return len(self.names)

    def nodes_for(self, shape: Shape) -> int | None:
        """How many nodes a job takes. None if even the full pool cannot hold it."""
        if not shape.count:
            return 1
        each = self.gpus if shape.slot is SlotKind.GPU else self.cpus
        if not each:
            return None
        nodes = shape.nodes or -(-shape.count // each)
        return nodes if nodes <= self.most and nodes * each >= shape.count else None


def saving_seconds(time_limit: float) -> float:
    """How long before an allocation's end its jobs are stopped, so that they can save."""
    return min(max(time_limit / 10, 30), 300)


class Phase(StrEnum):
    """Where an allocation stands."""

    PENDING = "pending"
    """It has been asked for, and not all its nodes take work yet."""
    LIVE = "up"
    LEAVING = "leaving"
    """It takes no new job, and is given back once it has none."""


@frozen(kw_only=True)
class RentedMachine:
    """The machine of a node that a head has launched on a cloud."""

    machine_type: str
    capacity: str
    zone: str
    usd_per_hour: float | None
    host: str | None
    """Where a client's SSH reaches it."""
    host_key: str


@frozen(kw_only=True)
class AllocationStatus:
    """One allocation, as `gpupool status` shows it."""

    title: str
    """What its allocator calls it, such as "Slurm job 12"."""
    pool: str
    phase: Phase
    hosts: dict[str, str | None]
    """The machine of each of its nodes, once that is known."""
    reason: str | None = None
    """Why it is pending."""
    starts_at: float | None = None
    """Its allocator's estimate, in seconds since the epoch."""
    seconds_left: float | None = None
    machine: RentedMachine | None = None
    unfit: dict[str, str] = field(default_factory=dict)
    gpu_notes: dict[str, list[str]] = field(default_factory=dict)
    """These two are as in `NodeFacts`, by node."""
