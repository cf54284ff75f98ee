"""The environment that came with a baked image. Others start from its packages, and install only what differs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import cast

from gpupool.node.host.environments.installing import SENT_URL
from gpupool.protocol.recipe import Recipe
from gpupool.util.files import read_cache

BAKED_LINK = "baked"
"""The link to that environment, in the node's folder."""


def site_of(prefix: Path) -> Path:
    """The folder of an environment's Python packages."""
    # conda links python3.1 to the real folder, whose name is longer.
    return max(prefix.glob("lib/python3*/site-packages"), key=lambda site: len(site.parent.name))


def packages_in(prefix: Path) -> dict[str, Distribution]:
    """An environment's Python packages, by name."""
    found = distributions(path=[str(site_of(prefix))])
    return {each.name.lower().replace("_", "-"): each for each in found if each.metadata["Name"]}


def files_of(package: Distribution, prefix: Path) -> Iterator[Path]:
    """The files that a package has in an environment, with their bytecode."""
    site = site_of(prefix)
    tag = site.parent.name.replace("python", "cpython-").replace(".", "")
    for name in package.files or ():
        path = Path(os.path.normpath(site / name))
        bytecode = [path.parent / "__pycache__" / f"{path.stem}.{tag}.pyc"] if path.suffix == ".py" else []
        yield from filter(os.path.lexists, [path, *bytecode])


def _sources(recipe: Recipe) -> dict[str, object]:
    """What decides which file an installer takes for a name and a version."""
    options = [line for line in recipe["requirements"] if line.startswith("--") and SENT_URL not in line]
    # A mirror sets the strategy by itself, and pins every version.
    indexes = {name: value for name, value in recipe.get("indexes", {}).items() if name != "UV_INDEX_STRATEGY"}
    return {
        "installer": recipe["kind"],
        "Python": recipe["python"],
        "build of torch": recipe.get("torch_build"),
        "index or option": [indexes, options],
    }


@dataclass(frozen=True)
class BakedEnvironment:
    """The environment of the image that this node booted from."""

    prefix: Path

    @classmethod
    def fitting(cls, root: Path, recipe: Recipe, say: Callable[[str], None]) -> BakedEnvironment | None:
        """The node's baked environment, if it has one whose packages a build of `recipe` could have installed."""
        baked = cast(Recipe, read_cache(root / BAKED_LINK / "gpupool.json", {}))
        if not (baked and (recipe["requirements"] or recipe.get("files"))):
            return None
        theirs, ours = _sources(baked), _sources(recipe)
        if differing := [what for what in ours if ours[what] != theirs[what]]:
            say(f"It takes nothing from the baked image, which has another {' and '.join(differing)}.")
            return None
        # Beside conda's packages, nothing takes away those that a recipe has dropped.
        if recipe["kind"] == "conda" and not set(baked["requirements"]) <= set(recipe["requirements"]):
            say("Its pip part takes nothing from the baked image, which has requirements that it lacks.")
            return None
        return cls((root / BAKED_LINK).resolve())

    def link_into(self, prefix: Path) -> None:
        """Give a new environment the packages that uv installed here. They share files, since uv edits none."""
        present = packages_in(prefix)
        for name, package in packages_in(self.prefix).items():
            if name not in present and (package.read_text("INSTALLER") or "").strip() == "uv":
                for path in files_of(package, self.prefix):
                    self._link(path, prefix)

    def _link(self, path: Path, prefix: Path) -> None:
        target = prefix / path.relative_to(self.prefix)
        if os.path.lexists(target):
            return  # two packages list it
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.parent == self.prefix / "bin":
            # A command names its environment's Python. The two prefixes are equally long, so a binary stays whole.
            target.write_bytes(path.read_bytes().replace(os.fsencode(self.prefix), os.fsencode(prefix)))
            target.chmod(path.stat().st_mode)
        else:
            os.link(path, target, follow_symlinks=False)

    def has_other_torch_than(self, prefix: Path) -> bool:
        """Whether an environment has torch too, in another version."""
        ours, theirs = (packages_in(each).get("torch") for each in (self.prefix, prefix))
        return bool(ours and theirs and ours.version != theirs.version)
