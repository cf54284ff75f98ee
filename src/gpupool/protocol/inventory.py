"""The versioned model of a stack's outputs: all that provisioning and the runner share.

These are plain dataclasses, since every command reads them, and pydantic takes longer to import than one takes to run.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any

from gpupool.catalog.kinds import KindName, PoolKind, kind_of
from gpupool.errors import GpuPoolError
from gpupool.protocol.codec import decode
from gpupool.protocol.scaling import CloudRange, Scaling

FORMAT = 1
OUTPUT = "inventory"


@dataclass(kw_only=True)
class Node:
    """One node: how to reach it, where its folder is, and on a cloud what it is and costs."""

    name: str
    root: str
    """The node's folder. A relative one lies under the login's home."""
    host: str | None = None
    """Where SSH reaches it. None is this machine."""
    port: int | None = None
    user: str | None = None
    host_key: str | None = None
    """None leaves the check to the user's own known_hosts. Several, each on a line, are all accepted."""
    private_host: str = "127.0.0.1"
    """Where the other nodes reach it."""
    region: str | None = None
    zone: str | None = None
    instance_id: str | None = None
    usd_per_hour: float | None = None
    ceiling_usd_per_hour: float | None = None
    """What a budget counts for it: no less than it costs in its region, with its disk and address."""
    budget_usd: float | None = None
    """On the head of a cloud pool: that pool's share of the budget, which the head keeps."""
    machine_type: str | None = None
    """None is that of its pool."""
    capacity: str | None = None
    launch_id: str | None = None
    """Tells a cloud node from one that replaced it. The two may have the same `instance_id`."""
    backstop_seconds: float | None = None
    """How long after its start the cloud itself deletes it, if its kind `has_run_limit`."""
    capacity_ends: float | None = None
    """When the cloud starts to take back the reserved capacity that it stands in, in seconds since the epoch."""
    generation: str | None = None
    """Tells a local or ssh node from an earlier one that had the same folder."""
    first_device: int = 0
    """Where a local node's share of this machine's GPUs starts."""


@dataclass(kw_only=True)
class Pool:
    """Like nodes, with the GPUs and the environment that each has."""

    name: str
    cloud: KindName
    nodes: list[Node]
    """Of a pool that sizes itself, only the head."""
    scaling: Scaling | None = None
    gpu: str | None = None
    gpus_per_node: int | None = 0
    """None is all that each host has."""
    devices: list[str] = field(default_factory=list)
    """The only cards to use on each host, as CUDA_VISIBLE_DEVICES names them. Empty is all."""
    machine_type: str | None = None
    reservation: str | None = None
    project: str | None = None
    image: dict[str, Any] | None = None
    python: str | None = None
    """An interpreter on the nodes to use as it is, in place of a built environment."""
    identity_file: str | None = None
    jump: str | None = None
    idle_seconds: float | None = None
    cache: str | None = None
    """The folder in which each node makes its cache. None leaves the choice to the node."""
    cache_gib: float | None = None
    """The most that a node's cache keeps. None is a share of its disk."""
    setup: list[str] = field(default_factory=list)
    trusted_network: bool = False

    @property
    def kind(self) -> PoolKind:
        """The facts about its kind of pool."""
        return kind_of(self.cloud)

    @property
    def on_cloud(self) -> bool:
        """Whether its nodes are rented machines."""
        return self.kind.on_cloud

    @property
    def is_local(self) -> bool:
        """Whether its nodes are folders on the caller's own machine."""
        return self.kind.is_local

    @property
    def is_on_hosts(self) -> bool:
        """Whether its nodes are folders on other machines that the user has for good, which colleagues can share."""
        return not (self.on_cloud or self.is_local or self.kind.is_cluster)

    @property
    def trusts_network(self) -> bool:
        """Whether its jobs may open ports that anyone who reaches them could use."""
        return self.trusted_network or not self.kind.is_cluster

    @property
    def shares_callers_disk(self) -> bool:
        """Whether its nodes see the caller's files, and so its Python."""
        return self.is_local or (self.kind.is_cluster and not self.nodes[0].host)

    @property
    def cloud_range(self) -> CloudRange | None:
        """What its head launches, if it is on a cloud and sizes itself."""
        return self.scaling.cloud if self.scaling else None

    @property
    def size(self) -> int:
        """How many nodes run its jobs, at most."""
        return self.scaling.most if self.scaling else len(self.nodes)


@dataclass(kw_only=True)
class Keys:
    """A stack's secrets."""

    client: str = field(repr=False)
    """The OpenSSH private key that cloud nodes let in. Empty if they let in the stack's `users` instead."""
    link: str = field(repr=False)
    """A private key and its certificate, in PEM, with which nodes prove themselves to each other."""


@dataclass(kw_only=True)
class Storage:
    """The folder in a bucket where a stack's results outlive its nodes."""

    url: str
    """`s3://bucket/prefix` or `gs://bucket/prefix`."""
    region: str | None = None


@dataclass(kw_only=True)
class Volume:
    """A named folder that outlives jobs and `down`."""

    url: str
    """`s3://bucket/prefix`, `gs://bucket/prefix` or a folder. A relative folder lies under the login's home."""
    region: str | None = None
    """Of its bucket, if that is known."""
    kept_on: KindName | None = None
    """The kind of pool on which gpupool keeps it. None if it is a place of the user's own."""


@dataclass(kw_only=True)
class Limits:
    """What ends a stack's nodes, whatever runs. None is no limit."""

    ttl_seconds: float | None = None
    budget_usd: float | None = None
    """What is left of the budget for the fixed pools, after the share of each that sizes itself."""
    backstop_seconds: float | None = None
    """Where release 0.1.0 kept `Node.backstop_seconds`, for all the nodes that have one."""


@dataclass(kw_only=True)
class Inventory:
    """A stack's pools, keys, buckets and limits: all that a runner needs to use it."""

    format: int = FORMAT
    name: str
    id: str
    """Tells this stack from every other of the same name. Cloud resources are tagged with it."""
    pools: list[Pool]
    keys: Keys
    storage: dict[str, Storage] = field(default_factory=dict)
    """The bucket on each cloud."""
    volumes: dict[str, Volume] = field(default_factory=dict)
    users: dict[str, list[str]] = field(default_factory=dict)
    """The public keys that its nodes let in, by their holder's name."""
    limits: Limits = field(default_factory=Limits)
    images: list[str] = field(default_factory=list)
    """The baked images that its new nodes boot from, and the pushed containers that its pools run."""

    def __post_init__(self) -> None:
        for pool in self.pools:
            if pool.kind.has_run_limit:
                for node in pool.nodes:
                    node.backstop_seconds = node.backstop_seconds or self.limits.backstop_seconds

    @classmethod
    def load(cls, stored: dict[str, Any]) -> Inventory:
        """Read a stored inventory. One of a later format is refused."""
        if stored.get("format", FORMAT) > FORMAT:
            raise GpuPoolError(
                f"This stack's inventory has format {stored['format']}, and this gpupool reads up to {FORMAT}. "
                "Upgrade gpupool."
            )
        return decode(cls, stored)

    @property
    def nodes(self) -> list[Node]:
        """The nodes of all pools."""
        return [node for pool in self.pools for node in pool.nodes]


@dataclass(kw_only=True)
class SharedStack:
    """What a stack leaves on its ssh hosts, so that whoever may log in there can use it with no state."""

    user: str
    owner: str
    """These two are as in `JobRecord`, for whoever last brought it up."""
    inventory: Inventory
    """Only its pools on hosts, with no key to any other. Its `format` is the file's."""

    @classmethod
    def of(cls, inventory: Inventory, user: str, owner: str) -> SharedStack:
        """The part of a stack that is on hosts."""
        pools = [pool for pool in inventory.pools if pool.is_on_hosts]
        part = replace(inventory, pools=pools, keys=replace(inventory.keys, client=""), storage={}, images=[])
        return cls(user=user, owner=owner, inventory=part)

    @classmethod
    def load(cls, text: str) -> SharedStack:
        """Read a stored one. One of a later format is refused."""
        stored = json.loads(text)
        return cls(user=stored["user"], owner=stored["owner"], inventory=Inventory.load(stored["inventory"]))
