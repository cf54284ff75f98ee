"""Gets a job's container image onto the node."""

from __future__ import annotations

import logging
import shutil
import subprocess
from pathlib import Path

from gpupool.node.host.environments import efa, registry_login
from gpupool.node.host.environments.build import Build
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.recipe import Recipe
from gpupool.protocol.repositories import Repository, repository_of

log = logging.getLogger(__name__)


def _works(*command: str) -> bool:
    return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True).returncode


def pull(recipe: Recipe, root: Path, build: Build) -> tuple[str, str]:
    """Pull a recipe's container, unless an engine has it. Returns that engine, and the image to run."""
    image = recipe["image"]
    engines = [name for name in ("docker", "podman") if _works(name, "info")]
    if not engines:
        raise Refused("has no working docker or podman, which a container needs. Install one", FailureKind.SETUP)
    engine = next((name for name in engines if _works(name, "image", "inspect", image)), None)
    if engine is None:
        engine = engines[0]
        log.info("Pulling %s with %s", image, engine)
        repository = repository_of(image) if recipe.get("login") else None
        if repository and not registry_login.has_own_login(repository.host):
            _pull_with_role(engine, image, repository, root, build)
        else:
            build.run(engine, "pull", image)
    return engine, efa.image_with_plugin(engine, image, build)


def _pull_with_role(engine: str, image: str, repository: Repository, root: Path, build: Build) -> None:
    login = registry_login.login_of_role(repository)
    with registry_login.logged_in(repository.host, login, root) as variables:
        try:
            build.run(engine, "pull", image, variables=variables)
        except Refused as refusal:
            raise Refused(f"{refusal}\n{registry_login.remedy_for(repository)}", FailureKind.SETUP) from None
