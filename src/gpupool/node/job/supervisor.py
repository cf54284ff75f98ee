"""Runs one node's ranks of a job: passes on their output and their fate, and leaves no process behind."""

from __future__ import annotations

import importlib.util
import json
import logging
import os
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpupool.node.job import dumping, instruments, launchers, processes, rank, store_proxy
from gpupool.node.job.plan import REPORT, LaunchPlan, python_command
from gpupool.node.job.progress import ProgressWatch
from gpupool.node.job.ray_spare import SpareNode
from gpupool.node.job.usage import UsageSampler
from gpupool.protocol import parts
from gpupool.protocol.codec import decode_one_of
from gpupool.protocol.dumps import Activity
from gpupool.protocol.failures import NOTICE, Failure, FailureKind
from gpupool.protocol.job_folder import STDERR, STDOUT, log_entry, remark
from gpupool.protocol.request import Launcher
from gpupool.protocol.wire import Link, LinkLost, Message
from gpupool.util import hardware
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 2
FIRST_SAMPLE_SECONDS = 0.5
# Slurm leaves 30 s by default, and the files have to be saved too.
NOTICE_SECONDS = 20
ORDERS = (parts.Go, parts.Stop, parts.Dump, parts.StartShell)
RANK_REPORTS = (parts.RankStarted, parts.Done, parts.Failed, parts.Paused, parts.Unpaused)


class Supervisor:
    """Starts, watches and ends one node's ranks of one job. `wake` is a pipe that tells of a child's end."""

    def __init__(self, agent: Link, plan: LaunchPlan, wake: tuple[int, int], spare: SpareNode | None) -> None:
        self.agent = agent
        self.plan = plan
        self._wake = wake
        self._spare = spare
        self._pipes: dict[int, Callable[[bytes], None]] = {}
        """The descriptor of each pipe from the job, and what takes its data."""
        self._selector = selectors.PollSelector()
        self._reports: dict[int, bytes] = {}
        self._pids: dict[int, int] = {}
        self._settled: dict[int, Activity] = {}
        """The ranks that have finished or failed."""
        self._progress = ProgressWatch(plan)
        self._launcher: int | None = None
        self._stop_at: float | None = None
        self._failed = False
        self._graceful = False
        """A rank ended by itself after SIGTERM."""
        self._proxy: store_proxy.StoreProxy | None = None
        self._remarked: set[str] = set()
        self._has_notice = False

    def run(self) -> None:
        """Run the job's ranks, and tell the agent when the last of their processes is gone."""
        with open(f"{self.plan.scratch}/start.log", "ab") as file:
            os.dup2(file.fileno(), STDERR)
        if self.plan.sigterm_is_notice:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        try:
            self._supervise()
            forced = self._ranks_live()
        finally:
            if not processes.LINUX:
                # Only Linux hands orphans to us. Elsewhere a dead rank's children are found by their group.
                processes.kill_groups(self._pids.values())
            processes.kill_all()
            if self._spare:
                self._spare.end()
            if self._proxy:
                self._proxy.close()
        self._drain()
        for pipe in self._pipes:
            os.close(pipe)
        self.agent.send(parts.RanksGone(self._graceful, forced))

    def _supervise(self) -> None:
        plan = self.plan
        here = "{}.{}".format(*sys.version_info)
        if plan.python and plan.python != here:
            remedy = f"Give the image `python: '{plan.python}'`, or run a script, which needs no match"
            message = f"has Python {here}, and a function from Python {plan.python} cannot run there. {remedy}"
            self.agent.send(parts.Failed(Failure(FailureKind.SETUP, message)))
            return
        if plan.launcher is Launcher.ELASTIC and not importlib.util.find_spec("torch"):
            plan.launcher = Launcher.PLAIN
        listener = self._listen() if plan.node_rank == 0 else None
        if listener and self._proxy and not (self._proxy.is_sealed or plan.trusts_network):
            listener.close()
            self.agent.send(parts.Failed(Failure(FailureKind.SETUP, store_proxy.CANNOT_SEAL)))
            return
        offered = self._spare.offer() if self._spare else None
        self.agent.send(parts.Ready(plan.port, offered))
        takes_spare = bool(offered)
        if len(plan.ranks) > 1:
            while isinstance(order := self.agent.receive(*ORDERS), parts.Dump | parts.StartShell):
                self._answer(order)
            if not isinstance(order, parts.Go):
                if listener:
                    listener.close()
                return
            plan.port, takes_spare = order.port, order.takes_spare
        if self._spare and not takes_spare:
            self._spare.give_up("another node lacks its share of the cluster")
            self._spare = None
        self._launch(listener)
        self._watch()

    @property
    def _guards_store(self) -> bool:
        return self.plan.launcher is Launcher.ELASTIC and processes.LINUX

    def _listen(self) -> socket.socket:
        """Open the socket of torch's store. Other launchers only take its port."""
        hosts = self.plan.hosts
        if self._guards_store:
            self._proxy = store_proxy.StoreProxy(hosts, self.plan.token, self._remark_once)
            self.plan.port = self._proxy.port
            return self._proxy.store
        listener = hardware.listen_as_first_of(hosts)
        self.plan.port = listener.getsockname()[1]
        return listener

    def _on_sigterm(self, *_: object) -> None:
        self._has_notice = True

    def _heed_notice(self) -> None:
        """Stop, before any rank's end is heard of: one that saves and exits with 0 has not finished the job."""
        if self._has_notice and self._stop_at is None:
            # The ranks have had the same signal.
            self._stop_at = time.monotonic() + NOTICE_SECONDS
            self.agent.send(parts.Failed(NOTICE))

    def _remark_once(self, text: str) -> None:
        if text not in self._remarked:
            self._remarked.add(text)
            with ignoring("sending a remark", LinkLost):
                self.agent.send(parts.Log(remark(text)))

    def _launch(self, listener: socket.socket | None) -> None:
        plan = self.plan
        link = self.agent.stream.fileno()
        self._selector.register(self._wake[0], selectors.EVENT_READ, self._on_child)
        self._selector.register(link, selectors.EVENT_READ, self._on_order)
        if plan.launcher is not Launcher.PLAIN:
            self._open_pipe(plan.remarks_pipe, self._on_remark)
        for local in range(plan.local_ranks):
            for stream in (STDOUT, STDERR, REPORT):
                self._open_pipe(plan.pipe(local, stream), partial(self._on_data, local, stream))

        def start(work: Callable[[], None]) -> int:
            def child() -> None:
                processes.die_with_parent()
                for descriptor in [*self._wake, link, *self._pipes]:
                    os.close(descriptor)
                plan.enter()
                work()

            return processes.fork(child)

        if plan.launcher is Launcher.ELASTIC:
            self._launcher = start(partial(launchers.run_elastic_agent, plan, listener))
        if listener:
            listener.close()
        if self._proxy:
            self._proxy.start()
        if self._guards_store:
            store_proxy.answer_proxy(plan.hosts[0], plan.port, plan.token)
        if self._spare:
            self._pids = {0: self._spare.hand_over(plan)}
        elif not self._launcher:
            self._pids = {local: start(partial(launchers.run_rank, plan, local)) for local in range(plan.local_ranks)}

    def _open_pipe(self, path: str, on_data: Callable[[bytes], None]) -> None:
        os.mkfifo(path)
        # Also open for writing, so that it does not end when a rank closes it.
        pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._pipes[pipe] = on_data
        self._selector.register(pipe, selectors.EVENT_READ, self._read_pipe)

    def _watch(self) -> None:
        # A job that is over at once pays for no reading.
        sampler = None
        sample_at = time.monotonic() + FIRST_SAMPLE_SECONDS
        while self._stop_at is None or (time.monotonic() < self._stop_at and self._ranks_live()):
            wake_at = min(sample_at, self._stop_at or sample_at)
            for key, _ in self._selector.select(max(wake_at - time.monotonic(), 0)):
                key.data(key.fd)
            if time.monotonic() < sample_at:
                continue
            if sampler:
                has_progressed, ranks = self._progress.read(self._pids, self._settled)
                self.agent.send(replace(sampler.sample(), has_progressed=has_progressed, ranks=ranks))
                sample_at = time.monotonic() + SAMPLE_SECONDS
            else:
                sampler = UsageSampler(self.plan.devices)
                self._open_pipe(f"{self.plan.scratch}/{instruments.PULSES}", self._progress.on_pulses)
                sample_at = time.monotonic() + FIRST_SAMPLE_SECONDS

    def _ranks_live(self) -> bool:
        return len(self._settled) < self.plan.local_ranks and bool(self._pids)

    def _drain(self) -> None:
        # A pipe holds one read's worth. More would come from a writer that never stops.
        for pipe in self._pipes:
            self._read_pipe(pipe)

    def _read_pipe(self, pipe: int) -> None:
        try:
            data = os.read(pipe, 1 << 20)
        except BlockingIOError:
            return
        self._pipes[pipe](data)

    def _on_remark(self, data: bytes) -> None:
        self._remark_once(data.decode(errors="replace"))

    def _on_data(self, local: int, stream: int, data: bytes) -> None:
        if stream != REPORT:
            self._progress.on_output()
            self.agent.send(parts.Log(log_entry(self.plan.first_rank + local, stream, data)))
            return
        *lines, unfinished = (self._reports.get(local, b"") + data).split(b"\n")
        self._reports[local] = unfinished
        for line in filter(None, lines):
            # A rank killed in the middle of a report leaves a broken one.
            with ignoring("reading a rank's report", ValueError):
                self._on_report(local, decode_one_of(RANK_REPORTS, json.loads(line)))

    def _on_report(self, local: int, report: Message) -> None:
        self._heed_notice()
        if isinstance(report, parts.RankStarted):
            self._pids[local] = report.pid
            return
        if isinstance(report, parts.Paused | parts.Unpaused):
            self._on_pause(local, report)
            return
        if local in self._settled:
            return
        self._settled[local] = Activity.FAILED if isinstance(report, parts.Failed) else Activity.FINISHED
        was_killed = isinstance(report, parts.Failed) and report.failure.was_killed
        if self._stop_at is not None and not was_killed:
            self._graceful = True
        if isinstance(report, parts.Failed):
            self._failed = True
            failure = replace(report.failure, rank=self.plan.first_rank + local)
            self.agent.send(replace(report, failure=failure))
        elif len(self._settled) == self.plan.local_ranks and not self._failed and self._stop_at is None:
            self.agent.send(parts.Done())
            # With other nodes still at work, the store and Ray have to stay.
            self._stop_at = 0 if len(self.plan.ranks) == 1 else None

    def _on_pause(self, local: int, report: parts.Paused | parts.Unpaused) -> None:
        if isinstance(report, parts.Paused):
            # What it has printed must reach the user before its prompt does.
            self._drain()
            report = replace(report, rank=self.plan.first_rank + local)
        self.agent.send(report)

    def _on_child(self, descriptor: int) -> None:
        os.read(descriptor, 4096)
        self._heed_notice()
        ended = processes.reap()
        self._drain()
        for local, pid in [*self._pids.items()]:
            if pid in ended:
                self._on_report(local, rank.death_report(self.plan, ended[pid]))
        if self._launcher in ended and len(self._settled) < self.plan.local_ranks:
            said = self.plan.elastic_log.read_text(errors="replace")[-3000:]
            self._pids.clear()
            self.agent.send(parts.Failed(Failure(FailureKind.DIED, f"lost torch's elastic agent. {said}".strip())))

    def _answer(self, order: parts.Dump | parts.StartShell) -> None:
        if isinstance(order, parts.StartShell):
            command = python_command(sys.executable, "shell", self.plan.encode(), order.socket)
            os.posix_spawn(sys.executable, command, os.environ | self.plan.env)
        elif self._pipes:
            self.agent.send(parts.Dumped(dumping.dump_ranks(self.plan, self._progress, self._pids, self._settled)))
        else:
            self.agent.send(parts.Dumped([]))

    def _on_order(self, _: int) -> None:
        order = self.agent.receive(*ORDERS)
        if isinstance(order, parts.Dump | parts.StartShell):
            self._answer(order)
        if not isinstance(order, parts.Stop) or self._stop_at is not None:
            return
        log.info("Job %s: stopping its ranks", self.plan.job)
        self._stop_at = time.monotonic() + order.grace
        if order.grace:
            processes.send_signal([pid for pid in processes.descendants() if pid != self._launcher], signal.SIGTERM)
