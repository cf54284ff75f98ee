"""Finds and names the volumes that `down` and `sweep` keep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from gpupool.catalog.kinds import CLOUDS, KindName
from gpupool.clouds.errors import is_unused_cloud
from gpupool.clouds.location import Scope
from gpupool.clouds.volumes import KeptBucket, kept_buckets
from gpupool.errors import GpuPoolError
from gpupool.protocol.inventory import Inventory, Volume
from gpupool.stack.definition import as_typed
from gpupool.util.terminal import say


def where(volume: Volume, first_host: str | None) -> str:
    """A volume's place in words. `first_host` is the one that keeps the `auto` volumes, off the clouds."""
    if "://" in volume.url:
        return f"{volume.url} in {volume.region}" if volume.region else volume.url
    if volume.url.startswith("/"):
        return volume.url
    return f"~/{volume.url} on {first_host}" if volume.kept_on and first_host else f"~/{volume.url}"


def _listing(stack: str, volumes: Mapping[str, Volume], first_host: str | None = None) -> str:
    heading = f"These volumes of {stack} are kept. `gpupool volume rm {as_typed(stack)} NAME` deletes one."
    return "\n  ".join([heading, *(f"{name}: {where(volume, first_host)}" for name, volume in volumes.items())])


def describe_bucket(kept: KeptBucket) -> str:
    """What a volumes' bucket keeps, in words."""
    if not kept.volumes:
        return f"The volumes' bucket of {kept.bucket.key} is kept, and holds no volume: {kept.bucket.url}"
    return _listing(kept.bucket.key, kept.volumes)


def search_clouds(
    clouds: Sequence[str] = (), project: str | None = None, stack: str | None = None
) -> tuple[list[KeptBucket], list[str]]:
    """The volumes' buckets on these clouds, or else on each that is in use, and why there may be more."""
    found = []
    problems = []
    for cloud in clouds or CLOUDS:
        try:
            found += kept_buckets(cast(KindName, cloud), project, stack)
        except GpuPoolError as error:
            if clouds or not is_unused_cloud(error):
                problems.append(f"{cloud} was not searched for volumes: {error}")
    return found, problems


def name_those_of(inventory: Inventory) -> None:
    """Say which volumes a stack that is gone leaves."""
    if inventory.volumes:
        hosts = [node.host for pool in inventory.pools if not pool.on_cloud for node in pool.nodes if node.host]
        say(_listing(inventory.name, inventory.volumes, hosts[0] if hosts else None))


def name_those_in(scopes: Sequence[Scope], stack: str) -> None:
    """Say which volumes a stack with no inventory leaves in its accounts."""
    for cloud, project in dict.fromkeys((scope.cloud, scope.project) for scope in scopes):
        found, problems = search_clouds([cloud], project, stack)
        for text in [*map(describe_bucket, found), *problems]:
            say(text)
