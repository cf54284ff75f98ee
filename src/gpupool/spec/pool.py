"""The definition of a pool."""

from __future__ import annotations

import ipaddress
import re
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from gpupool.catalog.gpus import canonical_gpu
from gpupool.catalog.kinds import KINDS, LOCAL, KindName, kinds_taking
from gpupool.spec.image import ImageSpec, find_image
from gpupool.spec.model import BadField, Duration, Lower, Model, OneOrMany, Size, Text, beside_definition, matching
from gpupool.spec.slurm import SbatchOptions, TimeLimit
from gpupool.spec.volumes import NodeFolder
from gpupool.util.units import any_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from gpupool.spec.arguments import PoolArguments

MAX_NODES = 1000
"""The most nodes that one stack may have, over all its pools. The benchmark `nodes` has one head drive so many."""
MAX_LOCAL_NODES = 64
DEFAULT_RELEASE_SECONDS = 300
BAKED_DISK_GB = 100
"""The disk that a baked image is made from. No smaller one can boot from it."""
ADDRESS = r"(?:(\w[\w.@-]*)@)?(\w[\w.-]*|\[[0-9a-fA-F]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*(?:%[\w.-]+)?\])(?::(\d{1,5}))?"

_KEYS_OF_SOME_KINDS = list(dict.fromkeys(key for kind in KINDS.values() for key in kind.keys))


def split_address(address: str) -> tuple[str | None, str, int | None]:
    """Split an SSH address into its user, host and port. A malformed one raises ValueError."""
    login, at, host = address.rpartition("@")
    if host.count(":") > 1 and not host.startswith("["):
        address = f"{login}{at}[{host}]"  # an IPv6 address, as ssh itself takes it
    match = re.fullmatch(ADDRESS, address, re.ASCII)
    if not match or not 0 < int(match[3] or 22) < 65536:
        raise ValueError("is not an SSH address. Write host, user@host, user@host:port or [IPv6 address]:port")
    return match[1], match[2].strip("[]"), int(match[3]) if match[3] else None


def _address(text: str) -> str:
    split_address(text.strip())
    return text.strip()


def _address_range(text: str) -> str:
    try:
        return str(ipaddress.IPv4Network(text.strip(), strict=False))
    except ValueError:
        raise ValueError("is not an IPv4 address or range. Write it like 203.0.113.0/24") from None


def _no_repeats(values: list[str]) -> list[str]:
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"has {value} twice. Keep one")
        seen.add(value)
    return values


def check_node_count(nodes: int, key: str) -> None:
    """Refuse more nodes than a stack may have."""
    if nodes > MAX_NODES:
        raise BadField(f"{nodes:,} nodes are too many: a stack holds {MAX_NODES:,}. Use several stacks", key)


def _capacity(value: object) -> object:
    if not isinstance(value, str):
        return value
    return re.sub(r"^(on|flex)[ _]?(demand|start)$", r"\1-\2", value.strip().lower())


def _devices(value: object) -> object:
    """Accept one device, and several as CUDA_VISIBLE_DEVICES lists them."""
    return str(value).split(",") if isinstance(value, str | int) else value


Distinct = AfterValidator(_no_repeats)
Address = Annotated[str, AfterValidator(_address)]
Device = Annotated[str, matching(r"\d{1,3}|(GPU|MIG)-[\w/-]+", "a GPU's index, its UUID or a MIG name")]
Word = Annotated[str, matching(r"[a-z0-9][a-z0-9.-]*", "a name that clouds use", lower=True)]
Words = Annotated[list[Word], OneOrMany, Distinct]
CloudId = Annotated[str, matching(r"[\w/][\w.:/@+=,-]*", "a name or id that clouds use")]
_SCHEMES = "|".join(kind.bucket_scheme for kind in KINDS.values() if kind.bucket_scheme)
BUCKET = rf"({_SCHEMES})://[a-z0-9][a-z0-9._-]+(/[\w./-]*)?"
Bucket = Annotated[str, matching(BUCKET, "a bucket. Write it like s3://name or gs://name/folder")]
SlurmName = Annotated[str, matching(r"\w[\w.,+@-]*", "a name that Slurm uses")]
_RANGE = r"\s*(\d{1,9})\s*\.\.\s*(\d{1,9})\s*"
_COUNT_OR_RANGE = WithJsonSchema(
    {
        "type": ["integer", "string"],
        "title": "count or range",
        "minimum": 0,
        "maximum": MAX_NODES,
        "pattern": f"^{_RANGE}$",
    }
)
Capacity = Annotated[Literal["on-demand", "spot", "flex-start", "reserved"], BeforeValidator(_capacity)]
Tags = dict[Annotated[str, matching(r"(?!gpupool-|aws:)[\w .:/=+@-]{1,63}", "a tag's name")], Text]


class PoolSpec(Model):
    """The definition of a pool: a number of like nodes, on a cloud, a Slurm cluster, SSH hosts or this machine."""

    cloud: Annotated[KindName, Lower] = Field(LOCAL, description="Where it runs.")
    nodes: Annotated[int, _COUNT_OR_RANGE] = Field(
        1,
        ge=0,
        description="How many like nodes, or a range such as `0..4`. On ssh it is one a host; on Slurm `2` is `0..2`.",
    )
    max_nodes: int | None = Field(
        None,
        ge=1,
        json_schema_extra={"maximum": MAX_NODES},
        description="The pool sizes itself between `nodes` and this, as its jobs need.",
    )
    release_after: Duration = Field(
        DEFAULT_RELEASE_SECONDS, description="In a range, an idle node above the least goes after this."
    )
    gpu: str | None = Field(None, description="The GPU type. `h100:8` also sets gpus_per_node.")
    gpus_per_node: int | None = Field(
        None, ge=0, le=64, description="Default: 1 with a GPU type; else none, or all that an ssh host has."
    )
    devices: Annotated[list[Device], BeforeValidator(_devices), Distinct] = Field(
        [],
        max_length=64,
        description="The only GPUs to use on each host: indices as in nvidia-smi, UUIDs or MIG names.",
    )
    image: Annotated[ImageSpec, BeforeValidator(find_image)] | None = Field(
        None, description="A mapping, a file, or a saved environment's name. Default: mirror the caller's."
    )
    bake: bool = Field(False, description="Boot from a machine image that is made once, with all of `image` installed.")
    machine_type: Word | None = Field(None, description="Default: the cheapest that fits.")
    fallback_machine_types: Words = Field([], description="Tried when machine_type is out of stock.")
    machine_image: CloudId | None = Field(
        None, description="Your own Ubuntu image, with a driver: an AMI, an SSM parameter or a GCP image path."
    )
    memory: Size | None = Field(None, description="The least RAM on a node.")
    cpus: int | None = Field(None, ge=1, le=2048, description="The fewest vCPUs on a node.")
    disk: Size = Field(200, description="The boot disk.")
    regions: Words = Field([], description="Regions or city codes, in order of preference.")
    zones: Words = Field([], description="Zones, in order of preference, in place of regions.")
    placement: Annotated[Literal["pack", "spread"], Lower] = Field(
        "pack", description="One zone, so that a job can span nodes; or evenly over the regions."
    )
    capacity: Annotated[list[Capacity], OneOrMany, Distinct] = Field(
        [], description="In order of preference. Default: reserved with a reservation, else on-demand."
    )
    reservation: CloudId | None = Field(None, description="An existing reservation or Capacity Block, or `create`.")
    reserve_for: Duration | None = Field(
        None, description="When a created reservation ends. Default: the ttl. A budget can end it sooner."
    )
    project: CloudId | None = Field(None, description="The GCP project. Default: that of your credentials.")
    subnet: CloudId | None = Field(None, description="An existing subnet. Default: a network of the stack's own.")
    private: bool = Field(False, description="No public addresses. Needs a subnet with NAT.")
    jump: Address | None = Field(None, description="An SSH jump host, reached with your own SSH settings.")
    ssh_from: Annotated[list[Annotated[str, AfterValidator(_address_range)]], OneOrMany] = Field(
        ["0.0.0.0/0"], min_length=1, description="The addresses that may reach port 22."
    )
    instance_profile: CloudId | None = Field(None, description="An existing AWS instance profile's name.")
    service_account: CloudId | None = Field(None, description="An existing GCP service account's email.")
    buckets: Annotated[list[Bucket], OneOrMany, Distinct] = Field([], description="What jobs may read and write.")
    tags: Tags = Field({}, description="Tags or labels for the pool's resources.")
    hosts: Annotated[list[Address], OneOrMany, Distinct] = Field(
        [], json_schema_extra={"maxItems": MAX_NODES}, description="The machines of an ssh pool, as user@host:port."
    )
    private_hosts: list[Annotated[str, matching(r"[\w:][\w.:-]*", "a host's name or address")]] = Field(
        [], description="Where the hosts reach each other, in the same order. Default: where you reach them."
    )
    login: Address | None = Field(None, description="A Slurm cluster's login node. Left out, it is this machine.")
    partition: SlurmName | None = Field(None, description="Slurm's partition. Default: the cluster's.")
    account: SlurmName | None = Field(None, description="Slurm's account. Default: yours.")
    qos: SlurmName | None = Field(None, description="Slurm's quality of service. Default: the account's.")
    time_limit: TimeLimit | None = Field(None, description="How long an allocation lasts. Default: the partition's.")
    sbatch: SbatchOptions = Field([], description="Further options for sbatch, such as `--constraint=a100`.")
    setup: Annotated[list[Text], OneOrMany] = Field(
        [], description="Lines of bash, such as `module load cuda`, that run first on the login node and on each node."
    )
    folder: NodeFolder | None = Field(
        None, description="Where on the cluster's shared disk gpupool makes its `.gpupool`. Default: your home."
    )
    trusted_network: bool = Field(
        False, description="Allow jobs that open ports through which the cluster's other users could run code."
    )
    identity_file: Text | None = Field(None, description="A private key. Default: your own SSH settings.")
    python: Text | None = Field(None, description="An interpreter on the nodes, used as it is.")
    cache: NodeFolder | None = Field(
        None, description="The folder in which each node makes its data cache. Default: on the node's fastest disk."
    )
    cache_size: Size | None = Field(
        None, description="The most that a node's data cache keeps. Default: a share of its disk."
    )

    if TYPE_CHECKING:

        def __init__(self, **fields: Unpack[PoolArguments]) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _split_gpu_count(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        gpu = data.get("gpu")
        if not isinstance(gpu, str) or ":" not in gpu:
            return data
        gpu_type, _, number = (part.strip() for part in gpu.partition(":"))
        if not re.fullmatch("[0-9]{1,2}", number):
            raise BadField(f"{gpu!r} should be a type and a count, as in h100:8", "gpu")
        if str(data.get("gpus_per_node") or number) != number:
            raise BadField(f"{gpu!r} disagrees with gpus_per_node. Keep one of them", "gpu")
        return {**data, "gpu": gpu_type, "gpus_per_node": number}

    @model_validator(mode="before")
    @classmethod
    def _split_range(cls, data: object) -> object:
        if not (
            isinstance(data, dict) and isinstance(nodes := data.get("nodes"), str) and not nodes.strip().isdecimal()
        ):
            return data
        if not (match := re.fullmatch(_RANGE, nodes, re.ASCII)):
            raise BadField(f"{nodes[:40]!r} should be a number, or a range such as 0..4", "nodes")
        if str(data.get("max_nodes") or match[2]) != match[2]:
            raise BadField(f"{nodes!r} disagrees with max_nodes. Keep one of them", "nodes")
        if int(match[2]) == 0:
            raise BadField(f"{nodes!r} has no room for a node. Write it like 0..4", "nodes")
        return {**data, "nodes": int(match[1]), "max_nodes": int(match[2])}

    @field_validator("gpu")
    @classmethod
    def _known_gpu(cls, gpu: str, info: ValidationInfo) -> str:
        if not KINDS[info.data.get("cloud", LOCAL)].is_cluster:
            return canonical_gpu(gpu)
        if not re.fullmatch(r"\w[\w.+-]*", gpu.strip(), re.ASCII):
            raise ValueError("is not a type of GPU. Spell it as `sinfo -o %G` does")
        return gpu.strip()

    @field_validator("identity_file")
    @classmethod
    def _absolute(cls, path: str) -> str:
        return path if path.startswith("~") else str(beside_definition(path).absolute())

    @model_validator(mode="after")
    def _fits_its_kind(self) -> PoolSpec:
        kind = KINDS[self.cloud]
        for key in _KEYS_OF_SOME_KINDS:
            if key not in kind.keys and getattr(self, key) != PoolSpec.model_fields[key].default:
                needs = f"needs `cloud: {any_of(kinds_taking(key))}`, and this is {self.cloud}"
                raise BadField(f"a range {needs}", "nodes") if key == "max_nodes" else BadField(needs, key)
        self._check_range()
        if self.gpu and self.gpus_per_node == 0:
            raise BadField(f"is 0, but gpu is {self.gpu}. Give a count, or leave out gpu", "gpus_per_node")
        if self.python and self.image and self.image.names_environment:
            raise BadField("is used as it is, so the image can name no packages. Keep one of them", "python")
        if kind.is_cluster and self.image and self.image.container:
            raise BadField(
                "is a container, which would run outside Slurm's allocation. Name pip or conda packages", "image"
            )
        if kind.is_local and self.size > MAX_LOCAL_NODES:
            raise BadField(f"{self.size} is too many for one machine. Use at most {MAX_LOCAL_NODES}", "nodes")
        if kind.has_hosts:
            self._check_hosts()
        check_node_count(self.size, "hosts" if kind.has_hosts else "nodes")
        if self.devices:
            self._check_devices()
        if kind.on_cloud:
            self._check_capacity()
            self._check_location()
        return self

    @property
    def size(self) -> int:
        """How many nodes run its jobs, at most."""
        return self.max_nodes or self.nodes

    def _check_range(self) -> None:
        if self.max_nodes is None and not self.nodes:
            raise BadField("0 should be 1 or more, or a range such as 0..4", "nodes")
        if self.max_nodes is None and KINDS[self.cloud].is_cluster:
            # Nobody should hold a shared cluster's nodes idle without having said so.
            self.nodes, self.max_nodes = 0, self.nodes
        if self.nodes > self.size:
            raise BadField(f"{self.nodes}..{self.size} starts above its end. Write the fewest nodes first", "nodes")
        if self.max_nodes is None and self.release_after != DEFAULT_RELEASE_SECONDS:
            raise BadField("goes only with a range, as in `nodes: 0..4`", "release_after")

    def _check_hosts(self) -> None:
        if not self.hosts:
            raise BadField("an ssh pool needs them, as in `hosts: [me@gpu1, me@gpu2:2222]`", "hosts")
        if "nodes" in self.model_fields_set and self.nodes != len(self.hosts):
            raise BadField(f"is {self.nodes}, but there are {len(self.hosts)} hosts. Leave it out", "nodes")
        if self.private_hosts and len(self.private_hosts) != len(self.hosts):
            raise BadField(f"needs one entry for each of the {len(self.hosts)} hosts", "private_hosts")
        self.nodes = len(self.hosts)

    def _check_devices(self) -> None:
        sharing = self.size if KINDS[self.cloud].is_local else 1
        if self.gpus_per_node is None:
            self.gpus_per_node = max(len(self.devices) // sharing, 1)
        needed = self.gpus_per_node * sharing
        if needed > len(self.devices):
            raise BadField(
                f"lists {len(self.devices)}, and the pool needs {needed}. List more, or ask for less", "devices"
            )

    def _check_capacity(self) -> None:
        self.capacity = self.capacity or ["reserved" if self.reservation else "on-demand"]
        if "reserved" in self.capacity and not self.reservation:
            raise BadField("lists reserved. Add `reservation:` with its id, or `create`", "capacity")
        if self.reservation and "reserved" not in self.capacity:
            raise BadField("would go unused. Add reserved to `capacity`", "reservation")
        if self.reserve_for and self.reservation != "create":
            raise BadField("goes only with `reservation: create`", "reserve_for")
        if self.placement == "spread" and (self.subnet or self.reservation not in (None, "create")):
            raise BadField("cannot be spread: a subnet or reservation lies in one region. Use pack", "placement")
        if self.max_nodes and self.placement == "spread":
            raise BadField("cannot be spread: a pool that sizes itself lies in one region. Use pack", "placement")
        if self.max_nodes and self.reservation == "create":
            problem = (
                "would bill for every node of the range, used or not. Give `nodes` one number, or name an existing one"
            )
            raise BadField(problem, "reservation")
        if self.fallback_machine_types and not self.machine_type:
            raise BadField("needs a machine_type to fall back from", "fallback_machine_types")
        if self.disk < 75:
            raise BadField(f"{self.disk:g}GB is too small for a GPU image. Use 75GB or more", "disk")
        if self.bake and self.disk < BAKED_DISK_GB:
            raise BadField(f"{self.disk:g}GB is too small for a baked image. Use {BAKED_DISK_GB}GB or more", "disk")

    def _check_location(self) -> None:
        if self.regions and self.zones:
            raise BadField("already tell the regions. Keep one of zones and regions", "zones")
        if self.private and not self.subnet:
            raise BadField("needs an existing `subnet` with NAT, and `jump` unless you are on its VPN", "private")
        if self.buckets and (self.instance_profile or self.service_account):
            raise BadField("cannot be granted to an identity of your own. Grant them there", "buckets")
        scheme = f"{KINDS[self.cloud].bucket_scheme}://"
        if foreign := [bucket for bucket in self.buckets if not bucket.startswith(scheme)]:
            raise BadField(f"{foreign[0]} is on another cloud. This pool takes {scheme} buckets", "buckets")
