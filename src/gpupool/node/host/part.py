"""One node's part of a job: prepares it, starts its supervisor, and tells the head what happens."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import shutil
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

from gpupool.errors import GpuPoolError
from gpupool.node.bootstrap import short_folder
from gpupool.node.data.cache_folder import library_variables
from gpupool.node.host.environments.build import Build
from gpupool.node.host.environments.manager import Environment
from gpupool.node.host.host import Host
from gpupool.node.host.job_variables import JobVariables
from gpupool.node.host.part_files import PartFiles
from gpupool.node.host.part_health import PartHealth
from gpupool.node.host.part_terminals import PartTerminals
from gpupool.node.host.spare_recipe import SpareRecipe
from gpupool.node.job.plan import PROGRAM, LaunchPlan
from gpupool.node.job_threads import in_job_thread
from gpupool.node.masking import Masker
from gpupool.node.storage.bulk import Stopped
from gpupool.node.storage.finished import LOOK_SECONDS, Ending
from gpupool.node.storage.manifests import WORK
from gpupool.protocol import parts
from gpupool.protocol.failures import FailureKind, Refused, failure_of
from gpupool.protocol.job_folder import JobFolder, remark
from gpupool.protocol.nodes import Device
from gpupool.protocol.request import JobKind, SlotKind
from gpupool.protocol.transfer import receive_files, send_files
from gpupool.protocol.wire import BEAT_SECONDS, SILENCE_SECONDS, Empty, Link, LinkLost, Message
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

# Less than the head waits for an answer.
DUMP_SECONDS = SILENCE_SECONDS - 3


class Part:
    """The processes and files that one attempt of a job has on this node.

    `serve` talks to the head. A second thread talks to the supervisor, and puts its reports in a queue between them.
    """

    def __init__(self, host: Host, order: parts.RunPart, devices: list[Device]) -> None:
        self.order = order
        self.request = order.request
        self.devices = devices
        self._host = host
        self._health = PartHealth(host, devices)
        self.files: PartFiles | None = None
        """Once its folders and its data are ready, and until its ranks are gone."""
        self.spare_recipe: SpareRecipe | None = None
        """Set for a Ray job whose cluster could have been started ahead."""
        self._is_on_head = order.head == host.name
        job_folder = JobFolder(host.root / "jobs" / order.job)
        self._home = job_folder if order.in_place else host.kept.begin(order.job, order.attempt)
        self._folder = job_folder if self._is_on_head else self._home
        """Where its ranks find the call, and leave their results."""
        self._reports: queue.Queue[Message] = queue.Queue(64)
        self._build = Build(order.secrets.build, self._remark, self.request.snapshot)
        secrets = order.secrets.job
        self._masker = Masker(secrets[name] for name in self.request.masked if name in secrets)
        self._ending: Ending | None = Ending()
        """None once the ranks have all succeeded."""
        self._ended_by_itself = True
        self._job_succeeded = False
        self._is_saved = True
        self.terminals = PartTerminals(self._tell_supervisor)
        self._supervisor: Link | None = None
        self._dumps: queue.SimpleQueue[parts.Dumped] = queue.SimpleQueue()
        self._dumping = threading.Lock()
        self._lock = threading.Lock()

    def obey(self, order: parts.Order) -> None:
        """Carry out an order of the head's."""
        saving = self.files.saving if self.files else None
        match order:
            case parts.Commit() if saving:
                saving.commit(order)
            case parts.Commit(number):
                self._report(parts.Committed(number, None, "has ended"))
            case parts.CommitOver():
                if saving:
                    saving.commit_over(order)
            case parts.Attended():
                self.terminals.note_attendance()
            case _:
                self._tell_supervisor(order)

    def dump(self, keep: bool) -> parts.Dumped:
        """Where its ranks are. With `keep`, that goes into the job's output too."""
        dumped = parts.Dumped([])
        with self._dumping, ignoring("asking a supervisor for a dump", LinkLost, queue.Empty):
            with self._lock:
                if not self._supervisor:
                    return dumped
                # A new queue, so that an answer which came too late is not taken for this one.
                self._dumps = queue.SimpleQueue()
                self._supervisor.send(parts.Dump())
            dumped = self._masker.mask_dumps(self._dumps.get(timeout=DUMP_SECONDS))
        if keep and (files := self.files):
            files.keep_dumps(dumped.ranks)
        return dumped

    def after_signal(self) -> None:
        """Note that its ranks may have had SIGTERM from outside, so that a file which they closed may be cut off."""
        if files := self.files:
            files.saving.before_stop(is_late=True)

    def _tell_supervisor(self, order: parts.Go | parts.Stop | parts.StartShell) -> None:
        with self._lock:
            if isinstance(order, parts.Stop):
                self._job_succeeded = order.succeeded
                self._build.stop()
                if self.files and not order.succeeded:
                    self.files.saving.before_stop()
            if self._supervisor:
                with ignoring("passing an order to a supervisor", LinkLost):
                    self._supervisor.send(order)

    def serve(self, head: Link) -> bool:
        """Run the part until all its processes are gone. Returns whether this node keeps files that the store lacks."""
        kept = False
        try:
            head.send(parts.Claimed())
            if not self._is_on_head:
                self._host.snapshots.take(head, self.request.snapshot)
                receive_files(head, self._folder.path)
            self._run_and_report(head)
        finally:
            if not self.order.in_place:
                kept = self._host.kept.end(self._home, self._is_saved)
        return kept

    def _run_and_report(self, head: Link) -> None:
        """Run the ranks, and end them if the head falls silent."""
        running = in_job_thread(self._run)
        try:
            head.stream.settimeout(SILENCE_SECONDS)
            self._relay(head)
            if not self._is_on_head and (results := [f"results/{path.name}" for path in self._results()]):
                head.send(parts.SendingResults())
                send_files(head, self._folder.path, results)
            head.stream.settimeout(None)
        except BaseException as error:
            log.warning("Ending the part of job %s, whose head cannot be told of it: %r", self.order.job, error)
            if self.files and self.order.store.node and not self._host.settings.head:
                self.files.saving.is_abandoned = True
            self.obey(parts.Stop(grace=1))
            while not running.done():
                self._next_report(0.05)
            raise

    def _results(self) -> list[Path]:
        return list(self._folder.results.glob("[0-9]*"))

    def _next_report(self, seconds: float) -> Message | None:
        try:
            return self._reports.get(timeout=seconds)
        except queue.Empty:
            return None

    def _relay(self, head: Link) -> None:
        """Pass reports on until the part is over."""
        last_heartbeat = time.monotonic()
        has_told_of_leaving = has_told_of_gpu = False
        while not isinstance(report := self._next_report(LOOK_SECONDS), Empty):
            files, has_called = self.files, False
            if files and (report is None or isinstance(report, parts.Log | parts.Usage)):
                # Whoever reads that a checkpoint was written may count on it.
                has_called = files.saving.tick(soon=isinstance(report, parts.Log))
            if report:
                head.send(report)
            if not has_told_of_leaving and (leaving := self._host.leaving):
                has_told_of_leaving = True
                head.send(parts.Failed(leaving))
            if not has_told_of_gpu and self._ending and (failed := self._health.failure()):
                has_told_of_gpu = True
                head.send(failed)
            if has_called or time.monotonic() - last_heartbeat > BEAT_SECONDS:
                head.send(files.saving.heartbeat(is_done=not self._ending) if files else parts.Heartbeat())
                head.receive(Empty)
                if files and files.has_just_used_storage():
                    head.send(parts.HasOutput())
                last_heartbeat = time.monotonic()

    # The rest runs in the second thread.

    def _report(self, report: Message) -> None:
        self._reports.put(self._masker.mask(report))

    def _remark(self, text: str) -> None:
        self._report(parts.Log(remark(text)))

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                self._supervise(cleanup)
        except Stopped:
            log.info("Job %s was stopped while its files were fetched.", self.order.job)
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
        request, host = self.request, self._host
        try:
            environment = host.environments.prepare(request.environment, self._build)
        except Refused:
            if self._build.stopped:
                return
            raise
        self._folder.results.mkdir(exist_ok=True)
        # Short, because Ray puts sockets in it.
        scratch = Path(tempfile.mkdtemp(prefix="gp-", dir=short_folder()))
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        files = PartFiles(host, self.order, self._home, scratch, cleanup, self._report, lambda: self._build.stopped)
        self.files = files
        cleanup.callback(self._finish, files)
        with contextlib.ExitStack() as while_running:
            files.folders.share(while_running, lambda: self._build.stopped)
            self._run_ranks(environment, scratch, files)

    def _run_ranks(self, environment: Environment, scratch: Path, files: PartFiles) -> None:
        host = self._host
        variables = JobVariables(self.order, host.settings)
        asked = variables.asked()
        # On the caller's own machine the downloads are the caller's too, and a container may have models built in.
        # A cluster's nodes may have no internet, and only what was downloaded on the login node.
        if not (host.settings.is_local or host.settings.is_on_cluster or environment.container):
            asked |= library_variables(host.cache.libraries, {**os.environ, **environment.variables, **asked})
        assigned = variables.assigned(self.devices, host.root / "lease") | files.variables()
        plan = self._plan(files.folders.visible.get(WORK, Path("/")), scratch, asked | assigned)
        preload, has_gpus, keep = self.request.preload, bool(self.devices), self.order.more_jobs
        folders = files.paths_in_use()
        self.spare_recipe = SpareRecipe.of(plan, environment, asked, preload)
        ray = self.spare_recipe.shape if self.spare_recipe else None
        with host.starter.supervisor(environment, asked, preload, scratch, has_gpus, keep, folders, ray) as supervisor:
            try:
                self._launch(supervisor, plan, files)
            except LinkLost:
                self._ended_by_itself = False
                if said := (scratch / "start.log").read_text(errors="replace")[-2000:].strip():
                    problem = f"could not start the job. Mend what this names:\n{said}"
                    raise Refused(problem, FailureKind.SETUP) from None
                raise Refused("lost the job's supervisor, which was killed") from None

    def _finish(self, files: PartFiles) -> None:
        self._is_saved = False
        try:
            files.finish(self._ending, self._ended_by_itself)
        finally:
            self._is_saved = files.is_saved
            self.files = None
        has_succeeded = self._job_succeeded or (len(self.order.hosts) == 1 and not self._ending)
        if self.order.attempt <= self.request.retries and not has_succeeded:
            files.keep_for_retry()

    def _plan(self, code: Path, scratch: Path, env: dict[str, str]) -> LaunchPlan:
        order, request, settings = self.order, self.request, self._host.settings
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
            node_cpus=self._host.slots.cpu,
            folder=str(self._folder.path),
            scratch=str(scratch),
            cwd=str(code / request.cwd),
            path=[*(str(code / entry) for entry in request.path), PROGRAM],
            script=str(code / request.script) if request.script else None,
            env={**env, "GPUPOOL_CODE_DIR": str(code)},
            token=order.token,
            logging=request.logging,
            starts_ray_itself=request.starts_ray_itself,
            rank_variables=settings.rank_variables if request.kind is JobKind.DISTRIBUTED else {},
            sigterm_is_notice=bool(settings.head),
            trusts_network=settings.trusts_network,
        )

    def _launch(self, supervisor: Link, plan: LaunchPlan, files: PartFiles) -> None:
        with self._lock:
            if self._build.stopped:
                return
            files.before_ranks()
            supervisor.send(plan)
            self._supervisor = supervisor
            self.terminals.scratch = Path(plan.scratch)
        has_failed = self._follow(supervisor, files)
        with self._lock:
            self._supervisor = self.terminals.scratch = None
            self._dumps.put(parts.Dumped([]))
        if has_failed and self.devices:
            for report in self._health.after_failure():
                self._report(report)

    def _follow(self, supervisor: Link, files: PartFiles) -> bool:
        """Pass the supervisor's reports on until its ranks are gone. Returns whether one failed."""
        has_failed = False
        changes = files.saving.all_changes
        kinds = (*parts.SUPERVISOR_REPORTS, parts.Dumped, parts.RanksGone)
        while not isinstance(report := supervisor.receive(*kinds), parts.RanksGone):
            if isinstance(report, parts.Done):
                self._ending = None
            elif isinstance(report, parts.Dumped):
                self._dumps.put(report)
                continue
            elif isinstance(report, parts.Usage) and changes != files.saving.all_changes:
                changes = files.saving.all_changes
                report = replace(report, has_progressed=True)
            elif isinstance(report, parts.Failed) and report.failure.kind is FailureKind.PREEMPTED:
                self.after_signal()
                has_failed = True
            elif isinstance(report, parts.Failed):
                self._ended_by_itself &= not report.failure.was_killed
                if not has_failed:
                    files.saving.look(nobody_was_killed=not report.failure.was_killed and not self._build.stopped)
                has_failed = True
            self._report(report)
        if rest := self._masker.rest_of_log():
            self._reports.put(parts.Log(rest))
        if self._ending:
            self._ending = Ending(report.graceful, report.forced)
            self._ended_by_itself &= not report.forced
        return has_failed
