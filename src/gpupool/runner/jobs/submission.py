"""Sends a job's request to a head."""

from __future__ import annotations

import contextlib
import enum
import io
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from gpupool.errors import NodeError
from gpupool.node.job.script import Call
from gpupool.protocol.records import JobRecord
from gpupool.protocol.request import SlotKind
from gpupool.protocol.rpc import Accepted, Cancel, Submit
from gpupool.protocol.transfer import offer_snapshot, send_file
from gpupool.protocol.wire import Empty, Link, Message
from gpupool.runner.jobs import arguments
from gpupool.runner.jobs.finder import JobFinder
from gpupool.runner.jobs.hooks import JobAdditions, OutgoingJob, client_hooks
from gpupool.runner.jobs.request import PreparedJob, Work, build_request
from gpupool.runner.jobs.sizing import reported_hardware, shape_for
from gpupool.runner.jobs.sources import next_requests
from gpupool.runner.jobs.terminals import can_prompt
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.errors import Misfit, Unreachable
from gpupool.runner.nodes.group import NodeGroup
from gpupool.runner.options import Options
from gpupool.util.log import ignoring
from gpupool.util.owner import owner, user
from gpupool.util.terminal import say_once, step

log = logging.getLogger(__name__)

# Seconds between the tries to reach a head that may have taken a job.
_PAUSES = (0.5, 1, 2, 4, 8, 0)


class Caller(enum.Enum):
    """What the process that submits a job does next."""

    LEAVES = enum.auto()
    """It may end, so the job must not depend on it."""
    WAITS = enum.auto()
    ATTENDS = enum.auto()
    """It waits for this job alone, and lends it its terminal."""


class Submission:
    """A job that has been built for one group of nodes. `map` sends it many times, each with another call."""

    def __init__(
        self,
        finder: JobFinder,
        group: NodeGroup,
        prepared: PreparedJob,
        options: Options,
        send_code: Callable[[Link, list[str]], None] | None,
        original: JobRecord | None = None,
    ) -> None:
        """`send_code` sends the files of its snapshot that a head asks for. `original` is the job that it repeats."""
        self.group = group
        self.prepared = prepared
        self._options = options
        self._send_code = send_code
        self._original = original
        self._owner = owner()
        self._add_data(finder)
        if self.prepared.request.slot is SlotKind.GPU and not group.has_real_gpus():
            fault = group.head().facts.driver_fault
            cause = f"cannot use its GPUs ({fault})" if fault else "has fewer GPUs than slots"
            say_once(f"Pool {group.pool.name} {cause}, so its ranks run on the CPU.")

    @classmethod
    def of(cls, finder: JobFinder, group: NodeGroup, work: Work, options: Options, in_place: bool) -> Submission:
        """Build a job from the project as it is now."""
        group.require_current_head()
        hardware = reported_hardware(group, work.kind, options, shares_gpus=in_place)
        prepared = build_request(work, options, group.pool, hardware, in_place)
        return cls(finder, group, prepared, options, prepared.snapshot.send if prepared.snapshot else None)

    def _add_data(self, finder: JobFinder) -> None:
        """Say in the request where its data lies, and share its folders if it needs storage and has no bucket."""
        prepared, request = self.prepared, self.prepared.request
        has_bucket = self.group.pool.cloud in finder.inventory.storage
        if request.shared is None and not has_bucket and prepared.calls_storage_path:
            request = replace(request, shared=True)
        own = prepared.secrets
        if self._options.data:
            from gpupool.runner.jobs.data_sources import DataResolver

            resolver = DataResolver(finder, self.group, request.env, own.job)
            with step("Finding the job's data"):
                request = replace(request, data=[*request.data, *resolver.resolve(self._options.data)])
            own = replace(own, buckets=resolver.keys)
        self.prepared = replace(prepared, request=request, secrets=own)

    def send(
        self, call: Call | None, pickled: IO[bytes] | None, caller: Caller, secret_env: dict[str, str] | None = None
    ) -> JobRecord:
        """Submit one job, with its `call` and the file of that, which this closes. Returns the job's first record."""
        job = f"{time.strftime('%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        additions, is_detached = JobAdditions(), caller is Caller.LEAVES
        has_terminal = caller is Caller.ATTENDS and not self.prepared.request.kind.is_service and can_prompt()
        if self._options.pdb and not has_terminal:
            say_once("No terminal waits for the job, so an exception fails it and opens no pdb.")
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(pickled or io.BytesIO())
            outgoing = OutgoingJob(job, self.prepared, self._options, self.group, is_detached, bool(self._original))
            for hooks in client_hooks():
                stack.enter_context(hooks.before_submit(outgoing, additions))
            submit = self._message(job, call, additions, secret_env or {}, has_terminal)
            ahead = [] if is_detached else next_requests(job, has_results=call is not None)
            try:
                return self._deliver(submit, file, additions.files, ahead)
            except Misfit as error:
                log.info("Sizing job %s again: %s", job, error)
                return self._deliver(self._resized(submit), file, additions.files, ahead)

    def _message(
        self, job: str, call: Call | None, additions: JobAdditions, secret_env: dict[str, str], has_terminal: bool
    ) -> Submit:
        request, own = self.prepared.request, self.prepared.secrets
        hidden = additions.secrets | own.job | secret_env
        masked = list(dict.fromkeys([*additions.secrets, *request.masked, *secret_env]))
        request = replace(request, node_env=additions.node_env, has_secrets=bool(hidden or own.buckets), masked=masked)
        values = [hidden[name] for name in masked if name in hidden]
        return Submit(
            job,
            replace(request, has_terminal=has_terminal),
            replace(own, job=hidden),
            name=self._options.name,
            arguments=self._arguments(call, values) or None,
            user=user(),
            owner=self._owner,
            commit=self.prepared.commit,
        )

    def _arguments(self, call: Call | None, secrets: list[str]) -> str | None:
        request = self.prepared.request
        if request.kind.is_service:
            return None
        if self._original:
            return self._original.arguments
        return arguments.of_call(call, secrets) if call else arguments.of_command(request.command or [], secrets)

    def _resized(self, submit: Submit) -> Submit:
        """The same job, for the nodes that work now."""
        request = submit.request
        hardware = reported_hardware(self.group, request.kind, self._options, request.runs_in_place, refresh=True)
        shape = shape_for(request.kind, self._options, hardware)
        return replace(submit, request=replace(request, slot=shape.slot, count=shape.count, nodes=shape.nodes))

    def _deliver(self, submit: Submit, call: IO[bytes], files: dict[str, Path], ahead: Sequence[Message]) -> JobRecord:
        return self.group.on_head(lambda head: self._deliver_to(head, submit, call, files, ahead))

    def _deliver_to(
        self, head: AgentClient, submit: Submit, call: IO[bytes], files: dict[str, Path], ahead: Sequence[Message]
    ) -> JobRecord:
        """Send a job to a head. One that may have taken it is the only one that is asked again, so it runs once."""
        send_code = self._send_code
        may_have_it = False

        def dialogue(link: Link) -> JobRecord:
            nonlocal may_have_it
            link.send(submit)
            offer_snapshot(link, lambda digests: send_code(link, digests) if send_code else None)
            may_have_it = True
            send_file(link, "call", call, 0o600)
            for name, path in files.items():
                with path.open("rb") as file:
                    send_file(link, f"output/{name}", file)
            link.send(Empty())
            link.send_ahead(*ahead)
            return link.receive(Accepted).record

        for pause in _PAUSES:
            try:
                return head.talk(dialogue)
            except Unreachable as error:
                if not may_have_it:
                    raise
                log.info("Sending job %s again: %s", submit.job, error)
                cause = error
                time.sleep(pause)
            except KeyboardInterrupt:
                # The caller gets no job, and so could not cancel it.
                if may_have_it and head.is_open:
                    with ignoring(f"cancelling job {submit.job}", NodeError):
                        head.ask(Cancel(submit.job))
                raise
        raise NodeError(f"{cause} It may have taken job {submit.job}: see `gpupool jobs` before you submit again.")
