"""Tries a definition for real: one node of each pool, in a stack of its own that is always torn down."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from types import FrameType

from gpupool.doctor.node_checks import NodeChecks
from gpupool.doctor.results import CheckResult, attempt
from gpupool.errors import GpuPoolError
from gpupool.node.storage.bucket import BucketError
from gpupool.runner.runner import Runner
from gpupool.spec import ClusterSpec, PoolSpec
from gpupool.spec.volumes import AUTO
from gpupool.stack import attachment, recovery, teardown
from gpupool.stack.rescue import Consent
from gpupool.stack.stack import Stack
from gpupool.stack.temporary import temporary_name
from gpupool.util.log import ignoring
from gpupool.util.terminal import say
from gpupool.util.units import count

log = logging.getLogger(__name__)

# Room for installing a driver and building an environment.
TTL_SECONDS = 45 * 60
Handler = Callable[[int, FrameType | None], None]


def _one_node(pool: PoolSpec) -> PoolSpec:
    changes = {"nodes": 1, "hosts": pool.hosts[:1], "private_hosts": pool.private_hosts[:1], "reserve_for": None}
    return pool.model_copy(update=changes | {"max_nodes": pool.max_nodes and 1})


def trial_of(spec: ClusterSpec) -> ClusterSpec:
    """The same definition with one node in each pool, for a short time. A pool may idle while another is checked."""
    pools = {name: _one_node(pool) for name, pool in spec.pools.items()}
    # An `auto` volume would outlive the trial, in a bucket that nothing uses again.
    volumes = {name: place for name, place in spec.volumes.items() if place != AUTO}
    changes = {"pools": pools, "volumes": volumes, "ttl": TTL_SECONDS, "idle_timeout": TTL_SECONDS}
    return spec.model_copy(update=changes)


@contextlib.contextmanager
def _on_signals(handler: Handler) -> Iterator[None]:
    """Handle Ctrl-C, `kill` and a closed terminal alike. One that is ignored, as under nohup, stays so."""

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGHUP:
            # Printing to a terminal that is gone would fail, and stop the teardown.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, 1)
            os.dup2(nowhere, 2)
        handler(number, frame)

    heard = [
        each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, handle) for number in heard}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


class LiveCheck:
    """One run of `gpupool doctor --live`: it brings a temporary stack up, checks each node, and removes it."""

    def __init__(self, spec: ClusterSpec) -> None:
        # A temporary stack has a name, a Pulumi project, an id and so resources that no other stack has.
        self.stack = Stack(temporary_name(), trial_of(spec))
        self.results: list[CheckResult] = []
        self.runner: Runner | None = None
        self.interrupted = False
        self._stopping = False

    def run(self) -> list[CheckResult]:
        """Run every step, and the teardown whatever happens. Returns the results in order."""
        with _on_signals(self._interrupt):
            try:
                with ignoring("checking, which goes on to the teardown", KeyboardInterrupt):
                    self._check_all()
            finally:
                self._stopping = True
                self._step("teardown", self._tear_down)
        return self.results

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """Stop the checks at the first signal. No signal interrupts the teardown."""
        if self._stopping:
            os.write(2, f"gpupool: Still removing {self.stack.name}, so that nothing is left billing.\n".encode())
        else:
            self._stopping = True
            self.interrupted = True
            raise KeyboardInterrupt

    def _check_all(self) -> None:
        self._step("up", self._up)
        if self.runner:
            for group in self.runner.groups:
                self._check_node(NodeChecks(self.runner, group))

    def _check_node(self, node: NodeChecks) -> None:
        def step(name: str, work: Callable[[], str], *needs: CheckResult) -> CheckResult:
            return self._step(f"{node.pool.name}: {name}", work, *needs)

        boot = step("boot", node.boot)
        driver = step("driver", node.driver, boot)
        environment = step("environment", node.environment, boot, driver)
        step("CUDA", node.cuda, boot, driver, environment)
        step("all-reduce", node.all_reduce, boot, driver, environment)
        step("bucket", node.bucket, boot)
        step("watchdog", node.watchdog, boot)

    def _step(self, name: str, work: Callable[[], str], *needs: CheckResult) -> CheckResult:
        began = time.monotonic()
        failed = [each.check for each in needs if each.failed]
        try:
            if failed:
                result = CheckResult(name, "not run", f"{failed[0]} failed")
            else:
                say(f"{name} ...")
                result = attempt(name, work)
        except KeyboardInterrupt:
            self.results.append(CheckResult(name, "FAILED", "interrupted", round(time.monotonic() - began, 2)))
            raise
        self.results.append(result)
        return result

    def _up(self) -> str:
        self.stack.apply()
        self.runner = attachment.runner_of(self.stack.engine)
        return f"{count(len(self.runner.nodes), 'node')} in the stack {self.stack.name}"

    def _tear_down(self) -> str:
        attachment.forget(self.stack.engine)
        try:
            self._destroy()
        except GpuPoolError as error:
            # Ctrl-C at a terminal also reaches the engine's short commands.
            log.info("Trying the teardown once more: %s", error)
            self._destroy()
        return "nothing is left" if self._empty_own_bucket() else f"its jobs' records stay in {self.stack.spec.storage}"

    def _destroy(self) -> None:
        """Remove the stack without bringing a job home, so that no node or bucket that has failed can hold it up."""
        engine = self.stack.engine
        with recovery.exclusive(engine) as journal:
            state = engine.state(secrets=True)
            if state or journal.crashed:
                teardown.down(journal, state, Consent.RESULTS, engine.stack)

    def _empty_own_bucket(self) -> bool:
        """Remove the stack's folder from a bucket of the user's own, which outlives it. False if that is refused."""
        if self.runner is None or self.stack.spec.storage == "auto":
            return True
        try:
            for bucket in self.runner.finder.buckets:
                for name in list(bucket.names("")):
                    bucket.delete(name)
        except BucketError as error:
            log.info("Could not empty the stack's folder in the bucket: %s", error)
            return False
        return True
