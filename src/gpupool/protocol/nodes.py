"""What is said of a node: its settings, what it has, its limits, and how its head sees it."""

from __future__ import annotations

from dataclasses import field

from gpupool.protocol.codec import stored_as
from gpupool.protocol.failures import Failure
from gpupool.protocol.request import SlotKind
from gpupool.protocol.scaling import Scaling
from gpupool.protocol.wire import LAUNCH_PROTOCOL, Message
from gpupool.util.frozen import frozen

Device = int | str
"""A GPU as CUDA_VISIBLE_DEVICES takes it: its index in PCI order, or a MIG instance's name."""
JOINED = "joined.json"
"""The file in which a launched node leaves its `MemberInfo` for its head."""


@frozen()
class HeadFolder:
    """The head of a launched node, whose folder that node sees."""

    name: str
    root: str
    patience: float
    """How many seconds the node stays once the head has gone."""


@frozen()
class BucketAddress:
    """Where a stack keeps its results on one cloud."""

    url: str
    region: str | None


@frozen(kw_only=True)
class NodeSettings:
    """What the inventory says of a node. Each client sends it, and the agent stores it as `settings.json`."""

    name: str
    pool: str
    host: str
    """Where the other nodes reach it."""
    has_peers: bool = field(metadata=stored_as("peers"))
    link_key: str = field(metadata=stored_as("key"), repr=False)

    is_cloud_node: bool = field(metadata=stored_as("boots"))
    """It was booted for this stack, so it has a watchdog and nobody else uses its GPUs."""
    is_local: bool = True
    """It shares the caller's machine, and its ranks run on the CPU if that has too few GPUs."""
    is_on_cluster: bool = False
    """It runs on a scheduler's machine, which other people use too. Its CPUs and GPUs are its own for the time."""
    trusts_network: bool = True
    """Its jobs may open ports that anyone who reaches them could use."""
    gpus: int | None
    """None is all that it has."""
    cpus: int | None = None
    """None is all that it may run on."""
    devices: list[str] = field(default_factory=list)
    """The only GPUs to use. Empty is all."""
    first_device: int
    """Where this node's share of the machine's GPUs starts."""
    machine_gpus: int | None
    """What all the nodes on this machine ask for together."""

    storage: BucketAddress | None
    cache: str | None = None
    cache_gib: float | None = None
    lifetime: float | None
    idle_seconds: float | None
    usd_per_hour: float | None

    scaling: Scaling | None = None
    """Set for the head of a pool that sizes itself."""
    head: HeadFolder | None = None
    """Set for a node that such a head has launched on its own disk."""
    launched_by: str | None = None
    """The name of the head that has launched it on a cloud."""
    port: int | None = None
    """Where it is to listen to other nodes. None is any port."""
    setup: list[str] = field(default_factory=list)
    """Lines of shell that run before its agent starts."""
    rank_variables: dict[str, str] = field(default_factory=dict)
    """Further variables for a distributed job. `{RANK}` in one stands for torchrun's, and `{HOSTS}` for the job's."""


@frozen()
class SlotCounts:
    """How many slots of each kind a node has."""

    gpu: int
    cpu: int

    def of(self, kind: SlotKind) -> int:
        """The number of one kind."""
        return self.gpu if kind is SlotKind.GPU else self.cpu


@frozen(kw_only=True)
class NodeFacts(Message):
    """What an agent says of its node."""

    protocol: int
    launch_protocol: int | None = None
    program: str | None = None
    """The digest of the copy of gpupool that it runs."""
    port: int | None
    """Where it listens to the other nodes."""
    platform: str = ""
    cpus: int
    slots: SlotCounts

    real_gpus: int
    """How many of its GPU slots have a GPU behind them."""
    devices: list[Device]
    gpu_name: str | None = None
    capability: float | None = None
    driver: int | None = None
    driver_fault: str | None = None

    unfit: str | None = None
    """Why its GPUs keep it from taking work."""
    gpu_notes: list[str] | None = None
    """What else NVML has lately shown of them."""
    leaving: Failure | None
    """What its jobs fail with, once it is on its way out."""
    closed: bool | None = None
    """Whether a `down` has closed it to new jobs. None if it cannot be closed."""
    members: list[MemberStatus] | None = None
    """Its nodes, if it is their only head and all take work. That spares a client the asking."""

    @property
    def is_current(self) -> bool:
        """Whether its agent starts jobs the way that this release does."""
        return self.launch_protocol == LAUNCH_PROTOCOL


@frozen(kw_only=True)
class MemberInfo:
    """What a head has to know of one of its nodes. It stores them as `members.json`."""

    name: str
    id: str
    """Tells the node from an earlier one of its name."""
    host: str
    port: int | None
    slots: SlotCounts
    real_gpus: int
    usd_per_hour: float | None
    launch_protocol: int | None = None


@frozen(kw_only=True)
class MemberStatus(MemberInfo):
    """One of a head's nodes, and whether it takes work now."""

    unavailable: str | None = field(metadata=stored_as("trouble"))
    """Why it does not."""

    @property
    def info(self) -> MemberInfo:
        """The part that does not change."""
        return MemberInfo(**{name: value for name, value in vars(self).items() if name != "unavailable"})


@frozen()
class LedgerEntry:
    """One node of a stack's run, as its budget counts it."""

    node: str
    start: float
    price: float
    end: float | None
    """When it was first seen to be gone, which is no sooner than it went."""


@frozen()
class BackstopStatus:
    """When the cloud itself ends a node, and whether it refuses to let the node put that off."""

    expires: float | None = None
    denied: bool = False


@frozen(kw_only=True)
class LimitsStatus(Message):
    """A node's `limits.json`, and how long it has been idle. Times are by the node's clock."""

    started: float
    deadline: float | None
    extension: float
    """The seconds that `extend` has added to the deadline."""
    latest: float | None = None
    """No extension goes past this."""
    idle_seconds: float | None
    ledger: dict[str, LedgerEntry] = field(default_factory=dict)
    idle_for: float = 0
    backstop: BackstopStatus | None = None
    pool_ends: float | None = None
    """On the head of a cloud pool: when its ttl runs out, or its budget does with the nodes that it has now."""

    @property
    def end(self) -> float | None:
        """When the node ends, whatever runs."""
        ends = [self.deadline and self.deadline + self.extension, self.latest, self.pool_ends]
        return min(filter(None, ends), default=None)
