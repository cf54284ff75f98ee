"""Destroys a stack, and checks with the cloud that it is gone."""

from __future__ import annotations

from gpupool.clouds.contract import BILLING
from gpupool.clouds.registry import unregister
from gpupool.errors import GpuPoolError, ProvisionError
from gpupool.inventory import Inventory
from gpupool.runner import Runner
from gpupool.stack import recovery
from gpupool.stack.accounts import Accounts, remove
from gpupool.stack.state import State
from gpupool.terminal import say, step


class Busy(ProvisionError):
    """Jobs are at work on nodes that would go."""


def bring_home(inventory: Inventory, force: bool, nodes: list[str] | None = None) -> None:
    """Save what was not fetched, of all jobs or of those on `nodes`. Unless forced, running jobs refuse."""
    accounts = Accounts.of(inventory)
    if nodes is not None and (launched := accounts.launched()) is not None:
        # A node that has stopped or is ending runs no job, and nothing can be fetched from it.
        halted = {node.name for node in inventory.nodes if node.instance_id and node.instance_id not in launched}
        nodes = [name for name in nodes if name not in halted]
        if not nodes:
            return
    runner = Runner(inventory, accounts, patient=False)
    try:
        jobs = [
            job
            for job in runner.reachable_jobs()
            if nodes is None or set(nodes) & {job.record["head"], *job.record["nodes"]}
        ]
        working = [
            job.id for job in jobs if (job.is_active or job.whereabouts.may_still_run) and not job.record["service"]
        ]
        if working and not force:
            raise Busy(
                f"The stack {inventory.name} has jobs at work on nodes that would go: {', '.join(working)}. "
                "Wait for them, or end them with --force."
            )
        for job in [job for job in reversed(jobs) if job.is_active]:
            job.cancel()
        for job in jobs:
            if job.record["unfetched"] and (nodes is None or job.record["head"] in nodes):
                try:
                    say(f"Job {job.id} was not fetched. It is now in {job.rescue()}")
                except GpuPoolError as error:
                    if not (force or job.whereabouts.is_beyond_reach):
                        raise ProvisionError(f"Job {job.id} could not be saved: {error} --force gives it up.") from None
                    say(f"Job {job.id} could not be saved: {error}")
    finally:
        runner.close()


def destroy(note: recovery.Note, state: State | None) -> None:
    engine, accounts = note.engine, note.accounts(state)
    note.write(destroying=True)
    problems: dict[str, str] = {}
    left = []

    def run_engine(state: State) -> None:
        with step(f"Destroying {engine.stack}"):
            outcome = recovery.update(note, state, "destroy")
        problems["engine"] = "" if outcome.ok else outcome.text

    def remove_directly(billing_only: bool) -> None:
        try:
            remove([each for each in (accounts.find() if accounts else []) if each.kind in BILLING or not billing_only])
            problems["cloud"] = ""
        except ProvisionError as error:
            problems["cloud"] = str(error)

    if state:
        run_engine(state)
    if accounts and problems.get("engine"):
        # What bills goes now. The engine then tries the rest again, since only it knows of grants in other projects.
        say(f"The engine did not finish, and will try again:\n{problems['engine']}")
        remove_directly(billing_only=True)
        run_engine(State({}))
    if accounts:
        remove_directly(billing_only=False)
        left = accounts.find()
        if problems.get("engine") and not left:
            run_engine(State({}))
    failure = "\n".join(filter(None, problems.values()))
    if failure or left:
        remaining = "".join(f"\n  {each}" for each in left)
        raise ProvisionError(
            f"The stack {engine.stack} is not all gone. {failure}"
            + (f"\nStill there, and perhaps billing:{remaining}" if left else "")
            + f"\nRun `gpupool down {engine.stack}` again."
        )
    if stack_id := note.fields.get("id"):
        unregister(stack_id)
    note.clear()
