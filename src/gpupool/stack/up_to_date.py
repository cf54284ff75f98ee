"""Tells when an `up` has nothing to do, so that the program need not run a second time after its preview."""

from __future__ import annotations

from dataclasses import replace

from gpupool.catalog.kinds import kind_of
from gpupool.stack.accounts import Accounts
from gpupool.stack.engine.state import State
from gpupool.stack.plan import Plan


def is_up_to_date(state: State, plan: Plan) -> bool:
    """Whether an update would change nothing: no resource, no output, and nothing that it sees to outside Pulumi."""
    held = state.inventory
    if not (held and plan.inventory) or plan.steps or state.interrupted:
        return False
    if replace(plan.inventory, keys=held.keys) != held:
        return False
    if not state.was_made_from(held.id, plan.placement.spec.to_data()):
        return False
    # Only an update makes the volumes' bucket, which goes with its last volume.
    if any(volume.kept_on and kind_of(volume.kept_on).on_cloud for volume in held.volumes.values()):
        return False
    # A preview takes an instance that is on its way out for a sound one.
    running = {instance.id for instance in Accounts.of(held).instances()}
    return all(node.instance_id in running for node in held.nodes if node.instance_id)
