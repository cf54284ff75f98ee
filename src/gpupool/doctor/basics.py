"""Checks of this machine's tools and credentials."""

from __future__ import annotations

import dataclasses
import subprocess

from gpupool.catalog.kinds import CLOUDS
from gpupool.clouds.provider import account_for
from gpupool.doctor.results import CheckResult, attempt
from gpupool.placement import Placement
from gpupool.runner.nodes.ssh import ssh_program
from gpupool.stack.engine.install import installed_engine


def _engine() -> str:
    engine = installed_engine()
    if not engine:
        return "not installed yet: the first plan or up installs it"
    version = subprocess.run([engine, "version"], capture_output=True, text=True, check=True).stdout
    return f"{version.strip()} at {engine}"


def _ssh() -> str:
    return subprocess.run([*ssh_program(), "-V"], capture_output=True, text=True, check=True).stderr


def _credentials(cloud: str, project: str | None) -> CheckResult:
    return attempt(cloud, lambda: account_for(cloud, project).check())


def check_tools() -> list[CheckResult]:
    """Check that Pulumi's engine and ssh run."""
    return [attempt("engine", _engine), attempt("ssh", _ssh)]


def check_credentials(placement: Placement | None) -> list[CheckResult]:
    """Check the credentials that a stack needs. With no stack, look for every cloud's: none has to be there."""
    if placement is None:
        results = [_credentials(cloud, None) for cloud in CLOUDS]
        return [dataclasses.replace(each, state="not set up") if each.failed else each for each in results]
    accounts = dict.fromkeys((pool.spec.cloud, pool.spec.project) for pool in placement.pools if pool.machines)
    return [_credentials(cloud, project) for cloud, project in accounts]
