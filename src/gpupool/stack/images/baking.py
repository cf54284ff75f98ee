"""Gives a baked image in a region: found there, copied from another, or baked."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpupool.clouds.errors import UnusableOffer
from gpupool.clouds.handover import BootImage, Capture, Handover, boot_image_key
from gpupool.clouds.images import MachineImages, StoredImage
from gpupool.clouds.location import Location
from gpupool.clouds.names import group_name
from gpupool.clouds.provider import account_for
from gpupool.clouds.scan import IncompleteScan, ResourceScan
from gpupool.errors import ProvisionError
from gpupool.placement import Placement, PoolPlacement
from gpupool.placement.machines import named_machine
from gpupool.runner.packing import recipes
from gpupool.stack.engine.driver import Engine
from gpupool.stack.engine.outcome import Outcome
from gpupool.stack.engine.project import TEMPORARY, find_project
from gpupool.stack.engine.reruns import Reruns
from gpupool.stack.images.blueprint import Blueprint
from gpupool.stack.images.builder import builder_placement, most_usd, sealed_builder
from gpupool.util.home import home
from gpupool.util.terminal import say, say_once, step
from gpupool.util.units import show_duration, show_usd

PENDING_SECONDS = 2 * 3600
POLL_SECONDS = 5


@dataclass(frozen=True)
class RegionalImage:
    """A blueprint's image in one region, whether or not it exists. `tags` go on all that is made for it."""

    blueprint: Blueprint
    region: str
    tags: dict[str, str]

    @classmethod
    def at(cls, placement: Placement, pool: PoolPlacement, machine_type: str, region: str) -> RegionalImage:
        """The image that a pool's nodes need on a type of machine, in a region."""
        blueprint = Blueprint(pool.name, pool.spec, named_machine(pool.spec, machine_type))
        return cls(blueprint, region, {**placement.spec.tags, **pool.spec.tags})

    @property
    def builder(self) -> Placement:
        """The stack that would bake it."""
        return builder_placement(self.blueprint, self.region, self.tags)

    @functools.cached_property
    def _images(self) -> MachineImages:
        return account_for(self.blueprint.pool.cloud, self.blueprint.pool.project).machine_images

    def here(self) -> StoredImage | None:
        """The region's own copy, in whatever state."""
        return self._images.find(self.blueprint.name, self.region)

    def elsewhere(self) -> StoredImage | None:
        """A finished copy in another region."""
        scan = ResourceScan()
        found = self._images.search(scan, None)
        copy = next((each for each in found if each.name == self.blueprint.name and each.state == "ready"), None)
        if scan.causes and not copy:
            say_once(f"{IncompleteScan([], scan.causes)}\nAn image there is not seen, and is baked again.")
        return copy

    def if_ready(self) -> BootImage | None:
        """The image, if nodes in the region can boot from it now."""
        image = self.here()
        return _to_boot(image) if image and image.state == "ready" else None

    def ensure(self) -> BootImage:
        """The image, once nodes in the region can boot from it."""
        with _one_at_a_time(self.blueprint.name):
            return _to_boot(self._settled() or self._make())

    def _settled(self) -> StoredImage | None:
        """The region's copy, after waiting for one that is being made. One that failed is removed."""
        deadline = time.monotonic() + PENDING_SECONDS
        with step(f"Waiting for the image {self.blueprint.name}"):
            while (image := self.here()) and image.state == "pending":
                if time.monotonic() > deadline:
                    raise ProvisionError(
                        f"The image {image} is still not ready after {show_duration(PENDING_SECONDS)}. "
                        f"Try again later, or start over with `gpupool image rm {image.name}`."
                    )
                time.sleep(POLL_SECONDS)
        if image and image.state == "failed":
            say(f"Removing the image {image}, which the cloud failed to make.")
            self._images.remove(image)
            return None
        return image

    def _make(self) -> StoredImage:
        blueprint = self.blueprint
        if original := self.elsewhere():
            say(f"Copying the image {original} to {self.region}.")
            return self._capture(original.id, original.region)
        # Before any machine is paid for.
        recipes.build_secrets(blueprint.recipe or {})
        builder = self.builder
        machine = builder.pools[0].machines[0].name
        cost = show_usd(most_usd(builder))
        say(f"Baking the image {blueprint.name} for pool {blueprint.pool_name} on a {machine}, for at most {cost}.")
        with sealed_builder(blueprint, builder) as instance:
            return self._capture(instance, None)

    def _capture(self, source: str, source_region: str | None) -> StoredImage:
        pool = self.blueprint.pool
        name, description = self.blueprint.name, self.blueprint.description
        capture = Capture(pool.cloud, pool.project, self.region, name, description, self.tags, source, source_region)
        reruns = Reruns(self.builder)
        while True:
            with step(f"Making the image {name} in {self.region}"):
                outcome = _run_image_stack(capture)
            # After a failure too: a colleague's may have taken the name first, or the answer may have been lost.
            if image := self._settled():
                return image
            if outcome.ok or not reruns.pause_after(outcome):
                cause = outcome.text or "The cloud does not list it. Try again."
                raise ProvisionError(f"The image {name} could not be made in {self.region}:\n{cause}")


def _to_boot(image: StoredImage) -> BootImage:
    return BootImage(image.name, image.id, image.disk_gb)


def _run_image_stack(capture: Capture) -> Outcome:
    """Run the stack whose one resource is the image, and then forget the stack.

    The account's own listing is the only record of an image, since that is all that a colleague has.
    """
    name = f"{TEMPORARY}image-{secrets.token_hex(4)}"
    engine = Engine(find_project(name, Path.cwd()), name)
    engine.create()
    try:
        return engine.up(Handover(capture=capture))
    finally:
        engine.remove(force=True)


@contextlib.contextmanager
def _one_at_a_time(name: str) -> Iterator[None]:
    """Have this machine's other processes wait for an image, and not bake it again."""
    with (home("running") / f"{name}.lock").open("w") as lock:
        with step(f"Waiting for another gpupool process, which is making the image {name}"):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def boot_images(placement: Placement, locations: Mapping[str, Location]) -> dict[str, BootImage]:
    """Make sure of the images that groups need at these locations, which are by group name."""
    images = {}
    for pool in placement.pools:
        for group in pool.groups if pool.spec.bake else []:
            if location := locations.get(group_name(pool.name, group.region)):
                machine_types = [location.machine_type]
                if pool.launched:
                    machine_types = [
                        each.machine.name for each in pool.launched.offers if each.region == location.region
                    ]
                for machine_type in dict.fromkeys(machine_types):
                    image = RegionalImage.at(placement, pool, machine_type, location.region)
                    images[boot_image_key(pool.name, machine_type, location.region)] = image.ensure()
    return images


def images_of(placement: Placement, pool: PoolPlacement) -> list[RegionalImage]:
    """A pool's image for each region and type of machine that failover could take it to, in that order."""
    account = account_for(pool.spec.cloud, pool.spec.project)
    usable: dict[tuple[str, str], RegionalImage] = {}
    problems = []
    for offer in [offer for group in pool.working_groups for offer in group.offers]:
        key = offer.machine.name, offer.region
        if key in usable:
            continue
        try:
            account.locate(pool.spec, offer, 0)
        except UnusableOffer as problem:
            problems.append(str(problem))
        else:
            usable[key] = RegionalImage.at(placement, pool, *key)
    if not usable:
        raise ProvisionError(f"Pool {pool.name} cannot start: {' '.join(dict.fromkeys(problems))}")
    return list({(image.blueprint.name, image.region): image for image in usable.values()}.values())
