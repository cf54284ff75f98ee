"""The job that `gpupool check` runs, with a rank on every GPU. It times matrix products and all-reduces.

Rank 0 prints what all have measured, after `checkup.MARKER`.
"""

from __future__ import annotations

import importlib.util
import itertools
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gpupool.node.checkup import MARKER, expect
from gpupool.node.host.environments import efa
from gpupool.protocol.codec import to_json

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

T = TypeVar("T")

# The best of so many runs counts, since nothing makes one faster by chance.
RUNS = 10
# On a GPU and on the CPU: the side of the matrices, and the bytes of an all-reduce.
SIDES = {"cuda": 8192, "cpu": 512}
BYTES = {"cuda": 256 << 20, "cpu": 4 << 20}


@dataclass(frozen=True)
class RankSpeed:
    """What one rank has measured by itself."""

    node_rank: int
    device: str
    """Its GPU's number and name, or "CPU"."""
    model: str
    flops: float
    transport: str = ""
    has_efa: bool = False


@dataclass(frozen=True)
class Bandwidth:
    """The bus bandwidth of an all-reduce among all the ranks of some nodes, in bytes a second."""

    node_ranks: list[int]
    speed: float


@dataclass(frozen=True)
class Speeds:
    """What the job has measured."""

    backend: str
    ranks: list[RankSpeed]
    bandwidths: list[Bandwidth]


def node_sets(nodes: int) -> list[list[list[int]]]:
    """The sets of nodes to time, in rounds whose sets share none: each alone, each with the next in a ring, and all.

    A node is in two pairs, so a slow one can be told from its partners.
    """
    rounds = [[[node] for node in range(nodes)]]
    if nodes > 2:
        rounds += [[[node, node + 1] for node in range(first, nodes - 1, 2)] for first in (0, 1)]
        rounds.append([[0, nodes - 1]])
    if nodes > 1:
        rounds.append([list(range(nodes))])
    return rounds


def bus_bandwidth(size: int, seconds: float, ranks: int) -> float:
    """An all-reduce's speed as nccl-tests gives it, which does not depend on the number of ranks."""
    return size / seconds * 2 * (ranks - 1) / ranks


def transport_in(nccl_log: str) -> str:
    """How NCCL says that it joins the ranks, as in "NET/Libfabric (efa), P2P"."""
    ways = sorted(set(re.findall(r" via (NET/[^/\n]+|[A-Z][A-Z0-9]+)", nccl_log)))
    if provider := re.search(r"Selected [Pp]rovider is (\w+)", nccl_log):
        ways = [f"{way} ({provider[1]})" if re.match("NET/.*(Libfabric|OFI)", way) else way for way in ways]
    return ", ".join(ways)


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    import torch

    def timed() -> float:
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    timed()  # it loads libraries and opens connections
    return min(timed() for _ in range(RUNS))


def _own_speed(device: torch.device) -> RankSpeed:
    import torch

    side, is_gpu = SIDES[device.type], device.type == "cuda"
    # The sum is a power of two, which half precision holds exactly.
    ones = torch.ones(side, side, device=device, dtype=torch.float16 if is_gpu else torch.float32)
    expect("A matrix product", (ones @ ones).unique().tolist(), [side])
    flops = 2 * side**3 / _best_seconds(lambda: ones @ ones, device)
    name = f"GPU {os.environ['CUDA_VISIBLE_DEVICES'].split(',')[device.index]}" if is_gpu else "CPU"
    model = torch.cuda.get_device_name(device) if is_gpu else "CPU"
    return RankSpeed(int(os.environ["GROUP_RANK"]), name, model, flops)


def _time_all_reduce(group: ProcessGroup, device: torch.device) -> float:
    import torch
    import torch.distributed as dist

    size, ranks = BYTES[device.type], group.size()
    values = torch.ones(size // 4, device=device)
    dist.all_reduce(values, group=group)
    expect("The all-reduce", values.unique().tolist(), [ranks])
    values.zero_()
    return bus_bandwidth(size, _best_seconds(lambda: dist.all_reduce(values, group=group), device), ranks)


def _bandwidths(node_of: list[int], device: torch.device) -> list[Bandwidth]:
    """Those of the sets whose first rank this is. `node_of` gives each rank's node."""
    import torch.distributed as dist

    own, found = dist.get_rank(), []
    for sets in node_sets(max(node_of) + 1):
        members = [[rank for rank, node in enumerate(node_of) if node in nodes] for nodes in sets]
        # Every rank has to make every group.
        groups = [dist.new_group(ranks) for ranks in members]
        for nodes, ranks, group in zip(sets, members, groups, strict=True):
            if own in ranks and len(ranks) > 1:
                speed = _time_all_reduce(group, device)
                if own == ranks[0]:
                    found.append(Bandwidth(nodes, speed))
        dist.barrier()
    return found


def _gathered(value: T) -> list[T]:
    import torch.distributed as dist

    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def measure(backend: str, log_folder: Path) -> Speeds:
    """Be one rank of the check, over `nccl` on its GPU or over `gloo` on the CPU."""
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(log_folder / "nccl"))
    os.environ.pop("NCCL_DEBUG_SUBSYS", None)
    import torch
    import torch.distributed as dist

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    # Threads that wait for each other on shared cores would time the scheduler.
    torch.set_num_threads(1)
    own = _own_speed(device)
    dist.init_process_group(backend)
    bandwidths = _bandwidths(_gathered(own.node_rank), device)
    log = "".join(path.read_text(errors="replace") for path in log_folder.iterdir())
    own = replace(own, transport=transport_in(log) if backend == "nccl" else "TCP", has_efa=efa.attached())
    speeds = Speeds(backend, _gathered(own), list(itertools.chain(*_gathered(bandwidths))))
    dist.destroy_process_group()
    return speeds


def main() -> None:
    """Measure, over the backend that the first argument names."""
    if not importlib.util.find_spec("torch"):
        sys.exit("The check needs torch. Give the pool an image that has it.")
    with tempfile.TemporaryDirectory() as folder:
        speeds = measure(sys.argv[1], Path(folder))
    if os.environ["RANK"] == "0":
        print(MARKER + to_json(speeds).decode(), flush=True)


if __name__ == "__main__":
    main()
