"""The builder: a cheap machine whose disk becomes a baked image.

It is the one node of a temporary stack, so it has a node's watchdog and backstop, and `sweep` knows it.
"""

from __future__ import annotations

import base64
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from gpupool.clouds.handover import Handover
from gpupool.errors import GpuPoolError, NodeError, ProvisionError
from gpupool.images.user_data import render_seal
from gpupool.node.baking import IMAGING_SECONDS, BakeOrder
from gpupool.placement import Placement, place
from gpupool.protocol.inventory import Inventory
from gpupool.protocol.ledger import OVERHEAD_SECONDS
from gpupool.runner.nodes import program
from gpupool.runner.nodes.session import NoAnswer, NodeSession
from gpupool.runner.packing import recipes
from gpupool.runner.runner import Runner
from gpupool.spec import ClusterSpec, PoolSpec
from gpupool.spec.pool import BAKED_DISK_GB
from gpupool.stack import recovery, teardown
from gpupool.stack.accounts import Accounts
from gpupool.stack.engine.driver import Engine
from gpupool.stack.engine.project import TEMPORARY, find_project
from gpupool.stack.engine.state import State
from gpupool.stack.failover import Failover, GaveUp
from gpupool.stack.images.blueprint import Blueprint
from gpupool.stack.journal import UpdateJournal
from gpupool.util.terminal import say, step
from gpupool.util.units import show_duration

log = logging.getLogger(__name__)

BUILD_SECONDS = 2 * 3600
IDLE_SECONDS = 600
SEAL_SECONDS = 900
# As many as fit the quota of a new account.
CPUS = 4
# It stands where the pool's nodes do, and so reaches the same package servers.
_OF_THE_POOL = {"cloud", "project", "subnet", "private", "jump", "ssh_from", "instance_profile", "service_account"}
_START = """
import os, sys
sys.path[:0] = [{program!r}]
sys.path.append({program!r} + "/agent-libraries")
os.environ["PATH"] += ":/usr/local/cuda/bin"
from gpupool.node.baking import main
main()
"""


def builder_placement(blueprint: Blueprint, region: str, tags: dict[str, str]) -> Placement:
    """The builder's stack: one machine with no GPU, in a region."""
    container = blueprint.pool.image and blueprint.pool.image.container
    pool = {
        **blueprint.pool.model_dump(include=_OF_THE_POOL, exclude_defaults=True),
        "cpus": CPUS,
        "disk": BAKED_DISK_GB,
        "regions": [region],
        "machine_image": blueprint.base,
        # For its role's access to the container's repository.
        "image": {"container": container} if container else None,
    }
    pools = {"builder": PoolSpec.model_validate(pool)}
    return place(ClusterSpec(pools=pools, ttl=BUILD_SECONDS, idle_timeout=IDLE_SECONDS, storage="none", tags=tags))


def most_usd(placement: Placement) -> float:
    """The most that a builder costs, if it runs to all of its limits."""
    return placement.most_usd_per_hour * (BUILD_SECONDS + IMAGING_SECONDS + OVERHEAD_SECONDS) / 3600


@contextlib.contextmanager
def sealed_builder(blueprint: Blueprint, placement: Placement) -> Iterator[str]:
    """Give the id of an instance whose disk is ready to become the image. It ends with the block, whatever happens."""
    # With a name that follows from the image, the next bake finds what a killed one left.
    name = f"{TEMPORARY}builder-{blueprint.name[-16:]}"
    engine = Engine(find_project(name, Path.cwd()), name)
    with recovery.exclusive(engine) as journal:
        _remove(journal)
        engine.create()
        try:
            _start(journal, blueprint, placement)
            state = engine.state(secrets=True)
            assert state and state.inventory
            _prepare(blueprint, state.inventory)
            yield str(state.inventory.nodes[0].instance_id)
        finally:
            try:
                _remove(journal)
            except GpuPoolError as error:
                say(f"{error}\nThe builder ends itself, and `gpupool sweep` removes the rest.")


def _start(journal: UpdateJournal, blueprint: Blueprint, placement: Placement) -> None:
    try:
        with step("Starting the builder"):
            Failover(journal, placement, State({}), 0, Handover(builder_setup=blueprint.setup)).up()
    except GaveUp as error:
        raise ProvisionError(
            f"No image was made for pool {blueprint.pool_name}, for want of a builder. {error.cause}\n"
            "Mend that and try again, or take out `bake`."
        ) from None
    journal.clear()


def _remove(journal: UpdateJournal) -> None:
    state = journal.engine.state()
    if state or journal.crashed:
        teardown.destroy(journal, state)
    if state:
        journal.engine.remove()


def _prepare(blueprint: Blueprint, inventory: Inventory) -> None:
    """Wait for the builder's set-up, then have it install the environment and seal its disk."""
    try:
        with contextlib.closing(Runner(inventory, Accounts.of(inventory))) as runner:
            runner.wait_ready()
        _install_and_seal(blueprint, inventory)
    except NodeError as error:
        raise ProvisionError(f"No image was made for pool {blueprint.pool_name}. {error}") from None


def bake_order(blueprint: Blueprint, root: str) -> BakeOrder:
    """What the builder whose node folder is `root` is to install."""
    sent = blueprint.sent_files
    blobs = {}
    if sent:
        blobs = {digest: Path(source).read_bytes() for digest, source in sent.sources.items()}
        blobs[sent.digest] = sent.manifest
    # The builder has no GPU, from which an extension of torch could tell what to compile for.
    for_the_card = {"TORCH_CUDA_ARCH_LIST": str(blueprint.capability), "FORCE_CUDA": "1"}
    return {
        "root": root,
        "recipe": blueprint.recipe,
        "secrets": recipes.build_secrets(blueprint.recipe or {}),
        "snapshot": sent.digest if sent else None,
        "blobs": {digest: base64.b64encode(content).decode() for digest, content in blobs.items()},
        "variables": for_the_card if blueprint.capability else {},
        "efa": blueprint.has_efa,
        "seal": render_seal(),
    }


def _install_and_seal(blueprint: Blueprint, inventory: Inventory) -> None:
    (pool,) = inventory.pools
    (node,) = pool.nodes
    code = _START.format(program=f"{node.root}/programs/{program.digest()}")
    seconds = None
    try:
        with (
            step("Installing the environment on the builder"),
            contextlib.closing(NodeSession(pool, node, code, inventory.keys.client)) as session,
        ):
            session.send_line(bake_order(blueprint, node.root))
            while "sealed" not in (answer := session.receive(seconds)):
                if "error" in answer:
                    raise NodeError(f"The builder {answer['error']}")
                if "line" in answer:
                    log.info("Builder: %s", answer["line"])
                if "sealing" in answer:
                    seconds = SEAL_SECONDS
    except NoAnswer as silence:
        limit = f"A builder also ends {show_duration(BUILD_SECONDS)} after its start."
        raise NodeError(f"The builder was lost: {silence} {limit}") from None
