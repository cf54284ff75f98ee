"""Starts a node's ranks under torch's elastic agent."""

from __future__ import annotations

import datetime
import multiprocessing.connection
import signal
import socket
import threading
import time
from typing import Any

import torch
from torch.distributed import TCPStore
from torch.distributed.elastic.agent.server import api
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from gpupool.node.job import gloo, processes, rank
from gpupool.node.job.plan import Plan

RENDEZVOUS_SECONDS = 900


class Agent(LocalElasticAgent):
    def _start_workers(self, worker_group: Any) -> Any:
        pids = super()._start_workers(worker_group)
        ranks = {local: self._pcontext._pc.processes[local] for local in pids}
        threading.Thread(target=_report_deaths, args=[worker_group.spec.args[0], ranks], daemon=True).start()
        return pids


def _report_deaths(plan: Plan, ranks: dict[int, multiprocessing.Process]) -> None:
    """The agent would tell only after it has waited for the other ranks, which can take 30 s."""
    while ranks:
        # A rank's children hold its sentinel open too, so that alone could stay silent.
        multiprocessing.connection.wait([process.sentinel for process in ranks.values()], 0.5)
        time.sleep(0.005)  # the sentinel closes just before the exit code can be read
        ended = {local: code for local, process in ranks.items() if (code := process.exitcode) is not None}
        # The agent itself sends SIGTERM to the survivors.
        for local in sorted(ended, key=lambda local: ended[local] == -signal.SIGTERM):
            plan.report(local, rank.death(ended[local]))
            del ranks[local]


def _run_rank(plan: Plan) -> None:
    if plan.cold:
        rank.start_afresh(plan, None)
    gloo.guard()
    rank.main(plan)


def run(plan: Plan, listener: socket.socket | None) -> None:
    # The agent looks up this machine's full name for its events, and waits out a slow resolver.
    api._get_fq_hostname = socket.gethostname
    nodes, timeout = len(plan.ranks), datetime.timedelta(seconds=RENDEZVOUS_SECONDS)
    rendezvous = StaticTCPRendezvous(plan.hosts[0], plan.port, plan.node_rank, nodes, plan.job, RENDEZVOUS_SECONDS)
    if listener:
        # The socket has been listening since before any rank started, so none has to back off.
        # Before torch 2.8, the libuv server refuses a socket that it is handed.
        handed = {"master_listen_fd": listener.detach(), "use_libuv": torch.__version__ >= (2, 8)}
        rendezvous._store = TCPStore(plan.hosts[0], plan.port, nodes, True, timeout, multi_tenant=True, **handed)
    spec = api.WorkerSpec(
        role="default",
        local_world_size=plan.local_ranks,
        rdzv_handler=rendezvous,
        entrypoint=_run_rank,
        args=(plan,),
        max_restarts=0,
        # Ranks report to the supervisor themselves, so the agent can leave the CPU to them.
        monitor_interval=1,
    )
    logs = DefaultLogsSpecs(log_dir=f"{plan.scratch}/elastic")
    Agent(spec, logs, start_method="fork" if processes.LINUX else "spawn").run()
    # Other ranks may still need the store, and a death may still have to be reported.
    signal.pause()
