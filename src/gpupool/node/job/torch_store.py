"""Starts torch's key-value store, through which a job's nodes and ranks find each other."""

from __future__ import annotations

import datetime
import socket
from typing import TYPE_CHECKING

from gpupool.node.job.plan import LaunchPlan

if TYPE_CHECKING:
    from torch.distributed import TCPStore

RENDEZVOUS_SECONDS = 900
_TIMEOUT = datetime.timedelta(seconds=RENDEZVOUS_SECONDS)


def serve(plan: LaunchPlan, listener: socket.socket, wait_for_nodes: bool) -> TCPStore:
    """Serve the store on the supervisor's socket, for as long as the result is held.

    The socket has been listening since before any rank started, so none has to back off. A later store on this port
    in this process shares the server.
    """
    import torch

    return torch.distributed.TCPStore(
        plan.hosts[0],
        plan.port,
        world_size=len(plan.ranks) if wait_for_nodes else None,
        is_master=True,
        timeout=_TIMEOUT,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        # Before torch 2.8, the libuv server refuses a socket that it is handed.
        use_libuv=torch.__version__ >= (2, 8),
    )


def connect(plan: LaunchPlan) -> TCPStore:
    """A client of the store that does not count as a node's arrival."""
    import torch

    return torch.distributed.TCPStore(plan.hosts[0], plan.port, timeout=_TIMEOUT)
