"""The head's queue: first come, first served, and a job gets all its slots or none."""

from __future__ import annotations

import contextlib
import functools
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpupool.node.allotment import Slots, allot, runs_in_place
from gpupool.node.attempt import Attempt
from gpupool.node.files import listing, read_json, receive_files, write_json
from gpupool.node.folders import ACTIVE, FORMAT, JobFolder, Record
from gpupool.node.jobs import Job, Jobs
from gpupool.node.members import Member
from gpupool.node.wire import Link, LinkLost, Message, Refused
from gpupool.node.worker import Worker

NODE_FAULTS = ("node", "preempted")
OWN_FAULTS = ("raised", "exited", "died")


class Head:
    def __init__(self, worker: Worker, jobs: Jobs, connect: Callable[[Message], Link]) -> None:
        self.worker, self.jobs, self._connect = worker, jobs, connect
        self.members: dict[str, Member] = {}
        self._taken: set[tuple[str, str]] = set()
        self._lock = threading.RLock()

    def recover(self) -> None:
        """Take up what an earlier agent on this node left."""
        self._set_members(read_json(self.worker.root / "members.json", []))
        for record in sorted(self.jobs.records(), key=lambda record: record["submitted"]):
            if record["state"] in ACTIVE:
                self.resume(record, "was restarted, or its agent was killed")

    def resume(self, record: Record, cause: str) -> None:
        folder = self.jobs.folder_of(record["id"])
        request = read_json(folder.request, {})
        # None tells a node that the build's credentials are lost. A request that does not say may have had some.
        build_secrets = None if request.get("has_build_secrets", True) else dict[str, str]()
        job = Job(folder, {**record, "head": self.worker.name}, request, {"job": {}, "build": build_secrets})
        # The log may have lost its end, and followers must not go on from beyond it.
        job.record["resumed"] = [time.time(), job.log_size]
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
        return self.overview()

    def _set_members(self, members: list[Message]) -> None:
        old, self.members = self.members, {}
        for facts in sorted(members, key=lambda facts: facts["name"] != self.worker.name):
            if facts["name"] in old and old[facts["name"]].facts == facts:
                self.members[facts["name"]] = old.pop(facts["name"])
                continue
            member = self.members[facts["name"]] = Member(facts, functools.partial(self._connect, facts))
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
        self.worker.store.take(link, request["snapshot"])
        receive_files(link, folder.path)
        for member in [*self.members.values()]:
            member.checked.wait()
        if known := self.jobs.record(job):
            return known
        if not allot(request, self._sizes(request), set()):
            raise Refused("has too few working nodes for this job. Run `gpupool up`", "misfit")
        write_json(folder.request, request)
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
            held = self.jobs.active[job] = Job(folder, {**record, "submitted": time.time()}, request, secrets)
            self.schedule()
        # The disk is the slowest part of a short job, so no record is written under the queue's lock if it can wait.
        self.jobs.save(held)
        return held.settled_record()

    def schedule(self) -> None:
        with self._lock:
            # Until every node has been tried, a large job would seem not to fit, and be passed.
            blocked = not all(member.checked.is_set() for member in self.members.values())
            used_by_others = self._occupied_slots()
            for job in [*self.jobs.active.values()]:
                if job.record["state"] != "queued" or self.worker.leaving or self.worker.stopping:
                    continue
                if blocked and job.request["count"]:
                    continue
                sizes = self._sizes(job.request)
                occupied = set() if runs_in_place(job.request) else used_by_others
                slots = allot(job.request, sizes, self._taken | occupied)
                if slots and time.monotonic() >= job.not_before:
                    self._start(job, slots)
                elif occupied and self.can_run(job) and not allot(job.request, sizes, occupied):
                    # Others may keep their cards for days, so later jobs can pass this one.
                    nodes = ", ".join(sorted({node for node, _ in occupied}))
                    job.remark_once(f"Waiting for GPUs that other programs are using on {nodes}.")
                else:
                    blocked = self.can_run(job)

    def _start(self, job: Job, slots: Slots) -> None:
        members = [self.members[name] for name in slots]
        held = {(name, slot) for name in slots for slot in slots[name]}
        self._taken |= held
        prices = [member.facts["usd_per_hour"] for member in members]
        fractions = [len(slots[each.name]) / each.facts["slots"][job.request["slot"]] for each in members]
        price = None if None in prices else sum(a * b for a, b in zip(prices, fractions, strict=True))
        job.change(state="running", started=time.time(), nodes=[*slots], usd_per_hour=price)
        more = sum(not other.request["service"] for other in [*self.jobs.active.values()]) > 1
        attempt = Attempt(job, slots, members, self.worker.name, self.worker.store, more)
        job.stop = attempt.interrupt
        threading.Thread(target=self._run, args=[job, attempt, held], daemon=True).start()

    def _run(self, job: Job, attempt: Attempt, held: set[tuple[str, str]]) -> None:
        self.jobs.save(job)
        failure = attempt.run()
        if failure:
            # What the failure did to the nodes must be known before they get the next job.
            for member in attempt.members:
                if member.reachable and member.facts["real_gpus"]:
                    member.ping(self.worker.lifetime)
        ended = time.time()
        job.change(seconds=job.record["seconds"] + ended - job.record["started"])
        with self._lock:
            self._taken -= held
            if failure:
                job.stop = None
                self._conclude(job, failure)
            self.schedule()
        if not failure:
            self._finish(job, "succeeded", None, ended)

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
        unfetched = ["result", "output"] if listing(job.folder.output) else ["result"]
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
