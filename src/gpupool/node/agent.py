"""The process that stays on a node. It answers clients on a Unix socket, and other nodes over TLS."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import logging
import os
import resource
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpupool.node import hardware, readers
from gpupool.node.files import read_cache, write_json, write_whole
from gpupool.node.head import Head
from gpupool.node.job.plan import LAUNCH_PROTOCOL, PROGRAM
from gpupool.node.jobs import KEEP_SECONDS, Jobs
from gpupool.node.members import connect_peer, connect_socket, tls_context
from gpupool.node.safekeeping import Archive, Deputy
from gpupool.node.threads import in_background, log, logging_faults, repeat
from gpupool.node.wire import PROTOCOL, SILENCE_SECONDS, Link, LinkLost, Message, Refused, trouble
from gpupool.node.worker import FRESH_SECONDS, Worker

PRUNE_SECONDS = 600
LINGER_SECONDS = 5
OCCUPIED_SECONDS = 3


class Agent:
    def __init__(self, root: Path, socket_path: str) -> None:
        self.root, self.socket_path = root, socket_path
        self.worker, self.jobs = Worker(root), Jobs(root)
        self.head = Head(self.worker, self.jobs, self._connect)
        self.archive, self.deputy = Archive(self.head), Deputy(self.head)
        self.jobs.watchers += [self.archive.note, self.deputy.note]
        self.head.restore = self.archive.restore
        self.quit = threading.Event()
        self._port: int | None = None
        self._serving: set[Link] = set()
        self._pinged: dict[Link, tuple[str, float]] = {}
        """The head at the other end of each link that is still open, and when it was last heard."""
        self._last_asked = time.monotonic()
        self._lock = threading.Lock()
        self._conversations: dict[str, Callable[..., Message]] = {
            "ping": self._ping,
            "submit": self.head.submit,
            "run_part": self.worker.run_part,
            "follow": functools.partial(readers.follow, self.jobs),
            "files": functools.partial(readers.send_job_files, self.jobs),
            "kept_files": self.worker.kept.send,
        }
        self._questions: dict[str, Callable[..., Message]] = {
            "hello": self._hello,
            "look_at_cards": lambda: {"occupied": self.worker.occupied_slots(FRESH_SECONDS)},
            "occupied": self.head.occupied,
            "limits": self._limits,
            "adopt": self._adopt,
            "can_reach": _can_reach,
            "enlist": self.head.enlist,
            "fail_stranded": self.head.fail_stranded,
            "overview": self.head.overview,
            "cancel": self.head.withdraw,
            "records": self._records,
            "obey": self.worker.obey,
            "known": self.jobs.known,
            "keep_copies": self.jobs.keep_copies,
            "mark_fetched": self.jobs.mark_fetched,
            "kept": self.worker.kept.describe,
            "mark_kept_fetched": self.worker.kept.mark_fetched,
            "set_closed": self.head.set_closed,
            "save": self._save,
            "end": self._end,
        }

    def run(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.socket_path)
        os.makedirs(os.path.dirname(self.socket_path), 0o700, exist_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self.socket_path)
        listener.listen(512)
        if self.worker.settings:
            self._listen_to_peers()
            self.head.recover()
        repeat("saving to the bucket", self.archive.step, 0.01)
        repeat("copying records", self.deputy.step, 0.05)
        repeat("pruning", self._prune, PRUNE_SECONDS)
        repeat("looking at the cards", self._watch_occupied_cards, OCCUPIED_SECONDS)
        in_background(self._accept, listener, None)
        # It also leaves when its folder is removed.
        while not self.quit.wait(1) and os.path.exists(self.root / "agent.lock"):
            with contextlib.suppress(OSError):
                os.utime(self.socket_path)  # against cleaners of /tmp
                self.jobs.catch_up()
            with logging_faults("keeping house"):
                self._keep_house()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.socket_path)
        self.worker.stop()

    def _keep_house(self) -> None:
        worker = self.worker
        if worker.busy or self.head.busy:
            worker.lifetime.renew()
        worker.starter.tidy()
        worker.workdirs.tidy()
        if worker.settings and not worker.settings["boots"]:
            worker.lifetime.enforce()
        worker.leaving = worker.lifetime.leaving
        if not worker.leaving or worker.leaving["kind"] != "ended":
            return
        for job in [*self.jobs.active.values()]:
            # One that waits for lost nodes stays queued, for the nodes that a later `up` brings.
            if job.record["state"] == "running" or job.record["attempt"] == 1:
                self.head.withdraw(job.id, {**worker.leaving, "node": worker.name})
        if not worker.parts and not any(job.stop for job in [*self.jobs.active.values()]) and self._is_saved():
            self.archive.leave_receipt()
            worker.lifetime.mark_saved()
            unasked = not self._serving and time.monotonic() - self._last_asked > LINGER_SECONDS
            if unasked and not worker.settings["boots"]:
                self.quit.set()

    def _prune(self) -> None:
        self.jobs.prune()
        self.worker.kept.prune(KEEP_SECONDS)
        if not self.worker.parts:
            before = time.time() - KEEP_SECONDS
            self.worker.store.prune([job.request["snapshot"] for job in [*self.jobs.active.values()]], before)
            self.worker.environments.prune(before)

    def _watch_occupied_cards(self) -> None:
        """Survey the cards that others use, while a queued job may be waiting for them."""
        if self.worker.settings and self.worker.cards.occupied and self.worker.lifetime.idle_for < 30:
            self.worker.occupied_slots(FRESH_SECONDS)

    def _connect(self, member: Message) -> Link:
        if member["name"] == self.worker.name:
            return connect_socket(self.socket_path)
        return connect_peer(member["host"], member["port"], self._client_tls)

    @functools.cached_property
    def _client_tls(self) -> ssl.SSLContext:
        return tls_context(self.root / "link.pem", server=False)

    def _listen_to_peers(self) -> None:
        """On the same port as before a restart, where the head expects it."""
        settings = self.worker.settings
        if self._port or not settings["peers"]:
            return
        # Nothing is written twice, so that an agent also starts on a full disk.
        key, port = self.root / "link.pem", read_cache(self.root / "port", 0)
        if not key.exists() or key.read_bytes() != settings["key"].encode():
            write_whole(key, [settings["key"].encode()])
        host = hardware.addresses_of(settings["host"])[0] if hardware.is_loopback(settings["host"]) else ""
        try:
            listener = hardware.listen(host, port)
        except OSError:
            listener = hardware.listen(host)
        self._port = listener.getsockname()[1]
        if self._port != port:
            write_json(self.root / "port", self._port)
        in_background(self._accept, listener, tls_context(self.root / "link.pem", server=True))

    def _accept(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        while True:
            try:
                in_background(self._serve, listener.accept()[0], tls)
            except OSError:
                time.sleep(0.1)

    def _serve(self, stream: socket.socket, tls: ssl.SSLContext | None) -> None:
        with contextlib.suppress(LinkLost, OSError):
            if tls:
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                stream.settimeout(SILENCE_SECONDS)
                stream = tls.wrap_socket(stream, server_side=True)
                stream.settimeout(None)
            link = Link(stream)
            try:
                while True:
                    link.send(**self._answer(link, link.receive()))
            finally:
                self._pinged.pop(link, None)
        stream.close()

    def _answer(self, link: Link, request: Message) -> Message:
        op = request.pop("op")
        if op != "ping":
            self._serving.add(link)
        try:
            if op in self._conversations:
                return self._conversations[op](link, **request)
            return self._questions[op](**request)
        except LinkLost:
            raise
        except Refused as refusal:
            return {"refused": str(refusal), "kind": refusal.kind}
        except Exception as error:
            log.exception("A fault while answering %s", op)
            return {"refused": trouble(error), "kind": "setup"}
        finally:
            if op != "ping":
                self._serving.discard(link)
                self._last_asked = time.monotonic()

    def _hello(self, settings: Message, program: str | None, afresh: bool) -> Message:
        """An idle agent of another release makes way for the client's."""
        worker = self.worker
        idle = not (worker.parts or self.jobs.active or len(self._serving) > 1)
        if idle and program not in (None, os.path.basename(PROGRAM)):
            self.quit.set()
            return {"leaving_for_upgrade": True}
        with self._lock:
            worker.configure(settings)
            self._listen_to_peers()
            if not settings["boots"]:
                worker.lifetime.arm(settings["lifetime"], settings["idle_seconds"], afresh)
            worker.leaving = worker.lifetime.leaving
        if afresh:
            self.head.set_closed(False)
            worker.lifetime.renew()
            worker.cards.refresh()
        return {**worker.facts(), "protocol": PROTOCOL, "launch_protocol": LAUNCH_PROTOCOL, "port": self._port}

    def _ping(self, link: Link, name: str, idle_for: float, sender: str | None = None) -> Message:
        if name != self.worker.name:
            raise Refused("another node answers there")
        if self.worker.stopping:
            raise Refused("its agent is stopping")
        if sender:
            self._pinged[link] = sender, time.monotonic()
        self.worker.lifetime.renew(idle_for)
        return {
            "idle_for": self.worker.lifetime.idle_for,
            "leaving": self.worker.leaving,
            "closed": self.worker.closed,
            "is_a_head": bool(self.jobs.active),
            "unfit": self.worker.share.unfit,
            "occupied": self.worker.occupied_slots(),
            "launch_protocol": LAUNCH_PROTOCOL,
        }

    def _records(self, job: str | None = None) -> Message:
        """The pool's records. `unasked` names the heads that ping this node, so are alive, and gave none."""
        records = readers.gather_records(self.head, job)
        heard = {head for head, at in [*self._pinged.values()] if time.monotonic() - at < SILENCE_SECONDS}
        asked = {self.worker.name, *self.head.members} - {*records["silent"]}
        return {**records, "unasked": sorted(heard - asked)}

    def _limits(self, in_use: bool = False, **changes: Any) -> Message:
        if in_use:
            self.worker.lifetime.renew()
        if changes:
            self.worker.lifetime.change(**changes)
        return {**self.worker.lifetime.limits, "idle_for": self.worker.lifetime.idle_for}

    def _save(self) -> Message:
        """Save what is due now, as the node is about to go. `saved` says that nothing would be lost with its disk."""
        if not self.worker.settings.get("storage") and self._holds_results():
            (self.root / "keep").touch()
        return {"saved": self._is_saved()}

    def _holds_results(self) -> bool:
        known = self.jobs.known()
        unfetched = any(record["unfetched"] or not record["ended"] for record in known["own"])
        kept = any(not folder.fetched.exists() for folder in self.worker.kept.folders())
        return unfetched or kept or bool(known["corrupt"])

    def _is_saved(self) -> bool:
        return self.archive.sync() and not ((self.root / "keep").exists() and self._holds_results())

    def _end(self) -> Message:
        """For a node whose machine stays on: take no more work, and leave. Its jobs' folders stay."""
        self.worker.lifetime.end("its stack was being removed")
        threading.Timer(0.05, self.quit.set).start()
        return {}

    def _adopt(self, absent: list[str]) -> Message:
        in_background(self.archive.adopt, absent)
        return {}


def _can_reach(host: str, port: int) -> Message:
    try:
        socket.create_connection((host, port), timeout=3).close()
    except OSError:
        return {"reached": False}
    return {"reached": True}


def main(root: str, socket_path: str) -> None:
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    lock = os.open(f"{root}/agent.lock", os.O_RDWR | os.O_CREAT, 0o644)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.pwrite(lock, f"{os.getpid():<12}".encode(), 0)
    logging.basicConfig(format="%(asctime)s %(message)s")
    # With this the watchdog can start an agent for the last save.
    with contextlib.suppress(OSError):
        write_whole(Path(root, "agent.command"), [json.dumps(sys.orig_argv).encode()])
    agent = Agent(Path(root), socket_path)
    signal.signal(signal.SIGTERM, lambda *_: in_background(agent.quit.set))
    agent.run()
    os._exit(0)
