"""What goes into a baked image, and the name that follows from it. It asks no cloud."""

from __future__ import annotations

import functools
import json
import os
import posixpath
import re
from dataclasses import dataclass
from urllib.parse import unquote

from gpupool.catalog.gpus import capability
from gpupool.catalog.machine import Machine
from gpupool.clouds.cloud_provider import cloud_provider_for
from gpupool.clouds.images import BAKED_PREFIX, container_name
from gpupool.images.compatibility import driver_to_install, expected_driver
from gpupool.images.user_data import Stage, render_setup
from gpupool.node.cloud_config import NODE_ROOT
from gpupool.node.host.environments.baked import BAKED_LINK
from gpupool.node.host.environments.installing import SENT_URL
from gpupool.protocol.inventory import Pool
from gpupool.protocol.recipe import Recipe, Sent
from gpupool.runner.packing import recipes
from gpupool.runner.packing.snapshot import Snapshot, take_snapshot
from gpupool.spec import ImageSpec, PoolSpec
from gpupool.util.files import digest_of
from gpupool.util.units import count

# The files of a local package that can say what it depends on.
_DECLARES_DEPENDENCIES = r"(.*/)?(pyproject\.toml|setup\.(py|cfg)|(requirements|dependencies|deps)[^./]*\.(txt|in))"
_DESCRIPTION_LENGTH = 255


@dataclass(frozen=True)
class Blueprint:
    """The image for one pool's nodes on one type of machine."""

    pool_name: str
    pool: PoolSpec
    machine: Machine

    @property
    def base(self) -> str:
        """The machine image that the builder boots from."""
        return cloud_provider_for(self.pool.cloud).base_image(self.pool, self.machine)

    @property
    def has_efa(self) -> bool:
        """Whether it gets EFA's libraries. It does if the machine can have EFA, to suit any size of pool."""
        return bool(self.machine.efa_interfaces and self.machine.gpus)

    @property
    def capability(self) -> float | None:
        """The compute capability of the nodes' GPUs, which packages from source are compiled for."""
        return capability(self.machine.gpu)

    @property
    def _driver(self) -> str | None:
        own_image = bool(self.pool.machine_image)
        return driver_to_install(self.pool.image, self.machine.gpu, own_image) if self.machine.gpus else None

    @functools.cached_property
    def setup(self) -> str:
        """The builder's script: the first stage of a plain node's own."""
        return render_setup(self.pool.image, self.machine, bool(self.pool.machine_image), self.has_efa, Stage.INSTALL)

    @functools.cached_property
    def recipe(self) -> Recipe | None:
        """The environment, as a job on the pool asks for it. None if the pool names a Python to use as it is."""
        driver = expected_driver(self.pool, self.machine)
        pool = Pool(name=self.pool_name, cloud=self.pool.cloud, nodes=[], python=self.pool.python)
        recipe = recipes.recipe_for(pool, self.pool.image, bool(self.machine.gpus), self.capability, driver)
        if recipe["kind"] == "given":
            return None
        return {**recipe, "without_own_code": True} if _own_packages(recipe) else recipe

    @property
    def python(self) -> str | None:
        """The path of the environment's interpreter in the image."""
        has_one = self.recipe and self.recipe["kind"] != "container"
        return f"{NODE_ROOT}/{BAKED_LINK}/bin/python" if has_one else None

    @functools.cached_property
    def sent_files(self) -> Snapshot | None:
        """The caller's files that the environment is built from, without the rest of the project."""
        sent = self.recipe.get("sent") if self.recipe else None
        if not (self.recipe and sent):
            return None
        whole = take_snapshot(also=recipes.sent_paths(self.recipe))
        places = tuple(f"{each['place']}/" for each in sent)
        listed = {name: entry for name, entry in json.loads(whole.manifest).items() if f"{name}/".startswith(places)}
        sources = {entry.rstrip("x"): whole.sources[entry.rstrip("x")] for entry in listed.values()}
        return Snapshot(whole.root, json.dumps(listed).encode(), sources)

    def _environment(self) -> object:
        """What decides the environment's packages. Neither the caller's paths nor the code of local packages do."""
        if self.recipe is None:
            return None
        portable = {key: value for key, value in self.recipe.items() if key not in ("root", "sent")}
        if self.recipe["kind"] == "container":
            return portable
        files = json.loads(self.sent_files.manifest) if self.sent_files else {}
        archives = {each["place"] for each in self.recipe.get("sent", [])}
        deciding = [
            entry for name, entry in files.items() if name in archives or re.fullmatch(_DECLARES_DEPENDENCIES, name)
        ]
        return [portable, sorted(deciding), self.capability]

    @functools.cached_property
    def name(self) -> str:
        """The image's name on every cloud and in every region."""
        return BAKED_PREFIX + digest_of([self.base, self.setup, self.has_efa, self._environment()])[:16]

    @property
    def contents(self) -> list[str]:
        """What it holds, in words. These are the steps that a boot from it skips."""
        image = self.pool.image or ImageSpec()
        steps = [f"apt ({_some([*image.apt, 'compilers'])})"]
        if self._driver:
            steps.append(f"driver {self._driver}")
        if image.cuda:
            steps.append(f"CUDA {image.cuda.version} ({_some([*image.cuda.libraries, *image.cuda.build])})")
        if self.has_efa:
            steps.append("EFA")
        if image.container:
            steps.append(f"container {container_name(image.container)}")
        elif self.recipe:
            steps.append(f"Python {self.recipe['python']} ({_some(_package_names(self.recipe))})")
        return steps

    @property
    def left_out(self) -> list[str]:
        """The caller's own packages, which an image never holds. Their dependencies are in it."""
        return [posixpath.basename(each["source"]) for each in _own_packages(self.recipe or {})]

    @property
    def description(self) -> str:
        """One line for the cloud's listing, in the characters that AWS takes."""
        text = f"For {self.machine.gpu or 'CPU'}: {'; '.join(self.contents)}"
        return re.sub(r"[^ -~]", "?", text)[:_DESCRIPTION_LENGTH]


def _own_packages(recipe: Recipe) -> list[Sent]:
    """The caller's folders and archives that it installs. A folder of wheels that stands for an index is none."""
    start = f"--find-links {SENT_URL}"
    lines = [line for line in recipe.get("requirements", []) if line.startswith(start)]
    indexes = {unquote(line.removeprefix(start)).strip("/") for line in lines}
    return [
        each for each in recipe.get("sent", []) if posixpath.dirname(each["path"]) not in indexes or _is_folder(each)
    ]


def _is_folder(sent: Sent) -> bool:
    return os.path.isdir(sent["source"])


def _package_names(recipe: Recipe) -> list[str]:
    """The packages that it names, torch first. A URL is left out, since it may hold a token."""
    lines = [*recipe.get("dependencies", []), *recipe["requirements"]]
    names = [match[1] for line in lines if (match := re.match(r"(?:\S+::)?(\w[\w.-]*)(?![\w.+:-]*://)", line))]
    files = [posixpath.basename(name) for name in recipe.get("files", {})]
    return sorted(dict.fromkeys([*files, *names]), key=lambda name: name != "torch")


def _some(names: list[str]) -> str:
    if len(names) > 4:
        return f"{', '.join(names[:3])} and {count(len(names) - 3, 'other')}"
    return ", ".join(names) or "nothing more"
