"""Starts a node's ranks under torch's elastic agent, which runs in this process and forks them."""

from __future__ import annotations

import multiprocessing.connection
import signal
import socket
import threading
import time
from multiprocessing.process import BaseProcess

from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from gpupool.node.compat import torch as torch_compat
from gpupool.node.job import gloo, processes, rank, torch_store
from gpupool.node.job.plan import LaunchPlan


def _report_deaths(plan: LaunchPlan, ranks: dict[int, BaseProcess]) -> None:
    """Report each rank's end at once. The agent would first wait for the other ranks, which can take 30 s."""
    while ranks:
        # A rank's children hold its sentinel open too, so that alone could stay silent.
        multiprocessing.connection.wait([process.sentinel for process in ranks.values()], 0.5)
        time.sleep(0.005)  # the sentinel closes just before the exit code can be read
        ended = {local: process.exitcode for local, process in ranks.items() if process.exitcode is not None}
        # The agent itself sends SIGTERM to the survivors.
        for local in sorted(ended, key=lambda local: ended[local] == -signal.SIGTERM):
            plan.report(local, rank.death_report(plan, ended[local]))
            del ranks[local]


def _run_rank(plan: LaunchPlan) -> None:
    if plan.cold:
        rank.run_in_new_interpreter(plan, None)
    gloo.patch_torch()
    rank.main(plan)


def run(plan: LaunchPlan, listener: socket.socket | None) -> None:
    """Run the elastic agent until the supervisor ends this process. `listener` is for the first node's store."""
    torch_compat.skip_host_name_lookup()
    rendezvous = StaticTCPRendezvous(
        master_addr=plan.hosts[0],
        master_port=plan.port,
        rank=plan.node_rank,
        world_size=len(plan.ranks),
        run_id=plan.job,
        timeout=torch_store.RENDEZVOUS_SECONDS,
    )
    if listener:
        torch_compat.use_store(rendezvous, torch_store.serve(plan, listener, wait_for_nodes=True))
    spec = WorkerSpec(
        role="default",
        local_world_size=plan.local_ranks,
        rdzv_handler=rendezvous,
        entrypoint=_run_rank,
        args=(plan,),
        max_restarts=0,
        # Ranks report to the supervisor themselves, so the agent can leave the CPU to them.
        monitor_interval=1,
    )
    agent = LocalElasticAgent(
        spec=spec,
        logs_specs=DefaultLogsSpecs(log_dir=f"{plan.scratch}/elastic"),
        start_method="fork" if processes.LINUX else "spawn",
    )

    def watch(ranks: dict[int, BaseProcess]) -> None:
        threading.Thread(target=_report_deaths, args=[plan, ranks], daemon=True).start()

    torch_compat.after_workers_start(agent, watch)
    agent.run()
    # Other ranks may still need the store, and a death may still have to be reported.
    signal.pause()
