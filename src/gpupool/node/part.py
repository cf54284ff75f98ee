"""One node's part of a job: prepares it, starts its supervisor, and tells the head what happens."""

from __future__ import annotations

import contextlib
import queue
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpupool.node.bootstrap import short_folder
from gpupool.node.cards import Device
from gpupool.node.environments import Build
from gpupool.node.folders import UNFINISHED, JobFolder, remark
from gpupool.node.handover import Handover
from gpupool.node.job.plan import PROGRAM, was_killed
from gpupool.node.job_variables import JobVariables
from gpupool.node.masking import Masker
from gpupool.node.output import LOOK_SECONDS, Ending, OutputWatch
from gpupool.node.threads import log
from gpupool.node.wire import BEAT_SECONDS, SILENCE_SECONDS, Link, LinkLost, Message, Refused, trouble

if TYPE_CHECKING:
    from gpupool.node.worker import Worker


class Part:
    """The processes and files that one attempt of a job has on this node."""

    def __init__(self, worker: Worker, order: Message, devices: list[Device]) -> None:
        self.devices = devices
        self.worker, self.order, self.request = worker, order, order["request"]
        self.on_head = order["head"] == worker.name
        self.folder = JobFolder(worker.root / "jobs" / order["job"])
        if not self.on_head:
            self.folder = worker.kept.begin(order["job"], order["attempt"])
        self._events: queue.Queue[Message] = queue.Queue(64)
        self._build = Build(order["secrets"]["build"], self._remark, self.request["snapshot"])
        secrets = order["secrets"]["job"]
        self._masker = Masker(secrets[name] for name in self.request.get("masked", []) if name in secrets)
        self._watch: OutputWatch | None = None
        self._ending: Ending | None = Ending()
        """None once the ranks have all succeeded."""
        self._supervisor: Link | None = None
        self._lock = threading.Lock()
        self._handover = None if self.on_head else Handover(self.folder)

    def emit(self, **event: Any) -> None:
        self._events.put(self._masker.mask_event(event))

    def _remark(self, text: str) -> None:
        self.emit(event="log", body=remark(text))

    def obey(self, **order: Any) -> None:
        with self._lock:
            if order["do"] == "stop":
                self._build.stop()
            if order["do"] == "stop" and self._watch and not order.get("succeeded"):
                self._watch.before_stop()
            if self._supervisor:
                with contextlib.suppress(LinkLost):
                    self._supervisor.send(**order)

    def serve(self, head: Link) -> bool:
        """Returns once every process of the part is gone. It ends the part if the head falls silent.

        The answer says whether this node keeps files that the head lacks.
        """
        confirmed = kept = False
        try:
            head.send(event="claimed")
            if self._handover:
                self.worker.store.take(head, self.request["snapshot"])
                self._handover.take_inputs(head)
            runner = threading.Thread(target=self._run, daemon=True)
            runner.start()
            try:
                head.stream.settimeout(SILENCE_SECONDS)
                succeeded = self._relay(head)
                confirmed = not self._handover or self._handover.finish(head, succeeded)
                head.stream.settimeout(None)
            except BaseException:
                self.obey(do="stop", grace=1)
                while runner.is_alive():
                    with contextlib.suppress(queue.Empty):
                        self._events.get(timeout=0.05)
                raise
        finally:
            if self._handover:
                kept = self.worker.kept.end(self.folder, confirmed)
        return kept

    def _relay(self, head: Link) -> bool:
        """Pass events on until the part is over. Returns whether its ranks all succeeded."""
        beaten = time.monotonic()
        told = done = False
        while True:
            try:
                event = self._events.get(timeout=LOOK_SECONDS)
            except queue.Empty:
                event = {"event": None}
            if event["event"] == "over":
                return done
            if self._watch and event["event"] in (None, "log", "usage"):
                # Whoever reads that a checkpoint was written may count on it.
                self._watch.look_if_due(soon=event["event"] == "log")
            if event["event"]:
                done = done or event["event"] == "done"
                head.send(**event)
            if not told and (leaving := self.worker.leaving):
                told = True
                head.send(b"", event="failed", **leaving)
            if time.monotonic() - beaten > BEAT_SECONDS:
                head.send(event="beat")
                head.receive()
                beaten = time.monotonic()
            if self._handover:
                self._handover.sync_if_due(head)

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                self._supervise(cleanup)
        except Refused as refusal:
            if self._build.stopped:
                # The job's error may be the earlier one that stopped it.
                self._remark(f"Node {self.worker.name} {refusal}.")
            self.emit(event="failed", kind=refusal.kind, message=str(refusal))
        except Exception as error:
            log.exception("A fault in job %s", self.order["job"])
            self.emit(event="failed", kind="setup", message=trouble(error))
        finally:
            self.emit(event="over")

    def _supervise(self, cleanup: contextlib.ExitStack) -> None:
        request, worker = self.request, self.worker
        try:
            environment = worker.environments.prepare(request["environment"], self._build)
        except Refused:
            if self._build.stopped:
                return
            raise
        for folder in (self.folder.output, self.folder.results):
            folder.mkdir(parents=True, exist_ok=True)
        code = Path("/")
        if request["snapshot"]:
            project = request["snapshot"], request["project"], request["cwd"]
            code = cleanup.enter_context(worker.workdirs.borrow(*project, self.folder.output, self._remark))
        self._watch = watch = OutputWatch(self.folder, code if request["snapshot"] else None)
        cleanup.callback(self._set_aside_unfinished, watch)
        # Short, because Ray puts sockets in it.
        scratch = Path(tempfile.mkdtemp(prefix="gp-", dir=short_folder()))
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        devices, job_variables = self.devices, JobVariables(self.order, worker.settings)
        variables = job_variables.asked()
        assigned = job_variables.assigned(devices, self.folder.output, worker.root / "lease")
        supervisor = cleanup.enter_context(
            worker.starter.supervisor(environment, variables, request, scratch, bool(devices), self.order["more"])
        )
        plan = {
            **{key: self.order[key] for key in ("job", "node_rank", "ranks", "hosts", "token")},
            **{key: request[key] for key in ("launcher", "target", "python")},
            "slots": len(self.order["slots"]) if request["slot"] == "gpu" else 0,
            "devices": devices,
            "fraction": len(self.order["slots"]) / worker.slots[request["slot"]],
            "script": str(code / request["script"]) if request.get("script") else None,
            "logging": request.get("logging"),
            "starts_ray_itself": request.get("starts_ray_itself", False),
            "cold": not request["preload"],
            "tracks_in_output": "GPUPOOL_MLFLOW_STORE" in request["node_env"].get(worker.name, {}),
            "folder": str(self.folder.path),
            "scratch": str(scratch),
            "cwd": str(code / request["cwd"]),
            "path": [*(str(code / entry) for entry in request["path"]), PROGRAM],
            "env": {**variables, **assigned, "GPUPOOL_CODE_DIR": str(code)},
        }
        try:
            with self._lock:
                if self._build.stopped:
                    return
                supervisor.send(**plan)
                self._supervisor = supervisor
            failed = self._follow(supervisor, watch)
            with self._lock:
                self._supervisor = None
            if failed and devices:
                self._count_cards()
        except LinkLost:
            said = (scratch / "start.log").read_text(errors="replace")[-2000:].strip()
            if said:
                raise Refused(f"could not start the job. Mend what this names:\n{said}", "setup") from None
            raise Refused("lost the job's supervisor, which was killed") from None

    def _follow(self, supervisor: Link, watch: OutputWatch) -> bool:
        """Pass the supervisor's events on until its ranks are gone. Returns whether one failed."""
        failed = False
        while (event := supervisor.receive())["event"] != "over":
            if event["event"] == "done":
                self._ending = None
            elif event["event"] == "failed" and not failed:
                failed = True
                watch.look(nobody_was_killed=not was_killed(event) and not self._build.stopped)
            self.emit(**event)
        if rest := self._masker.rest_of_log():
            self._events.put({"event": "log", "body": rest})
        if self._ending:
            self._ending = Ending(event["graceful"], event["forced"])
        return failed

    def _set_aside_unfinished(self, watch: OutputWatch) -> None:
        for name in watch.end(self._ending):
            self._remark(f"The job ended in the middle of writing {name}. That part is kept as {name}{UNFINISHED}.")

    def _count_cards(self) -> None:
        """A lost card may be why the job failed."""
        self.worker.cards.refresh()
        if unfit := self.worker.share.unfit:
            self._remark(f"Node {self.worker.name} {unfit}.")
