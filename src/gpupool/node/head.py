"""The head's queue: first come, first served, and a job gets all its slots or none."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpupool.node.allotment import Slots, allot, runs_in_place
from gpupool.node.attempt import Attempt
from gpupool.node.files import flush, read_cache, write_json, write_whole
from gpupool.node.folders import ACTIVE, FORMAT, UNFINISHED, JobFolder, Record
from gpupool.node.jobs import Job, Jobs
from gpupool.node.members import CLOSED, Member
from gpupool.node.output import settle_after_crash
from gpupool.node.threads import log, logging_faults
from gpupool.node.transfer import receive_files
from gpupool.node.tree import flush_tree, scan
from gpupool.node.wire import Link, LinkLost, Message, Refused, trouble
from gpupool.node.worker import Worker

NODE_FAULTS = ("node", "preempted")
OWN_FAULTS = ("raised", "exited", "died")


class Head:
    def __init__(self, worker: Worker, jobs: Jobs, connect: Callable[[Message], Link]) -> None:
        self.worker, self.jobs, self._connect = worker, jobs, connect
        self.members: dict[str, Member] = {}
        self._taken: set[tuple[str, str]] = set()
        self._lock = threading.RLock()
        self.restore: Callable[[Job], None] = lambda job: None
        """Brings back the last whole copies of the files that a job was cut off in."""

    def recover(self) -> None:
        """Take up what an earlier agent on this node left."""
        self._set_members(read_cache(self.worker.root / "members.json", []))
        for record in sorted(self.jobs.records(), key=lambda record: record["submitted"]):
            if record["state"] in ACTIVE:
                with logging_faults(f"resuming job {record['id']}"):
                    self.resume(record, "was restarted, or its agent was killed")

    def resume(self, record: Record, cause: str) -> None:
        folder = self.jobs.folder_of(record["id"])
        request: Message = read_cache(folder.request, {})
        # None tells a node that the build's credentials are lost. A request that does not say may have had some.
        build_secrets = None if request.get("has_build_secrets", True) else dict[str, str]()
        job = Job(folder, {**record, "head": self.worker.name}, request, {"job": {}, "build": build_secrets})
        # The log may have lost its end, and followers must not go on from beyond it.
        job.record["resumed"] = [time.time(), job.log_size]
        if record["state"] == "running":
            job.record["kept_on"] = sorted({*record.get("kept_on", []), *record["nodes"]} - {record["head"]})
        for name in settle_after_crash(folder):
            job.remark(f"The job may have been in the middle of writing {name}. It is kept as {name}{UNFINISHED}.")
        failure = {"kind": "node", "node": record["head"], "message": cause}
        with self._lock:
            self.jobs.active[job.id] = job
            if job.withdrawn:
                self._finish_withdrawn(job, job.withdrawn)
            elif not (request and (request["target"] or folder.has_call())):
                failure["message"] += ", and the job's files had not reached its disk. Submit it again"
                self._finish(job, "lost", failure)
            elif request["has_secrets"]:
                failure["message"] += ", and the job's secrets were held only in its memory"
                self._finish(job, "lost", failure)
            elif record["state"] == "running":
                self._conclude(job, failure, "lost")
            else:
                self.jobs.update(job)
        self.schedule()

    def enlist(self, roster: list[list[Any]] | None, arrivals: list[Message]) -> Message:
        """Keep the members that `roster` names, if there is one, and add `arrivals`."""
        with self._lock:
            held = [member.facts for member in self.members.values()]
            kept = {each["name"]: each for each in held if not roster or [each["name"], each["id"]] in roster}
            members = [*{**kept, **{each["name"]: each for each in arrivals}}.values()]
            if members != held:
                write_json(self.worker.root / "members.json", members)
                self._set_members(members)
        for member in [*self.members.values()]:
            if member.trouble and any(each["name"] == member.name for each in arrivals):
                member.ping(self.worker.lifetime)
            member.checked.wait()
        self.schedule()
        others = [each for each in [*self.members.values()] if each.name != self.worker.name and each.reachable]
        return {
            **self.overview(),
            "other_heads": [each.name for each in others if each.is_a_head],
        }

    def fail_stranded(self) -> Message:
        """End the queued jobs that the pool has become too small for. Only `up` asks, once all nodes are members."""
        with self._lock:
            stranded = []
            for job in [*self.jobs.active.values()]:
                sizes = {name: member.facts["slots"][job.request["slot"]] for name, member in self.members.items()}
                if job.record["state"] == "queued" and not allot(job.request, sizes, set()):
                    message = "needs more than the pool has, now that it has shrunk. Grow it, and submit the job again"
                    self._finish(job, "failed", {"kind": "misfit", "message": message})
                    stranded.append(job.id)
            return {"jobs": stranded}

    def set_closed(self, closed: bool) -> Message:
        """Once this has returned, no job is accepted here until the node is opened again."""
        with self._lock:
            self.worker.set_closed(closed)
        if own := self.members.get(self.worker.name):
            own.ping(self.worker.lifetime)
        self.schedule()
        return {}

    def _set_members(self, members: list[Message]) -> None:
        old, self.members = self.members, {}
        for facts in sorted(members, key=lambda facts: facts["name"] != self.worker.name):
            if facts["name"] in old and old[facts["name"]].facts == facts:
                self.members[facts["name"]] = old.pop(facts["name"])
                continue
            member = self.members[facts["name"]] = Member(
                facts, functools.partial(self._connect, facts), self.worker.name
            )
            threading.Thread(target=member.watch, args=[self.worker.lifetime, self.schedule], daemon=True).start()
        for member in old.values():
            member.enlisted = False

    def overview(self) -> Message:
        members = [{**member.facts, "trouble": member.trouble} for member in [*self.members.values()]]
        return {"members": members, "active": [job.record for job in [*self.jobs.active.values()]]}

    def occupied(self) -> Message:
        """Have the nodes look at their cards now. Gives each one's slots that others are using."""

        def look(member: Member) -> list[str]:
            with contextlib.suppress(LinkLost):
                member.occupied = member.links.ask("look_at_cards")["occupied"]
            return member.occupied

        fit = [member for member in [*self.members.values()] if not member.trouble]
        with ThreadPoolExecutor(16) as threads:
            return {"slots": dict(zip([member.name for member in fit], threads.map(look, fit), strict=True))}

    def _occupied_slots(self) -> set[tuple[str, str]]:
        return {(member.name, slot) for member in [*self.members.values()] for slot in member.occupied}

    def _sizes(self, request: Message) -> dict[str, int]:
        fit = [member for member in [*self.members.values()] if member.checked.is_set() and not member.trouble]
        return {member.name: member.facts["slots"][request["slot"]] for member in fit}

    def can_run(self, job: Job) -> bool:
        return job.record["state"] == "running" or allot(job.request, self._sizes(job.request), set()) is not None

    @property
    def busy(self) -> bool:
        """A job that waits for nodes that are gone does not keep the others billing."""
        return any(not job.request["service"] and self.can_run(job) for job in [*self.jobs.active.values()])

    def submit(self, link: Link, job: str, request: Message, secrets: Message) -> Message:
        """Sending it twice does no harm, since the client chose the id."""
        if leaving := self.worker.leaving:
            raise Refused(f"{leaving['message']}. `gpupool up` brings the pool back.", "ended")
        folder = self.jobs.folder_of(job)
        try:
            return self._accept(link, job, folder, request, secrets)
        except (OSError, Refused):
            with self._lock:
                if not self.jobs.record(job):
                    shutil.rmtree(folder.path, ignore_errors=True)
            raise

    def _accept(self, link: Link, job: str, folder: JobFolder, request: Message, secrets: Message) -> Message:
        self.worker.store.take(link, request["snapshot"], durable=True)
        receive_files(link, folder.path)
        for member in [*self.members.values()]:
            member.checked.wait()
        if known := self.jobs.record(job):
            return known
        if not self.worker.closed and not allot(request, self._sizes(request), set()):
            raise Refused("has too few working nodes for this job. Run `gpupool up`", "misfit")
        write_whole(folder.request, [json.dumps(request).encode()])
        record = {
            **dict.fromkeys(["started", "ended", "error", "usd_per_hour", "resumed"]),
            **{key: request[key] for key in ("name", "kind", "service", "retries", "python", "snapshot")},
            **{"format": FORMAT, "id": job, "state": "queued", "attempt": 1, "seconds": 0},
            **{"pool": self.worker.settings["pool"], "head": self.worker.name, "nodes": []},
            **{"gpus": request["count"] if request["slot"] == "gpu" else 0, "usage": {}, "unfetched": []},
            "ranks": request["count"] if request["each_slot"] else 1,
        }
        with self._lock:
            if known := self.jobs.record(job):
                return known
            if self.worker.closed:
                raise Refused(CLOSED, "closed")
            held = self.jobs.active[job] = Job(folder, {**record, "submitted": time.time()}, request, secrets)
            self.schedule()
        # The disk is the slowest part of a short job, so no record is written under the queue's lock if it can wait.
        flush([folder.request, folder.call, self.jobs.folder])
        self.jobs.save(held)
        if not self.jobs.is_on_disk(job):
            full = trouble(OSError(errno.ENOSPC, "No space left"))
            self.withdraw(job, {"kind": "setup", "node": self.worker.name, "message": full})
            raise Refused(full, "setup")
        return held.settled_record()

    def schedule(self) -> None:
        with self._lock:
            # Until every node has been tried, a large job would seem not to fit, and be passed.
            blocked = not all(member.checked.is_set() for member in self.members.values())
            used_by_others = self._occupied_slots()
            for job in [*self.jobs.active.values()]:
                if job.record["state"] != "queued" or self.worker.leaving or self.worker.stopping:
                    continue
                try:
                    blocked = self._consider(job, blocked, used_by_others)
                except Exception as error:
                    self._finish(job, "failed", self._own_fault(job, error))

    def _consider(self, job: Job, blocked: bool, used_by_others: set[tuple[str, str]]) -> bool:
        """Start a queued job if it is its turn and it fits. Returns whether later jobs have to wait."""
        if blocked and job.request["count"]:
            return True
        sizes = self._sizes(job.request)
        occupied = set() if runs_in_place(job.request) else used_by_others
        slots = allot(job.request, sizes, self._taken | occupied)
        if slots and time.monotonic() >= job.not_before:
            self._start(job, slots)
            return blocked
        if not self.can_run(job):
            if not self.worker.closed:
                job.remark_once("Waiting for more nodes than can take work now. `gpupool status` shows them.")
            return blocked
        if occupied and not allot(job.request, sizes, occupied):
            # Others may keep their cards for days, so later jobs can pass this one.
            nodes = ", ".join(sorted({node for node, _ in occupied}))
            job.remark_once(f"Waiting for GPUs that other programs are using on {nodes}.")
            return blocked
        return True

    def _own_fault(self, job: Job, error: Exception) -> Message:
        """Log a fault of the head's own, and return it as the job's failure."""
        log.exception("A fault in job %s", job.id)
        return {"kind": "setup", "node": self.worker.name, "message": trouble(error)}

    def _start(self, job: Job, slots: Slots) -> None:
        members = [self.members[name] for name in slots]
        held = {(name, slot) for name in slots for slot in slots[name]}
        prices = [member.facts["usd_per_hour"] for member in members]
        fractions = [len(slots[each.name]) / each.facts["slots"][job.request["slot"]] for each in members]
        price = None if None in prices else sum(a * b for a, b in zip(prices, fractions, strict=True))
        job.change(state="running", started=time.time(), nodes=[*slots], usd_per_hour=price)
        more = sum(not other.request["service"] for other in [*self.jobs.active.values()]) > 1
        attempt = Attempt(job, slots, members, self.worker.name, self.worker.store, more)
        job.stop = attempt.interrupt
        threading.Thread(target=self._run, args=[job, attempt, held], daemon=True).start()
        self._taken |= held

    def _run(self, job: Job, attempt: Attempt, held: set[tuple[str, str]]) -> None:
        """An attempt's own thread. Whatever goes wrong in it, the slots are freed and the job does not stay running."""
        try:
            failure = self._attempt(job, attempt)
        except Exception as error:
            attempt.abandon()
            failure = self._own_fault(job, error)
        try:
            self._after(job, held, failure)
        except Exception as error:
            with self._lock:
                self._free(held)
                self._finish(job, "failed", self._own_fault(job, error))
                self.schedule()

    def _attempt(self, job: Job, attempt: Attempt) -> Message | None:
        self.jobs.save(job)
        if attempt.number > 1:
            self.restore(job)
        failure = attempt.run()
        if attempt.kept_on:
            job.change(kept_on=sorted({*job.record.get("kept_on", []), *attempt.kept_on}))
        if failure:
            self.restore(job)
            # What the failure did to the nodes must be known before they get the next job.
            for member in attempt.members:
                if member.reachable and member.facts["real_gpus"]:
                    member.ping(self.worker.lifetime)
        return failure

    def _after(self, job: Job, held: set[tuple[str, str]], failure: Message | None) -> None:
        ended = time.time()
        if not failure:
            with self._lock:
                self._free(held)
                self.schedule()
        job.change(seconds=job.record["seconds"] + max(ended - job.record["started"], 0))
        # A job's files are on the disk before its record says that it has them.
        products = scan(job.folder.path, ["results", "output"])
        flush_tree(job.folder.path, products)
        if not failure:
            return self._finish(job, "succeeded", None, ended)
        with self._lock:
            self._free(held)
            job.stop = None
            self._conclude(job, failure)
            self.schedule()

    def _free(self, held: set[tuple[str, str]]) -> None:
        """Only the first time, since the slots may be another job's by the second."""
        self._taken -= held
        held.clear()

    def _conclude(self, job: Job, failure: Message, state: str = "failed") -> None:
        kind, attempt = failure["kind"], job.record["attempt"]
        retried = NODE_FAULTS + OWN_FAULTS if job.request["retry_on_error"] else NODE_FAULTS
        if job.withdrawn:
            self._finish_withdrawn(job, job.withdrawn)
        elif kind == "busy":
            job.not_before = time.monotonic() + 0.5
            self.jobs.update(job, state="queued")
        elif kind in retried and attempt <= job.request["retries"]:
            job.remark(f"Attempt {attempt} is over: {failure['node']} {failure['message']}. Retrying.")
            self.jobs.update(job, state="queued", attempt=attempt + 1)
        else:
            self._finish(job, state, failure)

    def _finish(self, job: Job, state: str, failure: Message | None, ended: float | None = None) -> None:
        has_output = job.record.get("kept_on") or not scan(job.folder.output).is_empty
        unfetched = ["result", "output"] if has_output else ["result"]
        unfetched = unfetched[1:] if job.record["service"] else unfetched
        self.jobs.update(job, state=state, error=failure, ended=ended or time.time(), unfetched=unfetched)

    def _finish_withdrawn(self, job: Job, why: Message) -> None:
        self._finish(job, "cancelled" if why["kind"] == "cancelled" else "failed", why)

    def withdraw(self, job: str, failure: Message | None = None) -> Message:
        failure = failure or {"kind": "cancelled", "message": "was cancelled"}
        with self._lock:
            if (held := self.jobs.active.get(job)) and not held.withdrawn:
                if held.stop:
                    self.jobs.update(held, withdrawn=failure)
                    held.stop(failure)
                else:
                    self._finish_withdrawn(held, failure)
                    self.schedule()
        return {}
