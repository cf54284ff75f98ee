"""One node's part of a job: prepares it, starts its supervisor, and tells the head what happens."""

from __future__ import annotations

import contextlib
import logging
import queue
import shutil
import tempfile
import threading
import time
from pathlib import Path

from gpupool.errors import GpuPoolError
from gpupool.node.bootstrap import short_folder
from gpupool.node.host.environments.build import Build
from gpupool.node.host.host import Host
from gpupool.node.host.job_variables import JobVariables
from gpupool.node.host.masking import Masker
from gpupool.node.host.part_sync import PartSync
from gpupool.node.job.plan import PROGRAM, LaunchPlan
from gpupool.node.job_threads import in_job_thread
from gpupool.node.storage.output import LOOK_SECONDS, Ending, OutputWatch
from gpupool.protocol import parts
from gpupool.protocol.failures import FailureKind, Refused, failure_of
from gpupool.protocol.job_folder import UNFINISHED, JobFolder, remark
from gpupool.protocol.nodes import Device
from gpupool.protocol.request import SlotKind
from gpupool.protocol.wire import BEAT_SECONDS, SILENCE_SECONDS, Empty, Link, LinkLost, Message
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)


class Part:
    """The processes and files that one attempt of a job has on this node.

    `serve` talks to the head. A second thread talks to the supervisor, and puts its reports in a queue between them.
    """

    def __init__(self, host: Host, order: parts.RunPart, devices: list[Device]) -> None:
        self.order = order
        self.request = order.request
        self.devices = devices
        self._host = host
        self._sync: PartSync | None = None
        """On the head there is none: its ranks write straight into the job's folder."""
        if order.head == host.name:
            self._folder = JobFolder(host.root / "jobs" / order.job)
        else:
            self._folder = host.kept.begin(order.job, order.attempt)
            self._sync = PartSync(self._folder)
        self._reports: queue.Queue[Message] = queue.Queue(64)
        self._build = Build(order.secrets.build, self._remark, self.request.snapshot)
        secrets = order.secrets.job
        self._masker = Masker(secrets[name] for name in self.request.masked if name in secrets)
        self._watch: OutputWatch | None = None
        self._ending: Ending | None = Ending()
        """None once the ranks have all succeeded."""
        self._supervisor: Link | None = None
        self._lock = threading.Lock()

    def obey(self, order: parts.Go | parts.Stop) -> None:
        """Carry out an order of the head's."""
        with self._lock:
            if isinstance(order, parts.Stop):
                self._build.stop()
                if self._watch and not order.succeeded:
                    self._watch.before_stop()
            if self._supervisor:
                with ignoring("passing an order to a supervisor", LinkLost):
                    self._supervisor.send(order)

    def serve(self, head: Link) -> bool:
        """Run the part until all its processes are gone. Returns whether this node keeps files that the head lacks."""
        confirmed = kept = False
        try:
            head.send(parts.Claimed())
            if self._sync:
                self._host.snapshots.take(head, self.request.snapshot)
                self._sync.take_inputs(head)
            confirmed = self._run_and_report(head)
        finally:
            if self._sync:
                kept = self._host.kept.end(self._folder, confirmed)
        return kept

    def _run_and_report(self, head: Link) -> bool:
        """Run the ranks, and end them if the head falls silent. Returns whether the head has all their files."""
        running = in_job_thread(self._run)
        try:
            head.stream.settimeout(SILENCE_SECONDS)
            succeeded = self._relay(head)
            confirmed = not self._sync or self._sync.finish(head, succeeded)
            head.stream.settimeout(None)
            return confirmed
        except BaseException as error:
            log.warning("Ending the part of job %s, whose head cannot be told of it: %r", self.order.job, error)
            self.obey(parts.Stop(grace=1))
            while not running.done():
                self._next_report(0.05)
            raise

    def _next_report(self, seconds: float) -> Message | None:
        try:
            return self._reports.get(timeout=seconds)
        except queue.Empty:
            return None

    def _relay(self, head: Link) -> bool:
        """Pass reports on until the part is over. Returns whether its ranks all succeeded."""
        last_heartbeat = time.monotonic()
        has_told_of_leaving = succeeded = False
        while not isinstance(report := self._next_report(LOOK_SECONDS), Empty):
            if self._watch and (report is None or isinstance(report, parts.Log | parts.Usage)):
                # Whoever reads that a checkpoint was written may count on it.
                self._watch.look_if_due(soon=isinstance(report, parts.Log))
            if report:
                succeeded = succeeded or isinstance(report, parts.Done)
                head.send(report)
            if not has_told_of_leaving and (leaving := self._host.leaving):
                has_told_of_leaving = True
                head.send(parts.Failed(leaving))
            if time.monotonic() - last_heartbeat > BEAT_SECONDS:
                head.send(parts.Heartbeat())
                head.receive(Empty)
                last_heartbeat = time.monotonic()
            if self._sync:
                self._sync.sync_if_due(head)
        return succeeded

    # The rest runs in the second thread.

    def _report(self, report: Message) -> None:
        self._reports.put(self._masker.mask(report))

    def _remark(self, text: str) -> None:
        self._report(parts.Log(remark(text)))

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                self._supervise(cleanup)
        except (Refused, GpuPoolError) as refusal:
            if self._build.stopped:
                # The job's error may be the earlier one that stopped it.
                self._remark(f"Node {self._host.name} {refusal}.")
            self._report(parts.Failed(failure_of(refusal)))
        except Exception as error:
            log.exception("A fault in job %s", self.order.job)
            self._report(parts.Failed(failure_of(error)))
        finally:
            self._reports.put(Empty())

    def _supervise(self, cleanup: contextlib.ExitStack) -> None:
        request, host, folder = self.request, self._host, self._folder
        try:
            environment = host.environments.prepare(request.environment, self._build)
        except Refused:
            if self._build.stopped:
                return
            raise
        folder.output.mkdir(parents=True, exist_ok=True)
        folder.results.mkdir(exist_ok=True)
        workdir = None
        if request.snapshot:
            borrowed = host.workdirs.borrow(request.snapshot, request.project, request.cwd, folder.output, self._remark)
            workdir = cleanup.enter_context(borrowed)
        watch = self._watch = OutputWatch(folder, workdir)
        cleanup.callback(self._set_aside_unfinished, watch)
        # Short, because Ray puts sockets in it.
        scratch = Path(tempfile.mkdtemp(prefix="gp-", dir=short_folder()))
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)

        variables = JobVariables(self.order, host.settings)
        asked = variables.asked()
        assigned = variables.assigned(self.devices, folder.output, host.root / "lease")
        supervisor = cleanup.enter_context(
            host.starter.supervisor(
                environment, asked, request.preload, scratch, bool(self.devices), self.order.more_jobs
            )
        )
        try:
            self._launch(supervisor, self._plan(workdir or Path("/"), scratch, asked | assigned), watch)
        except LinkLost:
            if said := (scratch / "start.log").read_text(errors="replace")[-2000:].strip():
                raise Refused(f"could not start the job. Mend what this names:\n{said}", FailureKind.SETUP) from None
            raise Refused("lost the job's supervisor, which was killed") from None

    def _plan(self, code: Path, scratch: Path, env: dict[str, str]) -> LaunchPlan:
        order, request = self.order, self.request
        return LaunchPlan(
            job=order.job,
            launcher=request.launcher,
            command=request.command,
            python=request.python,
            cold=not request.preload,
            node_rank=order.node_rank,
            ranks=order.ranks,
            hosts=order.hosts,
            slots=len(order.slots) if request.slot is SlotKind.GPU else 0,
            devices=self.devices,
            fraction=len(order.slots) / self._host.slots.of(request.slot),
            folder=str(self._folder.path),
            scratch=str(scratch),
            cwd=str(code / request.cwd),
            path=[*(str(code / entry) for entry in request.path), PROGRAM],
            script=str(code / request.script) if request.script else None,
            env={**env, "GPUPOOL_CODE_DIR": str(code)},
            token=order.token,
            logging=request.logging,
            starts_ray_itself=request.starts_ray_itself,
        )

    def _launch(self, supervisor: Link, plan: LaunchPlan, watch: OutputWatch) -> None:
        with self._lock:
            if self._build.stopped:
                return
            supervisor.send(plan)
            self._supervisor = supervisor
        has_failed = self._follow(supervisor, watch)
        with self._lock:
            self._supervisor = None
        if has_failed and self.devices:
            # A lost GPU may be why.
            self._host.gpus.refresh()
            if unfit := self._host.share.unfit:
                self._remark(f"Node {self._host.name} {unfit}.")

    def _follow(self, supervisor: Link, watch: OutputWatch) -> bool:
        """Pass the supervisor's reports on until its ranks are gone. Returns whether one failed."""
        has_failed = False
        kinds = (*parts.SUPERVISOR_REPORTS, parts.RanksGone)
        while not isinstance(report := supervisor.receive(*kinds), parts.RanksGone):
            if isinstance(report, parts.Done):
                self._ending = None
            elif isinstance(report, parts.Failed) and not has_failed:
                has_failed = True
                watch.look(nobody_was_killed=not report.failure.was_killed and not self._build.stopped)
            self._report(report)
        if rest := self._masker.rest_of_log():
            self._reports.put(parts.Log(rest))
        if self._ending:
            self._ending = Ending(report.graceful, report.forced)
        return has_failed

    def _set_aside_unfinished(self, watch: OutputWatch) -> None:
        for name in watch.end(self._ending):
            self._remark(f"The job ended in the middle of writing {name}. That part is kept as {name}{UNFINISHED}.")
