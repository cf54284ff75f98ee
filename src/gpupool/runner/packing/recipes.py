"""The environment that a job runs in, as a recipe for the node."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from gpupool.errors import SpecError, argument
from gpupool.node.host.environments.installing import SENT
from gpupool.protocol.inventory import Pool
from gpupool.protocol.recipe import Recipe
from gpupool.protocol.repositories import repository_of
from gpupool.runner.options import Options
from gpupool.util.terminal import say_once

if TYPE_CHECKING:
    from gpupool.images.recipe import NodeGpus
    from gpupool.spec import ImageSpec
    from gpupool.spec.arguments import ImageLike

PYTHON = "{}.{}".format(*sys.version_info)
LAST_DRIVER_OF_CUDA_12 = 575


def image_of(options: Options, stored: ImageLike | None = None) -> ImageSpec | None:
    """The image that a job's options name, else the one that is `stored` for its pool."""
    if not (given := options.image or options.software or stored):
        return None
    from gpupool.spec import ImageSpec, find_image

    with argument(f"The image {given!r}"):
        image = find_image(given)
    return image if isinstance(image, ImageSpec) else ImageSpec(**cast(dict[str, Any], image))


def check_python(image: ImageSpec | None) -> None:
    """Refuse an image for a pickled function, which runs only under the minor version that pickled it."""
    if image is None:
        return
    from gpupool.images.python import python_of

    with argument("In the image,"):
        python = python_of(image)
    if python.split(".")[:2] != PYTHON.split("."):
        raise SpecError(
            f"The image has Python {python}, and a function from this Python {PYTHON} cannot run there. "
            "Leave out the image's python, or run a script with `gpupool run`."
        )


def recipe_for(
    pool: Pool, image: ImageSpec | None, has_gpus: bool, capability: float | None, driver: int | None
) -> Recipe:
    """How a pool's nodes are to build an image's environment, or a mirror of this one, for their GPUs and driver."""
    named = image and image.names_environment
    if not named and (pool.python or (pool.shares_callers_disk and not (image and image.python))):
        return {"kind": "given", "python": pool.python or sys.executable}
    if image and image.container:
        return _container(pool, image.container)
    from gpupool.images.recipe import NodeGpus
    from gpupool.images.sending import with_sent_paths

    card = NodeGpus(has_gpus, capability, driver)
    with argument(f"On pool {pool.name},"):
        recipe = _for_unseen_driver(image, card) if pool.kind.is_cluster and has_gpus else _built(image, card)
        recipe = with_sent_paths(_with_indexes(recipe))
    _place_in_project(recipe)
    return recipe


def _built(image: ImageSpec | None, card: NodeGpus) -> Recipe:
    from gpupool.images.recipe import image_recipe, remarks_on

    if not (image and image.names_environment):
        return _mirrored(image, card)
    for note in remarks_on(image):
        say_once(note)
    return image_recipe(image, card)


def _for_unseen_driver(image: ImageSpec | None, card: NodeGpus) -> Recipe:
    """A recipe for nodes that are still to come. Unless the image names their driver, it keeps to CUDA 12 if it can."""
    if image and image.driver:
        return _built(image, replace(card, driver=int(image.driver[:3])))
    try:
        recipe = _built(image, replace(card, driver=LAST_DRIVER_OF_CUDA_12))
    except ValueError:
        recipe = _built(image, card)
        say_once("This environment needs CUDA 13, and so driver 580 or later on the cluster's nodes.")
    # That would refuse a build which the real driver may well run.
    recipe.pop("newest_cuda", None)
    return recipe


def _container(pool: Pool, container: str) -> Recipe:
    if pool.kind.is_cluster:
        raise SpecError(
            f"On pool {pool.name}, a container would run outside the allocation. Name pip or conda packages."
        )
    recipe: Recipe = {"kind": "container", "image": container}
    repository = repository_of(container)
    if repository and repository.cloud == pool.cloud:
        recipe["login"] = True
    return recipe


def _mirrored(image: ImageSpec | None, card: NodeGpus) -> Recipe:
    from gpupool.images.recipe import image_recipe, remarks_on
    from gpupool.runner.packing.mirror import read_mirror
    from gpupool.runner.packing.packages import site_stamps
    from gpupool.spec import CondaSpec, ImageSpec

    mirror = read_mirror(site_stamps())
    conda = CondaSpec.model_construct(channels=mirror.channels, dependencies=mirror.conda) if mirror.channels else None
    image = (image or ImageSpec()).model_copy(update={"pip": mirror.requirements, "conda": conda})
    for note in [*mirror.notes, *remarks_on(image)]:
        say_once(note)
    recipe = image_recipe(image, card)
    recipe["exact"] = True
    if mirror.scripts:
        recipe["scripts"] = mirror.scripts
    return recipe


def _with_indexes(recipe: Recipe) -> Recipe:
    """Add the caller's index settings that may be stored. A small folder of wheels among them travels."""
    from gpupool.node.host.environments.indexes import is_on
    from gpupool.runner.packing import indexes

    settings = indexes.index_settings(recipe)
    plain = {name: value for name, value in settings.items() if not indexes.may_hold_credential(name, value)}
    pins = recipe["requirements"] if recipe.get("exact") else None
    recipe["requirements"] = indexes.local_wheels(plain, pins) + recipe["requirements"]
    if recipe.get("exact"):
        # The caller has these very versions, so an index that lacks one is not where it came from.
        plain.setdefault("UV_INDEX_STRATEGY", "unsafe-first-match")
    if plain:
        recipe["indexes"] = plain
    if is_on(settings.get("UV_NO_INDEX")):
        recipe["torch_build"] = None
    return recipe


def _place_in_project(recipe: Recipe) -> None:
    """Point the build at what the project's snapshot holds already, so that it is not sent a second time."""
    from gpupool.runner.packing.project import project_root

    for sent in recipe.get("sent", []):
        source, root = Path(sent["source"]).resolve(), project_root().resolve()
        if source.is_relative_to(root):
            sent["place"] = str("project" / source.relative_to(root))


def sent_paths(recipe: Recipe) -> dict[str, Path]:
    """The caller's files and folders that the build needs, by their place in the snapshot."""
    return {each["place"]: Path(each["source"]) for each in recipe.get("sent", []) if each["place"] != "project"}


def build_secrets(recipe: Recipe) -> dict[str, str]:
    """What the build needs and must not be stored: index settings with a credential, and the recipe's variables."""
    if "requirements" not in recipe:
        return {}
    from gpupool.runner.packing import indexes

    settings = indexes.index_settings(recipe)
    secrets = {name: value for name, value in settings.items() if indexes.may_hold_credential(name, value)}
    known = dict(os.environ)
    if recipe.get("exact"):
        from gpupool.runner.packing.mirror import read_mirror
        from gpupool.runner.packing.packages import site_stamps

        known |= read_mirror(site_stamps()).private_urls
    lines = [*recipe["requirements"], *recipe.get("constraints", []), *recipe.get("channels", [])]
    for name in sorted(set(re.findall(r"\$\{(\w+)\}", " ".join(lines))) - {SENT}):
        if name not in known:
            raise SpecError(f"The image refers to ${{{name}}}, which is not set. Export it.")
        secrets[name] = known[name]
    return secrets
