"""Does for plain `pulumi` what `gpupool up` does around the engine. The program runs it as a child."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

from gpupool.clouds.handover import BootImage, Handover
from gpupool.clouds.plain_run import NO_WAIT, ClusterName, Reply, Request
from gpupool.clouds.retirement import FORCE, is_forced
from gpupool.clouds.volumes import locate_volumes
from gpupool.errors import CouldNotLook, GpuPoolError, NodeError, ProvisionError
from gpupool.placement import Placement, place
from gpupool.protocol.inventory import Inventory
from gpupool.runner.runner import Runner
from gpupool.spec import ClusterSpec
from gpupool.stack import rescue
from gpupool.stack.accounts import Accounts
from gpupool.stack.checks import check_pools
from gpupool.stack.engine.driver import Engine
from gpupool.stack.engine.process import engine_failure
from gpupool.stack.engine.project import PulumiProject
from gpupool.stack.engine.state import State
from gpupool.stack.images import baking
from gpupool.stack.images.planned import with_images
from gpupool.stack.journal import UpdateJournal, scopes_in
from gpupool.stack.plan import Plan
from gpupool.stack.plan_volumes import PlannedVolumes
from gpupool.util.terminal import say


def _show_plan(request: Request, placement: Placement) -> None:
    plan = Plan(request.stack, placement, locations=request.locations, checks=check_pools(placement))
    plan.volumes = PlannedVolumes(locate_volumes(request.stack, placement, plan.first_region))
    print(with_images(plan, offline=False), flush=True)


def _make_way(request: Request, cluster: ClusterName) -> None:
    """Clear up after an update that was cut short, and save what is on the nodes that this one removes."""
    engine = Engine(PulumiProject(Path.cwd()), request.stack)
    if UpdateJournal(engine).was_destroying(cluster.id):
        raise ProvisionError(
            f"This stack is half removed. Finish that with `gpupool down {cluster.id}`, then run this again."
        )
    try:
        state = engine.state()
        if not (state and state.has_cluster(cluster.id)):
            _go_on_only_if_forced("gpupool does not find this stack's state. Export its PULUMI_BACKEND_URL.")
            return
        if state.interrupted:
            _remove_unrecorded(state, cluster)
        if state.cluster_outputs(cluster.id) and not state.was_made_from(cluster.id, request.spec):
            _vacate(engine, cluster)
    except GpuPoolError as error:
        raise ProvisionError(f"{error}\nFor plain `pulumi up`, {FORCE}=1 stands for --force.") from None


def _go_on_only_if_forced(cause: str) -> None:
    if not is_forced():
        raise CouldNotLook(f"It could not be found out which nodes this update removes:\n{cause}")
    say(f"Going on without knowing which nodes this update removes:\n{cause}")


def _remove_unrecorded(state: State, cluster: ClusterName) -> None:
    """Remove what the cloud made for a killed update. This one would make it a second time."""
    found = Accounts(cluster.id, scopes_in(state)).find_what_can_be_seen()
    if strays := rescue.strays_among(found, state):
        say(f"Removing what an interrupted update left: {', '.join(map(str, strays))}")
        rescue.remove_strays(cluster.id, strays)


def _vacate(engine: Engine, cluster: ClusterName) -> None:
    # A program is not told what its update replaces. A preview takes no lock, so one can run beside it.
    outcome = engine.preview(Handover())
    steps = [step for step in outcome.steps if step.name.startswith(f"{cluster.prefix}.")]
    doomed = [step.node for step in steps if step.is_node and step.op in ("replace", "delete")]
    if not outcome.ok:
        _go_on_only_if_forced(str(engine_failure(outcome.text)))
    elif doomed:
        state = engine.state(secrets=True)
        inventory = state.inventory_of(cluster.id) if state else None
        if inventory:
            rescue.vacate(inventory, doomed, is_forced())


def _wait(inventory: Inventory) -> None:
    accounts = Accounts.of(inventory)
    try:
        with contextlib.closing(Runner(inventory, accounts)) as runner:
            runner.wait_ready()
    except NodeError as error:
        running = accounts.launched()
        rented = [node.instance_id for node in inventory.nodes if node.instance_id]
        if running is not None and not running.keys() >= set(rented):
            remedy = "A node has ended, and the state does not know. `pulumi up --refresh` brings it back."
        else:
            remedy = f"The nodes are up, and billing if they are rented. With {NO_WAIT}=1, `pulumi up` does not wait."
        raise ProvisionError(f"{error}\n{remedy}") from None


def _regional_images(placement: Placement, make: bool) -> Reply:
    """The image of a `BakedImage`'s pool, by region. Of several types of machine, the first counts."""
    images = baking.images_of(placement, placement.pools[0])
    blueprint = images[0].blueprint
    by_region: dict[str, BootImage | None] = {}
    for image in [each for each in images if each.blueprint.name == blueprint.name]:
        by_region[image.region] = image.ensure() if make else image.if_ready()
    return Reply(images=by_region, name=blueprint.name, python=blueprint.python)


def answer(request: Request) -> Reply:
    """Do the work that a program has asked for."""
    placement = place(ClusterSpec.model_validate(request.spec))
    match request.work:
        case "plan":
            _show_plan(request, placement)
        case "make way":
            assert request.cluster
            _make_way(request, request.cluster)
        case "boot images":
            return Reply(images={**baking.boot_images(placement, request.locations)})
        case "wait":
            assert request.inventory
            _wait(request.inventory)
        case "find images" | "bake images":
            return _regional_images(placement, make=request.work == "bake images")
    return Reply()


def main(reply_path: str) -> None:
    """Read a request from standard input, and write the reply to a file."""
    try:
        reply = answer(Request.model_validate_json(sys.stdin.buffer.read()))
    except GpuPoolError as error:
        reply = Reply(error=str(error))
    Path(reply_path).write_text(reply.model_dump_json(), encoding="utf-8")
