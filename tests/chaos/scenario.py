"""The course of one seed: submit jobs, strike with faults, heal, and bring the stack down."""

import contextlib
import os
import time

from tests.chaos import faults
from tests.chaos.checks import home_record
from tests.chaos.loss import Loss
from tests.chaos.plan import Down

HANG_SECONDS = 300
"""No timing target: a wait that takes this long with every fault healed will not end."""
FAULT_SECONDS = 20
"""A command may wait for a fault to pass, so the fault is healed once the command has waited this long."""
STALL_SECONDS = 30
"""With jobs unfinished and no rank alive for this long, a user would run `gpupool up`."""
AFTER_DOWN_SECONDS = 30
DOWN_TRIES = 3


class Stuck(Exception):
    """The scenario cannot go on. The argument says what it was waiting for."""


class Scenario:
    """Runs a plan, and keeps the facts that the checks need."""

    def __init__(self, plan, pool, clients, witness):
        self.plan, self.pool, self.clients, self.witness = plan, pool, clients, witness
        self.violations = []
        """Pairs of a kind and its evidence."""
        self.steps = []
        """Pairs of a monotonic time and what was done then."""
        self.cures = []
        """What heals the faults that still last."""
        self.is_down = False
        self.was_forced = False
        self.jobs_may_fail = False
        """A fault has struck that ends jobs by its nature."""
        self.loss = Loss()
        self.unlisted = []
        """Accepted jobs that a healed pool did not list, and that were not home either."""
        self._down_was_cut_short = False
        self._watcher = None

    def run(self):
        try:
            self._start_jobs()
            self._strike()
            if not self.is_down:
                self._bring_down()
            self._call_again()
        except Stuck as stuck:
            self.violations.append(("stuck", str(stuck)))

    def note(self, step):
        self.steps.append((time.monotonic(), step))

    def accepted(self):
        return self.clients.told("accepted")

    def heal(self):
        if self.cures:
            self.note("heal")
        while self.cures:
            self.cures.pop()()

    def wait_until(self, condition, what):
        since = time.monotonic()
        while not condition():
            waited = time.monotonic() - since
            if waited > FAULT_SECONDS:
                self.heal()
            if waited > FAULT_SECONDS + HANG_SECONDS:
                raise Stuck(f"Still waiting for {what}")
            time.sleep(0.02 if waited < 1 else 0.1)

    def finish(self, *clients):
        for client in clients:
            self.wait_until(lambda client=client: client.is_over, client.title)

    @contextlib.contextmanager
    def expecting_the_stack_to_stay(self):
        """No instance or bucket may go during the block, unless a `down` has been let through."""
        before = self.pool.holdings()
        yield
        gone = before - self.pool.holdings()
        if gone and not (self.is_down or self.was_forced or self._down_was_cut_short):
            self.violations.append(("live stack removed", f"These went during a sweep: {sorted(gone)}"))
            # Nothing is left to run the other faults on.
            self.is_down = not self.pool.holdings()

    def _watch(self):
        """Replace the watching client, as a user's next command would start afresh."""
        if self._watcher:
            self._watcher.kill()
        self._watcher = self.clients.watch()
        self.wait_until(lambda: self._watcher.told("listing") or self._watcher.is_over, "a listing of the jobs")
        assert not self._watcher.is_over, self._watcher.output

    def _start_jobs(self):
        self._watch()
        for job in self.plan.jobs:
            client = self.clients.submit(job)
            self.finish(client)
            assert client.code == 0, f"A job was refused before any fault: {client.output}"
        self.wait_until(lambda: any(rank.epochs for rank in self.witness.ranks), "the first checkpoint")

    def _strike(self):
        for index, fault in enumerate(self.plan.faults):
            if index == self.plan.release_before:
                self._release()
            self.note(f"{fault.name} on nodes {fault.nodes}")
            getattr(faults, fault.name)(self, fault)
            if self.is_down:
                return
            time.sleep(fault.pause)
            self._use_pool(fault)
            if not fault.overlaps:
                self.heal()

    def _release(self):
        self.note("release the long jobs")
        self.witness.released = True

    def _use_pool(self, fault):
        """What a user does meanwhile: look at a job's output, or submit another."""
        jobs = self.accepted()
        if fault.fraction < 0.25:
            self.finish(self.clients.submit(fault.job))
        else:
            self.finish(self.clients.fetch(jobs[0] if fault.fraction < 0.75 else jobs[-1]))

    def _bring_down(self):
        last = self.plan.last_down
        self.heal()
        if not last.force:
            self._settle()
            # Some are fetched, and the rest are left to `down`.
            self.finish(*map(self.clients.fetch, self.accepted()[self.plan.seed % 3 :: 3]))
        self.down(last)
        for _ in range(DOWN_TRIES):
            if self.is_down:
                return
            # `down` refuses while a lost head's nodes may be saving, and names `up`.
            if self.plan.is_range and not (self.pool.is_up(0) or last.force or self._down_was_cut_short):
                self._up()
            self.down(Down(force=last.force))
            if not (self.is_down or last.force):
                self._settle()
        if not self.is_down:
            raise Stuck(f"`down` failed {DOWN_TRIES} times with every fault healed")

    def down(self, down):
        if down.during:
            self.note(f"{down.during} on nodes {down.nodes}")
            getattr(faults, down.during)(self, down)
        self.was_forced = self.was_forced or down.force
        sweeps = self.plan.on_cloud and down.event == "race"
        with self.expecting_the_stack_to_stay() if sweeps else contextlib.nullcontext():
            saved_before = set(os.listdir("gpupool_runs"))
            client = self.clients.command("down", "lab", "--yes", *(["--force"] if down.force else []))
            self.wait_until(lambda: faults.has_reached(client, down.moment, saved_before), client.title)
            time.sleep(down.delay if down.event else 0)
            rivals = self._race(down) if down.event == "race" else []
            if down.event == "kill":
                self.note("kill down")
                client.kill()
                self._down_was_cut_short = True
                rivals = [self.clients.submit(down.job)]
            self.finish(client)
            self.is_down = client.code == 0
            if self.is_down:
                self._check_at_exit()
            self.finish(*rivals)
        self.heal()
        if down.event == "kill" and not self.is_down:
            # A killed `down` may leave the pool closed, or half gone, until the next one.
            self.down(Down(force=down.force))

    def _race(self, down):
        rivals = [self.clients.submit(down.job), self.clients.command("extend", "lab", "1h")]
        if self.plan.on_cloud:
            rivals.append(self.clients.command("sweep", "--cloud", "gcp", "--yes"))
        return rivals

    def _check_at_exit(self):
        if self.plan.on_cloud and (instances := self.pool.still_running()):
            self.violations.append(("left running", f"As `down` exited 0: {instances}"))

    def is_settled(self, record):
        """A job whose head the cloud took stays `lost` for good, unless `up` makes that head again with its queue."""
        is_orphan = record["state"] == "lost" and record["head"] == self.loss.node
        return bool(record["ended"]) or (is_orphan and (self.is_down or not self.plan.is_range))

    def _settle(self):
        """Let every job end."""
        self._release()
        expected = self.accepted()
        self._watch()
        last_alive, ran_up = time.monotonic(), False

        def all_have_ended():
            nonlocal last_alive, ran_up
            listing = self._watcher.told("listing")[-1]
            if listing is not None and all(map(self.is_settled, listing)):
                listed = [record["id"] for record in listing]
                self.unlisted += [job for job in expected if job not in listed and not home_record(job)]
                return True
            if self.witness.alive():
                last_alive = time.monotonic()
            if time.monotonic() - last_alive > STALL_SECONDS and not ran_up:
                ran_up = True
                self._up()
            return False

        self.wait_until(all_have_ended, "every job to have an outcome")

    def _up(self):
        client = self.clients.command("up", "lab", "--yes")
        self.finish(client)
        if client.code:
            raise Stuck("`up` failed with every fault healed")
        self.clients.attach()
        if self.plan.on_cloud:
            self.pool.nodes = self.clients.runner.nodes
        self._watch()

    def _call_again(self):
        """Old clients call after `down`, which must start nothing."""
        listings = len(self._watcher.told("listing"))
        self.finish(self.clients.submit(self.plan.jobs[0]))
        self.wait_until(lambda: len(self._watcher.told("listing")) > listings, "the old client to call")
        self._watcher.kill()
        # The clients' own logins take a moment to leave. An agent or a long job would stay.
        deadline = time.monotonic() + AFTER_DOWN_SECONDS
        while (running := self.pool.still_running()) and time.monotonic() < deadline:
            time.sleep(0.5)
        if running:
            self.violations.append(("left running", f"After `down` exited 0: {running}"))
