"""One run of a job, as the head drives it across its nodes."""

from __future__ import annotations

import base64
import collections
import contextlib
import os
import queue
import shutil
import threading
import time
from typing import Any

from gpupool.node.allotment import Slots
from gpupool.node.collector import Collector
from gpupool.node.folders import UNFINISHED
from gpupool.node.jobs import Job
from gpupool.node.members import Member
from gpupool.node.store import Store
from gpupool.node.threads import log
from gpupool.node.transfer import send_files
from gpupool.node.tree import scan
from gpupool.node.wire import BEAT_SECONDS, Link, LinkLost, Message, Refused, trouble

# Seconds between SIGTERM and SIGKILL.
GRACE = {"preempted": 20, "ended": 20, "cancelled": 2, "timeout": 2}
# How long a broken connection between ranks waits for the failure that caused it.
CAUSE_SECONDS = 1.0


class Attempt:
    """Starts a part on each node, and follows them to their end."""

    def __init__(self, job: Job, slots: Slots, members: list[Member], head: str, store: Store, more: bool) -> None:
        """`more` says that other jobs are in the queue."""
        self.more = more
        self.job, self.slots, self.members, self.head, self.store = job, slots, members, head, store
        self.number: int = job.record["attempt"]
        self._events: queue.SimpleQueue[tuple[Member | None, Message]] = queue.SimpleQueue()
        self._token = os.urandom(32).hex()
        self._failures: list[Message] = []
        self._stop: Message | None = None
        self._alarm: tuple[float, Message] | None = None
        self._own_part_is_over = threading.Event()
        if head not in slots:
            self._own_part_is_over.set()
        self.kept_on: set[str] = set()
        """The nodes that may hold files of this attempt which the head lacks."""

    def interrupt(self, failure: Message) -> None:
        self._events.put((None, {"event": "failed", **failure}))

    def run(self) -> Message | None:
        """The failure that ended it, if any. By then no process of it is left on a reachable node."""
        if self.number > 1:
            shutil.rmtree(self.job.folder.results, ignore_errors=True)
        collector = None if [*self.slots] == [self.head] else Collector(self.job, [*self.slots])
        for each in self.members:
            threading.Thread(target=self._drive, args=[each, collector], daemon=True).start()
        seen: collections.Counter[str] = collections.Counter()
        port, everyone = None, len(self.members)
        while seen["over"] < everyone:
            member, event = self._next_event()
            kind, port = event["event"], event.get("port") or port
            seen[kind] += 1
            if kind == "failed":
                self._on_failure(event)
            elif kind == "stacks":
                self._keep_stacks(event["stacks"])
            elif kind == "claimed" and member and self._stop:
                self._order([member], **self._stop)
            elif kind == "over" and member and not (self._stop or self._failures):
                member.lose("its agent was stopped")
                self._on_failure({"kind": "node", "node": member.name, "message": "had its agent stopped"})
            elif kind == "ready" and seen[kind] == everyone and not self._stop:
                self._order(self.members if everyone > 1 else [], do="go", port=port)
                if timeout := self.job.request["timeout"]:
                    late = {"kind": "timeout", "message": f"ran past its timeout of {timeout:g}s"}
                    self._alarm = time.monotonic() + timeout, late
            elif kind == "done" and seen[kind] == everyone and not self._failures:
                self._stop, self._alarm = {"do": "stop", "grace": 0, "succeeded": True}, None
                self._order(self.members if everyone > 1 else [], **self._stop)
        return self._earliest()

    def abandon(self) -> None:
        """End the parts of an attempt that a fault of the head's own has cut short."""
        self._stop = {"do": "stop", "grace": 1}
        self._order(self.members, **self._stop)

    def _next_event(self) -> tuple[Member | None, Message]:
        try:
            return self._events.get(timeout=max(self._alarm[0] - time.monotonic(), 0) if self._alarm else None)
        except queue.Empty:
            (_, failure), self._alarm = self._alarm or (0, {}), None
            return None, {"event": "failed", **failure}

    def _on_failure(self, failure: Message) -> None:
        first = self._failures[0] if self._failures else {}
        if (first.get("kind"), failure["kind"]) == ("died", "node") and first["node"] == failure["node"]:
            # A machine that shuts down may kill a rank a moment before it goes itself.
            self._failures[0] = failure
        elif self._stop and self._failures:
            # Stopping causes failures of its own. Only an exception from before it can be the cause.
            self._failures += [failure] if failure["kind"] == self._failures[0]["kind"] == "raised" else []
        elif failure.get("knock_on") and not self._failures:
            self._failures.append(failure)
            self._alarm = time.monotonic() + CAUSE_SECONDS, {**failure, "waited": True}
        elif failure.get("knock_on") and not failure.get("waited"):
            self._failures.append(failure)
        elif not (self._stop and failure["kind"] == "cancelled"):
            self._failures.append(failure)
            kind, self._alarm = failure["kind"], None
            self._stop = {"do": "stop", "grace": GRACE.get(kind, 1), "stacks": kind == "timeout"}
            self._order(self.members, **self._stop)

    def _earliest(self) -> Message | None:
        failure = min(self._failures, key=lambda f: (f.get("knock_on", False), f.get("at", 0)), default=None)
        if failure and (exception := failure.pop("exception", None)):
            with contextlib.suppress(OSError):
                self.job.folder.exception.write_bytes(base64.b64decode(exception))
        return failure and {key: value for key, value in failure.items() if key not in ("event", "knock_on", "waited")}

    def _order(self, members: list[Member], **order: Any) -> None:
        def tell(member: Member) -> None:
            # The part's own link notices a node that is really gone.
            for _ in range(2):
                with contextlib.suppress(LinkLost):
                    member.links.ask("obey", token=self._token, **order)
                    return

        for member in members:
            threading.Thread(target=tell, args=[member], daemon=True).start()

    def _keep_stacks(self, stacks: dict[str, str]) -> None:
        with contextlib.suppress(OSError):
            (self.job.folder.output / "stacks").mkdir(parents=True, exist_ok=True)
            for rank, text in stacks.items():
                (self.job.folder.output / "stacks" / f"rank-{rank}.txt").write_text(text, "utf-8")
                self.job.remark(f"Rank {rank} was here:\n{text.rstrip()}")

    def _drive(self, member: Member, collector: Collector | None) -> None:
        failure = None
        try:
            with member.links.conversation() as link:
                self._start(member, link)
                self._follow(member, link, collector)
        except LinkLost as lost:
            member.lose(str(lost))
            failure = {"kind": "node", "message": f"was lost: {lost}"}
        except Refused as refusal:
            failure = {"kind": refusal.kind, "message": str(refusal)}
        except Exception as error:
            log.exception("A fault in job %s", self.job.id)
            failure = {"kind": "setup", "node": self.head, "message": trouble(error)}
        finally:
            if member.name == self.head:
                self._own_part_is_over.set()
            if failure:
                self._events.put((member, {"event": "failed", "node": member.name, **failure}))
            self._events.put((member, {"event": "over"}))

    def _start(self, member: Member, link: Link) -> None:
        request, alone = self.job.request, len(self.members) == 1
        ranks = [len(slots) if request["each_slot"] else 1 for slots in self.slots.values()]
        link.ask(
            "run_part",
            job=self.job.id,
            attempt=self.number,
            head=self.head,
            request=request,
            secrets=self.job.secrets,
            token=self._token,
            more=self.more,
            slots=self.slots[member.name],
            node_rank=self.members.index(member),
            ranks=ranks,
            hosts=["127.0.0.1"] if alone else [each.facts["host"] for each in self.members],
        )
        self._events.put((member, {"event": "claimed"}))
        if member.name != self.head:
            self.kept_on.add(member.name)
            self.store.offer(link)
            folder = self.job.folder
            earlier = scan(folder.path, ["output"])
            names = [name for name in earlier.files if not name.endswith(UNFINISHED)]
            send_files(link, folder.path, [folder.call.name, *names])
            link.send(layout=earlier.layout)

    def _follow(self, member: Member, link: Link, collector: Collector | None) -> None:
        while (event := link.receive())["event"] != "over":
            try:
                if event["event"] == "beat":
                    link.send()
                elif event["event"] == "log":
                    self.job.log(event["body"])
                elif event["event"] in ("files", "synced", "finishing") and collector:
                    self._collect(member.name, link, collector, event)
                elif event["event"] == "usage":
                    self.job.add_usage(member.name, event)
                else:
                    if event.get("kind") in ("preempted", "ended"):
                        member.trouble = event["message"]
                    self._events.put((member, {**event, "node": member.name}))
            except OSError as error:
                failure = {"kind": "setup", "message": trouble(error), "node": self.head}
                self._events.put((member, {"event": "failed", **failure}))
        if not event["kept"]:
            self.kept_on.discard(member.name)

    def _collect(self, node: str, link: Link, collector: Collector, event: Message) -> None:
        """Answer a worker's `Handover`."""
        if event["event"] == "synced":
            collector.remove(node, event["deleted"])
            self.job.note_sync(node, event["missing"])
        elif event["event"] == "files":
            stored: list[str] = []
            try:
                collector.receive(node, link, event["layout"], stored)
            except OSError:
                link.send(stored=stored, failed=True)
                raise
            link.send(stored=stored, failed=False)
        elif self._own_part_is_over.wait(BEAT_SECONDS):
            link.send(again=collector.overwritten(node))
        else:
            link.send(wait=True)
