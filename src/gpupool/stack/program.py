"""The Pulumi program of a gpupool project."""

from __future__ import annotations

import gc
import json
import os
from dataclasses import asdict
from pathlib import Path

import pulumi

from gpupool.clouds.cloud_provider import cloud_provider_for
from gpupool.clouds.component import GpuCluster, locations_of
from gpupool.clouds.handover import HANDOVER, Handover
from gpupool.compute import rehearsing
from gpupool.errors import GpuPoolError, SpecError
from gpupool.placement import rehearsal_of
from gpupool.protocol import inventory
from gpupool.spec import ClusterSpec
from gpupool.stack.definition import is_own_rehearsal
from gpupool.stack.engine.project import REHEARSAL, Reference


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


def _hand_back(cluster: GpuCluster, path: Path) -> None:
    """Write the inventory, without its keys. A preview that does not know all of it writes nothing."""
    public = {**cluster.inventory, "keys": {"client": "", "link": ""}}
    pulumi.Output.from_input(public).apply(lambda known: path.write_text(json.dumps(known)))


def main() -> None:
    """Declare the selected stack's pools, and export their inventory. A project's `stacks/__main__.py` calls it."""
    # The SDKs define thousands of classes, and collecting garbage among them is a third of the run.
    gc.disable()
    folder = os.environ.get(HANDOVER)
    handover = Handover.received() or Handover()
    try:
        if handover.capture:
            cloud_provider_for(handover.capture.cloud).declare_image(handover.capture)
            return
        spec = _own_definition() if handover.spec is None else ClusterSpec.model_validate(handover.spec)
        cluster = GpuCluster("gpupool", spec)
        pulumi.export(inventory.OUTPUT, cluster.inventory)
        if folder:
            chosen = {name: asdict(location) for name, location in locations_of(cluster.groups).items()}
            Path(folder, "locations.json").write_text(json.dumps(chosen))
            _hand_back(cluster, Path(folder, "inventory.json"))
    except GpuPoolError as error:
        if folder:
            refusal = {"spec": isinstance(error, SpecError), "text": str(error)}
            Path(folder, "refusal.json").write_text(json.dumps(refusal))
        # An exception deletes nothing, where a clean exit would delete everything.
        raise pulumi.RunError(str(error)) from None
