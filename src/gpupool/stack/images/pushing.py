"""Puts a built container in the registry of a pool's own account."""

from __future__ import annotations

import logging
import os
import subprocess
import sys

from gpupool.clouds.provider import account_for
from gpupool.errors import GpuPoolError, ProvisionError
from gpupool.node.host.environments.registry_login import logged_in
from gpupool.placement import PoolPlacement
from gpupool.util.home import home

log = logging.getLogger(__name__)


class Destination:
    """The repository for containers of one name, in a pool's first region. Making one makes the repository."""

    def __init__(self, pool: PoolPlacement, name: str) -> None:
        self._name = name
        self._region = pool.groups[0].offers[0].region
        self._containers = account_for(pool.spec.cloud, pool.spec.project).containers
        self._repository = self._containers.make_repository(name, self._region)

    def push(self, engine: str, built: str) -> str:
        """Push an image that docker or podman has. Returns its name by digest, which always means the same content."""
        inspected = subprocess.run(
            [engine, "image", "inspect", "--format={{.Id}}", built], capture_output=True, text=True
        )
        if inspected.returncode:
            raise GpuPoolError(f"{engine} does not have {built}: {inspected.stderr.strip()}")
        # An engine pushes only under a tag. One that follows from the content never moves.
        tag = inspected.stdout.strip().removeprefix("sha256:")[:16]
        target = f"{self._repository}:{tag}"
        host = target.partition("/")[0]
        log.info("Pushing %s as %s", built, target)
        with logged_in(host, self._containers.login(self._region), home()) as variables:
            for command in (["tag", built, target], ["push", target]):
                if subprocess.call([engine, *command], env={**os.environ, **variables}, stdout=sys.stderr):
                    raise GpuPoolError(f"{engine} could not push to {self._repository}. Its output above says why.")
        stored = self._containers.pushed(self._name, tag, self._region)
        if stored is None:
            raise ProvisionError(f"{engine} has pushed {target}, and the registry does not list it. Push it again.")
        return stored.id
