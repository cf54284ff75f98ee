"""Runs one node's ranks of a job: passes on their output and their fate, and leaves no process behind."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import selectors
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from gpupool.node import hardware
from gpupool.node.folders import STDERR, STDOUT, log_entry, remark
from gpupool.node.job import processes, rank, store_proxy
from gpupool.node.job.plan import REPORT, STACK_SIGNAL, Plan, was_killed
from gpupool.node.job.usage import Sampler
from gpupool.node.wire import Link, LinkLost, Message

SAMPLE_SECONDS = 2


class Supervisor:
    def __init__(self, agent: Link, plan: Plan, wake: tuple[int, int]) -> None:
        self.agent, self.plan, self._wake = agent, plan, wake
        self._pipes: list[int] = []
        self._selector = selectors.PollSelector()
        self._reports: dict[int, bytes] = {}
        self._pids: dict[int, int] = {}
        self._settled: set[int] = set()
        self._launcher: int | None = None
        self._stop_at: float | None = None
        self._failed = False
        self._graceful = False
        """A rank ended by itself after SIGTERM."""
        self._proxy: store_proxy.StoreProxy | None = None
        self._remarked: set[str] = set()

    def run(self) -> None:
        with open(f"{self.plan.scratch}/start.log", "ab") as log:
            os.dup2(log.fileno(), 2)
        try:
            self._supervise()
            forced = self._ranks_live()
        finally:
            if not processes.LINUX:
                # Only Linux hands orphans to us. Elsewhere a dead rank's children are found by their group.
                processes.kill_groups(self._pids.values())
            processes.kill_all()
            if self._proxy:
                self._proxy.close()
        self._drain()
        for pipe in self._pipes:
            os.close(pipe)
        self.agent.send(event="over", graceful=self._graceful, forced=forced)

    def _supervise(self) -> None:
        plan = self.plan
        if plan.python and plan.python != (here := "{}.{}".format(*sys.version_info)):
            remedy = f"Give the image `python: '{plan.python}'`, or run a script, which needs no match"
            message = f"has Python {here}, and a function from Python {plan.python} cannot run there. {remedy}"
            return self.agent.send(event="failed", kind="setup", message=message)
        if plan.launcher == "elastic" and not importlib.util.find_spec("torch"):
            plan.launcher = "plain"
        listener = self._listen() if plan.node_rank == 0 else None
        self.agent.send(event="ready", port=plan.port)
        if len(plan.ranks) > 1:
            if (order := self.agent.receive())["do"] == "stop":
                return listener.close() if listener else None
            plan.port = order["port"]
        self._launch(listener)
        self._watch()

    @property
    def _guards_store(self) -> bool:
        return self.plan.launcher == "elastic" and processes.LINUX

    def _listen(self) -> socket.socket:
        """The socket of torch's store. Other launchers only take its port."""
        hosts = self.plan.hosts
        if self._guards_store:
            self._proxy = store_proxy.StoreProxy(hosts, self.plan.token, self._remark_once)
            self.plan.port = self._proxy.port
            return self._proxy.store
        listener = hardware.listen(hardware.addresses_of(hosts[0])[0] if hardware.is_loopback(hosts[0]) else "")
        self.plan.port = listener.getsockname()[1]
        return listener

    def _remark_once(self, text: str) -> None:
        if text not in self._remarked:
            self._remarked.add(text)
            with contextlib.suppress(LinkLost):
                self.agent.send(remark(text), event="log")

    def _launch(self, listener: socket.socket | None) -> None:
        plan = self.plan
        own = [*self._wake, self.agent.stream.fileno()]
        self._selector.register(own[0], selectors.EVENT_READ, self._on_child)
        self._selector.register(own[2], selectors.EVENT_READ, self._on_order)
        for local in range(plan.local_ranks):
            for stream in (STDOUT, STDERR, REPORT):
                os.mkfifo(plan.pipe(local, stream))
                # Also open for writing, so that it does not end when a rank closes it.
                self._pipes.append(os.open(plan.pipe(local, stream), os.O_RDWR | os.O_NONBLOCK))
                self._selector.register(self._pipes[-1], selectors.EVENT_READ, partial(self._on_data, local, stream))

        def start(work: Any) -> int:
            def child() -> None:
                processes.die_with_parent()
                for descriptor in own + self._pipes:
                    os.close(descriptor)
                plan.enter()
                work()

            return processes.fork(child)

        if plan.launcher == "elastic":
            self._launcher = start(partial(self._run_elastic_agent, listener))
        if listener:
            listener.close()
        if self._proxy:
            self._proxy.start()
        if self._guards_store:
            store_proxy.vouch(plan.hosts[0], plan.port, plan.token)
        if not self._launcher:
            # macOS's own libraries, Metal among them, do not work after a fork with no exec.
            run_rank = rank.main if processes.LINUX else rank.start_afresh
            self._pids = {local: start(partial(run_rank, plan, local)) for local in range(plan.local_ranks)}

    def _run_elastic_agent(self, listener: socket.socket | None) -> None:
        # Not into start.log, where any text counts as a failure to start: torch warns of harmless things.
        with open(f"{self.plan.scratch}/elastic.log", "ab") as log:
            os.dup2(log.fileno(), STDERR)
        importlib.import_module("gpupool.node.job.elastic").run(self.plan, listener)

    def _watch(self) -> None:
        # A job that is over at once pays for no reading.
        sampler, sample_at = None, time.monotonic() + SAMPLE_SECONDS / 4
        while self._stop_at is None or (time.monotonic() < self._stop_at and self._ranks_live()):
            wake_at = min(sample_at, self._stop_at or sample_at)
            for key, _ in self._selector.select(max(wake_at - time.monotonic(), 0)):
                key.data(key.fd)
            if time.monotonic() >= sample_at:
                if sampler:
                    self.agent.send(event="usage", **sampler.sample())
                sample_at = time.monotonic() + (SAMPLE_SECONDS if sampler else SAMPLE_SECONDS / 4)
                sampler = sampler or Sampler(self.plan.devices)

    def _ranks_live(self) -> bool:
        return len(self._settled) < self.plan.local_ranks and bool(self._pids)

    def _drain(self) -> None:
        for key in [*self._selector.get_map().values()]:
            # A pipe holds one read's worth. More would come from a writer that never stops.
            if isinstance(key.data, partial):
                key.data(key.fd)

    def _on_data(self, local: int, stream: int, descriptor: int) -> None:
        try:
            data = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return
        if stream != REPORT:
            return self.agent.send(log_entry(self.plan.first_rank + local, stream, data), event="log")
        *lines, self._reports[local] = (self._reports.get(local, b"") + data).split(b"\n")
        for line in lines:
            # A rank killed in the middle of a report leaves a broken one.
            with contextlib.suppress(ValueError):
                self._on_report(local, json.loads(line))

    def _on_report(self, local: int, report: Message) -> None:
        if report["event"] == "started":
            self._pids[local] = report["pid"]
            return
        if local in self._settled:
            return
        self._settled.add(local)
        if self._stop_at is not None and not was_killed(report):
            self._graceful = True
        if report["event"] == "failed":
            self._failed = True
            self.agent.send(**report, rank=self.plan.first_rank + local)
        elif len(self._settled) == self.plan.local_ranks and not self._failed and self._stop_at is None:
            self.agent.send(event="done")
            # With other nodes still at work, the store and Ray have to stay.
            self._stop_at = 0 if len(self.plan.ranks) == 1 else None

    def _on_child(self, descriptor: int) -> None:
        os.read(descriptor, 4096)
        ended = processes.reap()
        self._drain()
        for local, pid in [*self._pids.items()]:
            if pid in ended:
                self._on_report(local, rank.death(ended[pid]))
        if self._launcher in ended and len(self._settled) < self.plan.local_ranks:
            said = Path(self.plan.scratch, "elastic.log").read_text(errors="replace")[-3000:]
            self._pids.clear()
            self.agent.send(event="failed", kind="died", message=f"lost torch's elastic agent. {said}".strip())

    def _on_order(self, _: int) -> None:
        order = self.agent.receive()
        if order["do"] != "stop" or self._stop_at is not None:
            return
        if order.get("stacks"):
            self._send_stacks()
        self._stop_at = time.monotonic() + order["grace"]
        if order["grace"]:
            processes.send([pid for pid in processes.descendants() if pid != self._launcher], signal.SIGTERM)

    def _send_stacks(self) -> None:
        live = {local: pid for local, pid in self._pids.items() if local not in self._settled}
        processes.send(live.values(), STACK_SIGNAL)
        for _ in range(30):
            time.sleep(0.1)
            if all(self.plan.stack_file(local).stat().st_size for local in live):
                break
        first = self.plan.first_rank
        stacks = {first + local: self.plan.stack_file(local).read_text(errors="replace") for local in live}
        self.agent.send(event="stacks", stacks=stacks)


def run(stream: Any) -> None:
    """One job after another, for as long as the agent keeps the link. The user's code never runs here."""
    processes.adopt_orphans()
    agent, wake = Link(stream, read_ahead=0), processes.wake_on_child()
    with contextlib.suppress(LinkLost):
        while True:
            # An order for the last job may have crossed with its end.
            if "do" not in (plan := agent.receive()):
                Supervisor(agent, Plan(**plan), wake).run()


class _StandardStreams:
    """The link of a supervisor in a container, moved to where a stray print cannot reach it."""

    def __init__(self) -> None:
        self._reader, self._writer = open(os.dup(0), "rb", buffering=0), open(os.dup(1), "wb")  # noqa: SIM115
        self.fileno, self.recv_into = self._reader.fileno, self._reader.readinto
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def sendall(self, data: bytes) -> None:
        self._writer.write(data)
        self._writer.flush()


def main() -> None:
    run(_StandardStreams())
