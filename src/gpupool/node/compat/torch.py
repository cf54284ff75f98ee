"""The private parts of torch that we use.

Those of the elastic agent make the warm start possible, and `warm_start_problem` says whether they are there.
Each of the others has a public way to fall back on.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import socket
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from gpupool.node.compat.probing import ExpectedPart, first_problem

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

    import torch
    from torch.distributed import ProcessGroup, Store
    from torch.distributed.elastic.agent.server.api import WorkerGroup
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

log = logging.getLogger(__name__)

KNOWN_MAJOR = 2
SLOW_IMPORTS = ("torch._dynamo",)
"""The first optimizer imports these, which takes a second. So the warm process does it ahead, if they exist."""
NEEDLESS_FINALIZERS = "torch.library"
"""The module whose finalizers unregister torch's own operators, which takes an ending process 25 ms."""
COMPILED_MARK = "_torchdynamo_orig_callable"
"""An attribute of a function that `torch.compile` has wrapped. It only makes an error message clearer."""

_ELASTIC = "torch.distributed.elastic"
_AGENT = f"{_ELASTIC}.agent.server.local_elastic_agent:LocalElasticAgent"
_RENDEZVOUS = f"{_ELASTIC}.rendezvous.static_tcp_rendezvous:StaticTCPRendezvous"
_WARM_START_NEEDS = (
    ExpectedPart(_AGENT, ("spec", "logs_specs", "start_method")),
    ExpectedPart(f"{_AGENT}._start_workers", ("self", "worker_group"), mentions=("_pcontext",)),
    ExpectedPart(f"{_ELASTIC}.multiprocessing.api:MultiprocessContext.__init__", mentions=("_pc",)),
    ExpectedPart(f"{_ELASTIC}.multiprocessing:DefaultLogsSpecs", ("log_dir",)),
    ExpectedPart(
        f"{_ELASTIC}.agent.server.api:WorkerSpec",
        ("role", "local_world_size", "rdzv_handler", "entrypoint", "args", "max_restarts", "monitor_interval"),
    ),
    ExpectedPart(_RENDEZVOUS, ("master_addr", "master_port", "rank", "world_size", "run_id", "timeout")),
    ExpectedPart(f"{_RENDEZVOUS}.next_rendezvous", mentions=("_store",)),
)


@functools.cache
def warm_start_problem() -> str | None:
    """Why this torch's elastic agent cannot be run in a forked process. None if it can."""
    import torch

    return first_problem("torch", str(torch.__version__), KNOWN_MAJOR, _WARM_START_NEEDS)


def skip_host_name_lookup() -> None:
    """Keep the elastic agent from asking for this machine's full name, for which it waits out a slow resolver."""
    from torch.distributed.elastic.agent.server import api

    api._get_fq_hostname = socket.gethostname


def use_store(rendezvous: StaticTCPRendezvous, store: Store) -> None:
    """Give a rendezvous its store. The one that it would make listens on every address."""
    rendezvous._store = store


def after_workers_start(agent: LocalElasticAgent, callback: Callable[[dict[int, BaseProcess]], None]) -> None:
    """Call back with the ranks' processes, by local rank. The agent tells their exit codes only when all are gone."""
    start_workers = agent._start_workers

    def start_and_call_back(worker_group: WorkerGroup) -> dict[int, int]:
        pids: dict[int, int] = start_workers(worker_group)
        callback({local: agent._pcontext._pc.processes[local] for local in pids})
        return pids

    agent._start_workers = start_and_call_back


def cpu_process_groups() -> list[ProcessGroup]:
    """The process groups that do not use NCCL alone, oldest first. Only the default group can be had in public."""
    import torch.distributed as dist

    try:
        groups = list(dist.distributed_c10d._world.pg_map)
    except AttributeError as error:
        log.debug("This torch lists no process groups, so only the default one is known: %s", error)
        groups = [dist.group.WORLD] if dist.is_initialized() else []
    return [group for group in groups if dist.get_backend(group) != "nccl"]


class CollectiveCounts(NamedTuple):
    """How far a process has come with the collectives of all its process groups."""

    begun: int
    finished: int
    is_waiting: bool


def count_collectives() -> CollectiveCounts | None:
    """This process's counts, for any thread. None if it has no process group, or torch hides them. It imports nothing.

    Only the flight recorder knows what has finished. Without it, only `begun` ever changes.
    """
    try:
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        c10d = sys.modules["torch._C._distributed_c10d"]
    except (KeyError, AttributeError):  # torch may be in the middle of its import
        return None
    if not groups:
        return None
    statuses = []
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if dump := getattr(c10d, name, None):
            statuses += json.loads(dump(includeCollectives=False)).get("pg_status", {}).values()
    pairs = [(int(each["last_enqueued_collective"]), int(each["last_completed_collective"])) for each in statuses]
    finished = sum(last for _, last in pairs)
    return CollectiveCounts(sum(map(_begun_in, groups)), finished, any(begun > last for begun, last in pairs))


def _begun_in(group: ProcessGroup) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # a backend such as MPI keeps no count
        return 0


def default_store() -> Store:
    """The default process group's store. Older versions have no public way to it."""
    import torch.distributed as dist

    if hasattr(dist.group.WORLD, "get_group_store"):
        return dist.group.WORLD.get_group_store()
    return dist.distributed_c10d._get_default_store()


# torch pickles most tensors with a TypedStorage, and yet each public way to one warns that the class is deprecated.
# Silencing a warning is not safe among threads, so the private ways go first.


@contextlib.contextmanager
def _in_public(error: Exception) -> Iterator[None]:
    log.debug("Using TypedStorage's deprecated public interface: %s", error)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        yield


def typed_storage_of(tensor: torch.Tensor) -> torch.TypedStorage:
    """A tensor's storage, with its dtype."""
    try:
        return tensor._typed_storage()
    except AttributeError as error:
        with _in_public(error):
            return tensor.storage()


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """The bytes that a typed storage wraps."""
    try:
        return storage._untyped_storage
    except AttributeError as error:
        with _in_public(error):
            return storage.untyped()


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """The same bytes, as items of `dtype`."""
    import torch

    try:
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    except TypeError as error:
        with _in_public(error):
            return torch.TypedStorage(wrap_storage=storage, dtype=dtype)
