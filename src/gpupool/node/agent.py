"""The process that stays on a node. Every agent is a worker, and the one that clients talk to is the head too."""

from __future__ import annotations

import fcntl
import gc
import json
import logging
import os
import resource
import shutil
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from gpupool.node.elsewhere import HeadElsewhere
from gpupool.node.handlers import Handlers
from gpupool.node.head.archive import Archive
from gpupool.node.head.event_log import EventLog
from gpupool.node.head.head import Head
from gpupool.node.head.job_store import KEEP_SECONDS, JobStore
from gpupool.node.head.replicator import RecordReplicator
from gpupool.node.heap import keep_heap_small
from gpupool.node.host.worker import FRESH_SECONDS, Worker
from gpupool.node.server import Server, listen_locally
from gpupool.protocol.events import EventKind
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.records import JobRecord
from gpupool.protocol.stored import UPLOADS
from gpupool.protocol.wire import Link, connect_socket
from gpupool.util.files import modified, write_whole
from gpupool.util.log import ignoring, log_to_file
from gpupool.util.threads import in_background, logging_faults, repeat

log = logging.getLogger(__name__)

PRUNE_SECONDS = 600
LINGER_SECONDS = 5
OCCUPIED_SECONDS = 3
HEALTH_SECONDS = 2
# After this long with nothing to do, a head leaves a cluster's login node. The next command starts it again.
UNUSED_HEAD_SECONDS = 600
RELEASE_SECONDS = 15


class Agent:
    """Puts a node's parts together, and does its chores."""

    def __init__(self, root: Path, socket_path: str) -> None:
        self.root = root
        self.quit = threading.Event()
        self.worker = Worker(root, lambda place: self._connect(place.node, place.host, place.port))
        self.jobs = JobStore(root)
        self.events = EventLog(root)
        self.head = Head(self.worker, self.jobs, self.events, self._connect)
        self.archive = Archive(self.head)
        self.replicator = RecordReplicator(self.head.members)
        self.jobs.watchers += [self.archive.on_saved, self._copy_record, self.head.dependencies.on_saved]
        self.server = Server(root, socket_path, lambda link, request: self._handlers.answer(link, request))
        self._handlers: Handlers = Handlers(self.head, self.archive, self.server, self.quit)
        self._announced_leaving: Failure | None = None

    def run(self) -> None:
        """Serve until it is told to quit, or its folder is removed."""
        listener = listen_locally(self.server.socket_path)
        self.worker.check_health()
        self.start()
        repeat("saving to the bucket", self.archive.step, 0.01)
        repeat("copying records", self.replicator.step, 0.05)
        repeat("watching the jobs that others wait for", self.head.dependencies.step, 0.01)
        repeat("pruning", self._prune, PRUNE_SECONDS)
        repeat("looking at the GPUs", self._watch_occupied_gpus, OCCUPIED_SECONDS)
        repeat("checking the GPUs' health", self.worker.check_health, HEALTH_SECONDS)
        in_background(self.server.accept, listener)
        while not self.quit.wait(1) and os.path.exists(self.root / "agent.lock"):
            with ignoring("catching up with the disk", OSError):
                os.utime(self.server.socket_path)  # against cleaners of /tmp
                self.jobs.catch_up()
            with logging_faults("doing the chores"):
                self.do_chores()
        Path(self.server.socket_path).unlink(missing_ok=True)
        self.finish()

    def start(self) -> None:
        """Take up what an earlier agent left."""
        if self.worker.is_configured:
            self.events.add(EventKind.AGENT_STARTED, self.worker.name, "after a restart or an upgrade")
            self.server.listen_to_peers(self.worker.settings)
            # The jobs that are read all stay, and the collector would go through a long queue of them again and again.
            gc.disable()
            try:
                self.head.recover()
            finally:
                gc.enable()
            self._handlers.adoption.on_configured()

    def on_sigterm(self) -> None:
        """Quit."""
        self.quit.set()

    def finish(self) -> None:
        """End what it has started. A pool's allocations stay for the next agent, unless the pool has ended."""
        self.worker.is_stopping = True
        self.head.sync_state()
        self.worker.stop()
        if self.head.builder:
            self.head.builder.stop()
        if self.head.scaler and self.worker.lifetime.ending:
            self.head.scaler.release_all(RELEASE_SECONDS)

    def _copy_record(self, record: JobRecord) -> None:
        # No launched node is ever head.
        if not self.head.scaler:
            self.replicator.on_saved(record)

    def _connect(self, node: str | None, host: str | None, port: int | None) -> Link:
        if node == self.worker.name:
            return connect_socket(self.server.socket_path)
        return self.server.connect_peer(host or "", port or 0)

    def do_chores(self) -> None:
        """What is done every second: tidying up, and keeping the node's limits."""
        worker = self.worker
        if worker.is_busy or self.head.is_busy:
            worker.lifetime.renew()
        worker.starter.tidy()
        worker.workdirs.tidy()
        if not worker.is_configured:
            return
        if not worker.settings.is_cloud_node:
            worker.lifetime.enforce()
        leaving = worker.leaving = worker.lifetime.leaving
        self.head.sync_state()
        if leaving and leaving != self._announced_leaving:
            log.info("This node %s.", leaving.message)
            self.events.add(EventKind.LEAVING, worker.name, leaving.message)
        self._announced_leaving = leaving
        if leaving and leaving.kind is FailureKind.ENDED:
            self._wind_down(leaving)
        is_unused = not self.jobs.active and self.server.quiet_for > UNUSED_HEAD_SECONDS
        if is_unused and worker.settings.is_on_cluster and self.head.scaler and self.head.scaler.is_empty:
            self.quit.set()

    def _wind_down(self, why: Failure) -> None:
        """End the jobs of a node that has ended, save them, and tell the watchdog that it may go on."""
        worker = self.worker
        self.head.withdraw_all(replace(why, node=worker.name))
        if worker.parts or self.head.under_way or not self._handlers.save_everything():
            return
        if self.head.allowance:
            self.head.allowance.step()
            # A node that it left behind would bill for minutes before it noticed.
            if self.head.scaler and not self.head.scaler.is_empty:
                return
        self.archive.leave_receipt()
        worker.lifetime.mark_saved()
        if not worker.settings.is_cloud_node and self.server.quiet_for > LINGER_SECONDS:
            self.quit.set()

    def _prune(self) -> None:
        kept = self.jobs.prune()
        self.worker.kept.prune(KEEP_SECONDS)
        # A head's launched nodes use its environments.
        if not (self.worker.parts or (self.head.scaler and self.head.under_way)):
            before = time.time() - KEEP_SECONDS
            # A job can be run again for as long as it is kept.
            needed = [record.snapshot for record in [*kept, *(job.record for job in list(self.jobs.active.values()))]]
            self.worker.snapshots.prune(filter(None, needed), before)
            if not (self.worker.is_configured and self.worker.settings.head):
                self.worker.environments.prune(before)
            self._prune_data(before)

    def _prune_data(self, before: float) -> None:
        self.worker.spare_files.prune()
        needed = {source.place.url for job in list(self.jobs.active.values()) for source in job.request.data}
        for upload in self.root.glob(f"{UPLOADS}/*"):
            if f"{UPLOADS}/{upload.name}" not in needed and modified(upload) < before:
                shutil.rmtree(upload, ignore_errors=True)
        if self.worker.is_configured and any(self.root.glob("cache*")):
            self.worker.cache.trim()

    def _watch_occupied_gpus(self) -> None:
        """Survey the GPUs that other programs use, while a queued job may be waiting for them."""
        worker = self.worker
        if worker.is_configured and worker.gpus.occupied and worker.lifetime.idle_for < 30:
            worker.occupied_slots(FRESH_SECONDS)


def main(root: str, socket_path: str) -> None:
    """Be the agent that a client has started, or lead to it if it runs on another machine."""
    if elsewhere := HeadElsewhere.find(Path(root)):
        elsewhere.stand_in(socket_path)
    else:
        serve(Path(root), socket_path, Agent)


def serve(root: Path, socket_path: str, kind: type[Agent]) -> NoReturn:
    """Be the agent of the node whose folder is `root`, once any earlier one has gone."""
    keep_heap_small()
    log_to_file(Path(root, "agent.log"))
    with ignoring("raising the limit on open files", ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    lock = os.open(f"{root}/agent.lock", os.O_RDWR | os.O_CREAT, 0o644)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.pwrite(lock, f"{os.getpid():<12}".encode(), 0)
    # With this the watchdog can start an agent for the last save.
    with ignoring("storing the agent's command", OSError):
        write_whole(Path(root, "agent.command"), [json.dumps(sys.orig_argv).encode()])
    log.info("The agent starts, on Python %s.", sys.version.split()[0])
    agent = kind(root, socket_path)
    signal.signal(signal.SIGTERM, lambda *_: in_background(agent.on_sigterm))
    # An ordinary exit would wait for the jobs' threads.
    try:
        agent.run()
    except Exception:
        log.exception("The agent fails.")
        os._exit(1)
    log.info("The agent ends.")
    os._exit(0)
