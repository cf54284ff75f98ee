"""An image's environment as a recipe: the plain data from which a node or a Dockerfile builds it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpupool.catalog import cuda
from gpupool.images.python import CALLERS_PYTHON, python_of
from gpupool.images.torch_builds import TorchRequirement, torch_backend
from gpupool.protocol.recipe import Recipe
from gpupool.spec import CondaSpec, ImageSpec
from gpupool.spec.conda import package_name
from gpupool.spec.project import PythonProject
from gpupool.util.log import ignoring


@dataclass(frozen=True)
class NodeGpus:
    """What is known of a node's GPUs."""

    present: bool
    capability: float | None = None
    driver: int | None = None


def remarks_on(image: ImageSpec) -> list[str]:
    """List what an image's user should hear before it is built. A clash of Pythons raises ValueError."""
    notes = []
    python = python_of(image)
    if not image.python and python != CALLERS_PYTHON:
        notes.append(f"The image has Python {python} and you have {CALLERS_PYTHON}: it runs scripts, but no function.")
    asked = TorchRequirement(_all_requirements(image))
    if asked.is_newer_than_known:
        notes.append(f"{asked.line} is newer than gpupool knows, and is installed as its index has it.")
    return notes


def _all_requirements(image: ImageSpec) -> list[str]:
    return [*(PythonProject(image.files).requirements if image.files else []), *image.requirements, *image.constraints]


def image_recipe(image: ImageSpec, card: NodeGpus) -> Recipe:
    """Make the recipe of an image's environment for a node. It raises ValueError if that cannot work there."""
    python = python_of(image)
    recipe: Recipe = {"kind": "pip", "python": python, "requirements": image.requirements}
    if image.constraints:
        recipe["constraints"] = image.constraints
    if image.files:
        recipe["files"] = image.files
    gpu = card.present if image.gpu_enabled is None else image.gpu_enabled
    system_cuda = image.cuda.version if image.cuda else None
    requirements = _all_requirements(image)
    # Such a card or driver cannot run what PyPI's newest torch is built for.
    older = cuda.misfit("13.0", card.capability, card.driver) is not None
    if image.conda:
        channels, dependencies = image.conda.for_solver()
        if f"python={python}" not in dependencies:
            dependencies.append(f"python={python}")
        newest_cuda = "12.9" if older else "13.0"
        recipe["kind"] = "conda"
        recipe["channels"] = channels
        recipe["dependencies"] = dependencies
        recipe["cuda"] = (system_cuda or newest_cuda) if gpu else None
        backend = _backend_beside_conda(image.conda, requirements, card, system_cuda, gpu)
    else:
        backend = torch_backend(requirements, card.capability, card.driver, system_cuda, gpu)
    own_source = image.files and PythonProject(image.files).chooses_source_of("torch")
    recipe["torch_build"] = None if own_source or "--no-index" in requirements else backend
    if gpu and image.files and PythonProject(image.files).is_lock:
        _check_locked_torch(TorchRequirement(requirements), card)
    if gpu and older:
        recipe["newest_cuda"] = 12
    return recipe


def _check_locked_torch(asked: TorchRequirement, card: NodeGpus) -> None:
    """Refuse a locked torch that cannot run. One with no label is PyPI's build, and the node cannot choose another."""
    build = cuda.TORCH_ON_PYPI.get(asked.releases[0]) if asked.releases and "+" not in asked.line else None
    if build and (reason := cuda.misfit(build, card.capability, card.driver)):
        raise ValueError(
            f"the locked {asked.line} is built for CUDA {build}: {reason}. "
            "Lock another build from PyTorch's index, or name the pyproject.toml instead"
        )


def _conda_version(conda: CondaSpec, *names: str) -> str | None:
    """The major and minor version that one of these packages is held to."""
    for entry in conda.entries_for(*names):
        after_name = entry.rpartition("::")[2][len(package_name(entry)) :]
        if version := re.match(r"\s*=*\s*(\d+\.\d+)", after_name):
            return version[1]
    return None


def _backend_beside_conda(
    conda: CondaSpec, requirements: list[str], card: NodeGpus, system_cuda: str | None, gpu: bool
) -> str | None:
    """Choose the build of torch for the pip part, which is the one that the conda part has."""
    if conda.entries_for("cpuonly", "pytorch-cpu"):
        return torch_backend(requirements, None, None, None, False)
    toolkit = _conda_version(conda, "cudatoolkit", "cuda-version", "cuda-toolkit", "cuda", "cuda-nvcc")
    named = _conda_version(conda, "pytorch-cuda")
    if not named:
        if toolkit and conda.entries_for("pytorch") and (reason := cuda.misfit(toolkit, card.capability, card.driver)):
            raise ValueError(f"conda's pytorch for CUDA {toolkit} cannot work: {reason}. Name another CUDA")
        # torch's wheels bring their own CUDA, so conda's is only a preference.
        with ignoring("matching torch's build to conda's CUDA", ValueError):
            return torch_backend(requirements, card.capability, card.driver, system_cuda or toolkit, gpu)
        return torch_backend(requirements, card.capability, card.driver, system_cuda, gpu)
    asked = TorchRequirement(requirements)
    tag = "cu" + named.replace(".", "")
    if reason := cuda.misfit(named, card.capability, card.driver):
        raise ValueError(f"pytorch-cuda={named} cannot work: {reason}. Name another, or list torch under pip")
    if system_cuda and system_cuda[:2] != named[:2]:
        raise ValueError(f"pytorch-cuda={named} clashes with the image's CUDA {system_cuda}. Give both one version")
    known = [release for release in asked.releases if release in cuda.TORCH_BUILDS]
    has_build = any(named in cuda.TORCH_BUILDS[release] for release in known) or len(known) < len(asked.releases)
    if asked.cuda not in (None, named) or (asked.releases and not has_build):
        raise ValueError(f"pytorch-cuda={named} clashes with pip's {asked.line}, which is no {tag} build. Keep one")
    return None if asked.has_source else tag
