"""How much of a pool a job takes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from gpupool.catalog.gpus import capability
from gpupool.errors import NodeError, SpecError
from gpupool.node.head.allotment import allot
from gpupool.protocol.failures import CLOSED_MESSAGE
from gpupool.protocol.inventory import Pool
from gpupool.protocol.nodes import SlotCounts
from gpupool.protocol.request import JobKind, Shape, SlotKind
from gpupool.protocol.rpc import SurveyPool
from gpupool.runner.nodes.errors import Ended
from gpupool.runner.nodes.group import NodeGroup
from gpupool.runner.options import Options
from gpupool.util.terminal import say
from gpupool.util.units import count


@dataclass(frozen=True)
class PoolHardware:
    """What a request depends on of a pool's nodes. The nodes report it, or for a dry run the definition declares it."""

    slots: dict[str, SlotCounts]
    """Of each node that can take work, the head first."""
    occupied: dict[str, int] = field(default_factory=dict)
    """How many of each node's GPUs other programs are using."""
    has_gpus: bool = False
    capability: float | None = None
    driver: int | None = None

    def sizes(self, kind: SlotKind) -> dict[str, int]:
        """Each node's number of slots of one kind."""
        return {node: slots.of(kind) for node, slots in self.slots.items()}


def shape_for(kind: JobKind, options: Options, hardware: PoolHardware) -> Shape:
    """The slots that a job asks for. Without GPUs it takes a CPU slot on each node, and a Ray job all of them."""
    if kind is JobKind.SERVICE and not options.gpus:
        return Shape(SlotKind.CPU, count=0, nodes=1)
    wants_gpus = any(hardware.sizes(SlotKind.GPU).values()) if options.gpus is None else options.gpus > 0
    slot = SlotKind.GPU if wants_gpus else SlotKind.CPU
    if kind.is_one_process:
        return Shape(slot, options.gpus or 1, nodes=1)
    if options.gpus:
        if (options.nodes or 0) > options.gpus:
            raise SpecError(f"gpus={options.gpus} cannot be spread over nodes={options.nodes}. Ask for fewer nodes.")
        return Shape(slot, options.gpus, options.nodes)
    if wants_gpus:
        free = [size - hardware.occupied.get(node, 0) for node, size in hardware.sizes(slot).items()]
        return Shape(slot, _of_largest(free, options.nodes), options.nodes)
    nodes = options.nodes or len(hardware.slots)
    cpus = _of_largest(list(hardware.sizes(slot).values()), nodes)
    return Shape(slot, cpus if kind is JobKind.RAY else nodes, nodes)


def _of_largest(sizes: list[int], nodes: int | None) -> int:
    """The slots of so many of the largest nodes, or of all."""
    return sum(sorted(sizes, reverse=True)[:nodes])


def declared_hardware(pool: Pool, nodes: list[str], gpus_if_unknown: int) -> PoolHardware:
    """These nodes of a pool by its definition, with no node asked. Each is taken to have the fewest CPUs."""
    gpus = gpus_if_unknown if pool.gpus_per_node is None else pool.gpus_per_node
    slots = dict.fromkeys(nodes, SlotCounts(gpu=gpus, cpu=pool.scaling.cpus if pool.scaling else 1))
    driver = pool.cloud_range.driver if pool.cloud_range else None
    return PoolHardware(slots, has_gpus=bool(gpus), capability=capability(pool.gpu), driver=driver)


def reported_hardware(
    group: NodeGroup, kind: JobKind, options: Options, shares_gpus: bool, refresh: bool = False
) -> PoolHardware:
    """A group's nodes as its head knows them. Raises NodeError if those that work are too few for the job.

    With `shares_gpus`, the GPUs that other programs are using count too. `refresh` looks for missing nodes first.
    """
    if group.pool.kind.is_cluster or group.pool.cloud_range:
        # The head's machine says nothing of the others.
        return declared_hardware(group.pool, group.node_names, gpus_if_unknown=0)
    needs_slots = kind is not JobKind.SERVICE or options.gpus
    if refresh:
        group.refresh_members(pause=0)
    elif needs_slots and len(group.available_slots()) < len(group.agents):
        # Nodes that were missing may be back, but trying a dead one is slow.
        group.refresh_members()
    facts = group.head().facts
    hardware = PoolHardware(group.available_slots(), {}, bool(facts.devices), facts.capability, facts.driver)
    if group.pool.scaling or not needs_slots:
        return hardware
    shape = shape_for(kind, options, hardware)
    if allot(shape, hardware.sizes(shape.slot)) is None:
        if not refresh:
            return reported_hardware(group, kind, options, shares_gpus, refresh=True)
        raise _too_few(group, shape.slot, hardware)
    takes_all_free = shape.slot is SlotKind.GPU and not (options.gpus or kind.is_one_process or shares_gpus)
    return _with_occupied(group, hardware, options.nodes or 1) if takes_all_free else hardware


def _with_occupied(group: NodeGroup, hardware: PoolHardware, nodes: int) -> PoolHardware:
    """Add the GPUs that others are using. If those leave too few nodes, the job asks for all, and waits for them."""
    if group.pool.on_cloud or not any(member.real_gpus for member in group.members):
        return hardware
    occupied = {node: len(slots) for node, slots in group.ask(SurveyPool()).slots.items()}
    sizes = hardware.sizes(SlotKind.GPU)
    free = [size - occupied.get(node, 0) for node, size in sizes.items()]
    if sum(free) == sum(sizes.values()) or len(free) - free.count(0) < nodes:
        return hardware
    total = count(sum(sizes.values()), "GPU")
    say(f"Other programs are using some of pool {group.pool.name}'s {total}, so the job gets {sum(free)}.")
    return replace(hardware, occupied=occupied)


def _too_few(group: NodeGroup, slot: SlotKind, hardware: PoolHardware) -> NodeError:
    pool = group.pool.name
    if leaving := group.head().facts.leaving:
        return Ended(f"Pool {pool} {leaving.message}. `gpupool up` brings it back.")
    if any(member.unavailable == CLOSED_MESSAGE for member in group.members):
        return NodeError(f"Pool {pool} {CLOSED_MESSAGE}.")
    reasons = "".join(f" {member.name} {member.unavailable}." for member in group.members if member.unavailable)
    have = f"{count(sum(hardware.sizes(slot).values()), slot.upper())} on {count(len(hardware.slots), 'working node')}"
    return NodeError(f"Pool {pool} has {have}, too few for this job.{reasons} Ask for less, or run `gpupool up`.")
