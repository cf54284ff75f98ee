"""Checks a pool's definition against its cluster, and gets Slurm's estimate of its start."""

from __future__ import annotations

import math
import shlex
import time

from gpupool.clouds.slurm.allocator import size_arguments
from gpupool.clouds.slurm.commands import Estimate, Slurm, SlurmNode
from gpupool.errors import suggest
from gpupool.node.head.scaling.allocator import AllocatorError
from gpupool.placement.machines import wanted_gpus
from gpupool.spec import PoolSpec
from gpupool.spec.model import BadField
from gpupool.util.units import NEVER, count, show_duration


def sbatch_arguments(spec: PoolSpec) -> list[str]:
    """What a definition asks of sbatch, whatever the number of nodes."""
    gpus = wanted_gpus(spec)
    minutes = spec.time_limit and ("UNLIMITED" if spec.time_limit == NEVER else math.ceil(spec.time_limit / 60))
    options = {
        "partition": spec.partition,
        "account": spec.account,
        "qos": spec.qos,
        "time": minutes,
        "gres": gpus and ":".join(filter(None, ["gpu", spec.gpu, str(gpus)])),
        "cpus-per-task": spec.cpus,
        "mem": spec.memory and f"{math.ceil(spec.memory * 1024)}M",
    }
    own = [f"--{name}={value}" for name, value in options.items() if value]
    return [*own, *(word for line in spec.sbatch for word in shlex.split(line))]


def _in_partition(spec: PoolSpec, nodes: list[SlurmNode]) -> list[SlurmNode]:
    """The machines of the pool's partitions. With none named it is all, since a cluster may choose by the request."""
    known = sorted({node.partition for node in nodes})
    named = spec.partition.split(",") if spec.partition else known
    if unknown := [name for name in named if name not in known]:
        raise BadField(f"the cluster has no partition {unknown[0]}. {suggest(unknown[0], known)}", "partition")
    return [node for node in nodes if node.partition in named]


def _with_gpus(spec: PoolSpec, nodes: list[SlurmNode], where: str) -> list[SlurmNode]:
    def gpus_of(node: SlurmNode) -> int:
        return node.gpus.get(spec.gpu, 0) if spec.gpu else sum(node.gpus.values())

    wanted, most = wanted_gpus(spec), max(map(gpus_of, nodes))
    types = sorted({name for node in nodes for name in node.gpus})
    if most >= wanted:
        return [node for node in nodes if gpus_of(node) >= wanted]
    if most:
        raise BadField(f"{where} has at most {most} on a node, not {wanted}. Ask for less, on more nodes", "gpu")
    if not types:
        raise BadField(f"{where} has no GPUs. Name another `partition`", "gpu")
    if types == [""]:
        raise BadField(f"{where} does not name its GPUs' types. Write `gpus_per_node: {wanted}` instead", "gpu")
    raise BadField(f"{where} has no {spec.gpu}. {suggest(str(spec.gpu), filter(None, types))}", "gpu")


def _check_sizes(spec: PoolSpec, nodes: list[SlurmNode], where: str) -> None:
    cpus, memory = max(node.cpus for node in nodes), max(node.memory_mib for node in nodes) / 1024
    if (spec.cpus or 0) > cpus:
        raise BadField(f"{where} has at most {cpus} on such a node, not {spec.cpus}. Ask for less", "cpus")
    if (spec.memory or 0) > memory:
        raise BadField(
            f"{where} has at most {memory:.1f}GB on such a node, not {spec.memory:g}GB. Ask for less", "memory"
        )
    if spec.nodes > (machines := len({node.name for node in nodes})):
        raise BadField(f"{where} has {count(machines, 'such node')}, not {spec.nodes}. Ask for fewer", "nodes")
    # A QOS may lift the partition's limit, so with one it is left to Slurm.
    longest = max(node.longest_limit or NEVER for node in nodes)
    if (spec.time_limit or 0) > longest and not spec.qos:
        raise BadField(
            f"{where} allows {show_duration(longest)}. Ask for that: a longer job goes on in the next", "time_limit"
        )


def _start(estimate: Estimate) -> str:
    if estimate.starts_at is None:
        return "Slurm gives no estimate"
    wait = estimate.starts_at - time.time()
    if wait < 60:
        return "Slurm expects it to start at once"
    moment = time.strftime("%a %H:%M", time.localtime(estimate.starts_at))
    return f"Slurm expects it to start in {show_duration(wait)}, on {moment}"


def check(spec: PoolSpec, slurm: Slurm) -> list[str]:
    """The plan's lines on a pool. Raises BadField if its cluster would never run it, and AllocatorError."""
    where = f"the partition {spec.partition}" if spec.partition else "the cluster"
    nodes = _with_gpus(spec, _in_partition(spec, slurm.nodes()), where)
    _check_sizes(spec, nodes, where)
    arguments, least = sbatch_arguments(spec), max(spec.nodes, 1)
    smallest = slurm.estimate([*arguments, *size_arguments(least)])
    lines = [f"{count(least, 'node')}: {_start(smallest)}"]
    if spec.size > least:
        # Several smaller allocations may still fill the range.
        try:
            outlook = _start(slurm.estimate([*arguments, *size_arguments(spec.size)]))
        except AllocatorError as error:
            outlook = f"not for one job. {error}"
        lines.append(f"{count(spec.size, 'node')}: {outlook}")
    if smallest.cpus and not spec.cpus and smallest.cpus // least < 2 * wanted_gpus(spec):
        lines.append(
            f"A node gets {count(smallest.cpus // least, 'CPU')}, which may starve its GPUs. `cpus` asks for more."
        )
    return lines
