"""The Pulumi program of a gpupool project."""

from __future__ import annotations

import gc
import json
import os
from dataclasses import asdict
from pathlib import Path

import pulumi

from gpupool.clouds.component import GpuCluster
from gpupool.clouds.location import Location
from gpupool.clouds.names import group_name
from gpupool.compute import rehearsing
from gpupool.errors import GpuPoolError, SpecError
from gpupool.placement import rehearsal_of
from gpupool.protocol import inventory
from gpupool.spec import ClusterSpec
from gpupool.stack.definition import is_own_rehearsal
from gpupool.stack.engine.project import HANDOVER, REHEARSAL, Reference


def _own_definition() -> ClusterSpec:
    """The definition that the selected stack is named after, for plain `pulumi up`."""
    stack = pulumi.get_stack()
    definition = Reference.of(stack).definition
    if not definition:
        raise SpecError(f"There is no stacks/{stack.removesuffix(REHEARSAL)}.yaml. Write it, or select another stack.")
    spec = ClusterSpec.load(definition.absolute())
    if rehearsing() and not stack.endswith(REHEARSAL) and not is_own_rehearsal(spec):
        raise SpecError(f"A rehearsal must not take the real stack's place. Select the stack {stack}{REHEARSAL}.")
    return rehearsal_of(spec) if stack.endswith(REHEARSAL) else spec


def main() -> None:
    """Declare the selected stack's pools, and export their inventory. A project's `stacks/__main__.py` calls it."""
    # The SDKs define thousands of classes, and collecting garbage among them is a third of the run.
    gc.disable()
    handover = os.environ.get(HANDOVER)
    try:
        given = json.loads(Path(handover, "given.json").read_text()) if handover else {}
        spec = ClusterSpec(**given["spec"]) if given else _own_definition()
        forced = {name: Location(**fields) for name, fields in given.get("locations", {}).items()}
        cluster = GpuCluster("gpupool", spec, locations=forced)
        pulumi.export(inventory.OUTPUT, cluster.inventory)
        if handover:
            chosen = {group_name(each.pool.name, each.group.region): asdict(each.location) for each in cluster.groups}
            Path(handover, "locations.json").write_text(json.dumps(chosen))
    except GpuPoolError as error:
        if handover:
            Path(handover, "refusal.json").write_text(
                json.dumps({"spec": isinstance(error, SpecError), "text": str(error)})
            )
        # An exception deletes nothing, where a clean exit would delete everything.
        raise pulumi.RunError(str(error)) from None
