"""Checks what gpupool needs, and says what to do about each thing that is missing."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import typer

from gpupool.cli.common import Json, print_json, print_table
from gpupool.errors import GpuPoolError

Check = tuple[str, Callable[[], str], bool]
"""Its name, what makes it, and whether it has to pass."""
_RAISE_QUOTA = {"aws": "Ask for more in the Service Quotas console.", "gcp": "Ask for more under IAM & Admin, Quotas."}


def _engine() -> str:
    from gpupool.stack.install import installed_engine

    if not (engine := installed_engine()):
        return "not installed yet: the first plan or up installs it"
    return f"{subprocess.run([engine, 'version'], capture_output=True, text=True).stdout.strip()} at {engine}"


def _ssh() -> str:
    from gpupool.ssh import ssh_program

    return subprocess.run([*ssh_program(), "-V"], capture_output=True, text=True).stderr.strip()


def _credentials(cloud: str, project: str | None) -> str:
    from gpupool.clouds.contract import account_for

    return account_for(cloud, project).check()


def _stack_checks(stack: str) -> Iterator[Check]:
    from gpupool.clouds.contract import account_for
    from gpupool.placement import PoolPlacement, Site
    from gpupool.stack.stack import Stack

    def quota(pool: PoolPlacement, site: Site, nodes: int) -> str:
        found = account_for(pool.spec.cloud, pool.spec.project).quotas(pool.spec, site, nodes)[0]
        if found.limit is not None and found.limit < found.needed:
            raise GpuPoolError(f"{found}, and allows {found.limit:g}. {_RAISE_QUOTA[pool.spec.cloud]}")
        if found.limit is None:
            return f"{found}, and could not be read: look it up"
        return f"{found}, and allows {found.limit:g}"

    pools = [pool for pool in Stack(stack).placement.pools if pool.machines]
    for cloud, project in dict.fromkeys((pool.spec.cloud, pool.spec.project) for pool in pools):
        yield cloud, partial(_credentials, cloud, project), True
    for pool in pools:
        for group in pool.groups:
            sites = {
                (site.region, site.capacity): site
                for site in group.sites
                if site.capacity != "reserved" or pool.spec.reservation == "create"
            }
            yield from (
                (f"pool {pool.name}", partial(quota, pool, site, len(group.nodes)), True) for site in sites.values()
            )


def doctor(
    stack: Annotated[str | None, typer.Argument(metavar="[STACK]", help="Also check its quotas.")] = None,
    as_json: Json = False,
) -> None:
    """Check the engine, ssh, credentials and quota."""
    either_cloud = [(name, partial(_credentials, name, None), False) for name in ("aws", "gcp")]
    clouds = _stack_checks(stack) if stack else either_cloud
    results = []
    for name, check, needed in [("engine", _engine, True), ("ssh", _ssh, True), *clouds]:
        try:
            results.append({"check": name, "state": "ok", "detail": check()})
        except GpuPoolError as error:
            results.append({"check": name, "state": "FAILED" if needed else "not set up", "detail": str(error)})
    if as_json:
        print_json(results)
    else:
        print_table(["CHECK", "STATE", "DETAIL"], ([*each.values()] for each in results))
    raise typer.Exit(int(any(each["state"] == "FAILED" for each in results)))
