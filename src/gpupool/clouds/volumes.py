"""Where a stack's volumes are, and the bucket that holds its `auto` ones on a cloud.

That bucket is no Pulumi resource and carries no stack's id. So nothing that removes a stack, by its state or by its
tags, can find it, and any `up` can: its name follows from the account and the stack's name.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpupool.catalog.kinds import KindName, cloud_of, cloud_of_bucket, kind_of
from gpupool.clouds.buckets import Buckets
from gpupool.clouds.errors import unless_absent
from gpupool.clouds.provider import account_for
from gpupool.clouds.tags import VOLUMES_TAG
from gpupool.placement import Placement
from gpupool.placement.volumes import keeping_pool, stack_key
from gpupool.protocol.inventory import Volume
from gpupool.spec.volumes import AUTO, is_volume_name, split_bucket_url
from gpupool.util.home import home

BUCKET_PREFIX = "gpupool-volumes-"
UNKNOWN_ACCOUNT = "ACCOUNT"
"""Stands for the end of the bucket's name where no cloud is asked. No real bucket has capitals."""


@dataclass(frozen=True)
class VolumeBucket:
    """The bucket of one stack's `auto` volumes."""

    cloud: KindName
    key: str
    name: str
    region: str | None
    """Where it is, or would be made."""

    @property
    def url(self) -> str:
        """The URL of its top, with no slash at the end."""
        return f"{cloud_of(self.cloud).bucket_scheme}://{self.name}"

    def volume(self, name: str) -> Volume:
        """The volume of this name in it."""
        return Volume(url=f"{self.url}/{name}/", region=self.region, kept_on=self.cloud)


@dataclass(frozen=True)
class KeptBucket:
    """A volumes' bucket that an account has, with the volumes that hold a file."""

    bucket: VolumeBucket
    volumes: dict[str, Volume]


def bucket_name(key: str, owner: str) -> str:
    """The name of a stack's volumes' bucket in an account. All accounts share one space of names."""
    digest = hashlib.sha256(f"{owner}/{key}".encode()).hexdigest()[:12]
    return f"{BUCKET_PREFIX}{key}-{digest}"


def bucket_tags(key: str, own: Mapping[str, str]) -> dict[str, str]:
    """The tags of a new volumes' bucket: the definition's, and the one that says what it is."""
    return {**own, VOLUMES_TAG: key}


def local_folder(stack: str) -> str:
    """The folder on this machine that holds a local stack's `auto` volumes."""
    return str(home() / "volumes" / stack_key(stack))


def _planned_bucket(stack: str, placement: Placement) -> VolumeBucket | None:
    """The bucket as far as the definition tells it. None if it needs none."""
    pool = keeping_pool(placement)
    if AUTO not in placement.spec.volumes.values() or not kind_of(pool.spec.cloud).on_cloud:
        return None
    key = stack_key(stack)
    name = f"{BUCKET_PREFIX}{key}-{UNKNOWN_ACCOUNT}"
    return VolumeBucket(pool.spec.cloud, key, name, pool.groups[0].offers[0].region)


def _volumes(stack: str, placement: Placement, bucket: VolumeBucket | None) -> dict[str, Volume]:
    keeper = keeping_pool(placement).spec
    kept_on = keeper.cloud
    volumes = {}
    for name, place in placement.spec.volumes.items():
        if cloud_of_bucket(place):
            volumes[name] = Volume(url=f"{place}/")
        elif place != AUTO:
            volumes[name] = Volume(url=place.removeprefix("~/"))
        elif bucket:
            volumes[name] = bucket.volume(name)
        elif kind_of(kept_on).is_local:
            volumes[name] = Volume(url=f"{local_folder(stack)}/{name}", kept_on=kept_on)
        else:
            folder = f"{keeper.folder or '~'}/.gpupool/volumes/{stack_key(stack)}/{name}"
            volumes[name] = Volume(url=folder.removeprefix("~/"), kept_on=kept_on)
    return volumes


def declared_volumes(stack: str, placement: Placement) -> dict[str, Volume]:
    """A definition's volumes, with no cloud asked. The name of the volumes' bucket ends in UNKNOWN_ACCOUNT."""
    return _volumes(stack, placement, _planned_bucket(stack, placement))


def locate_volumes(
    stack: str, placement: Placement, region: str | None = None, make_bucket: bool = False
) -> dict[str, Volume]:
    """A definition's volumes, as the inventory has them. Raises ForeignBucket and NoSuchBucket.

    Args:
        stack: The stack's name.
        placement: Its definition.
        region: Where a volumes' bucket that is missing goes. Default: the keeping pool's first choice.
        make_bucket: Make that bucket if it is missing.
    """
    bucket = _planned_bucket(stack, placement)
    if bucket:
        buckets = account_for(bucket.cloud, keeping_pool(placement).spec.project).buckets
        name = bucket_name(bucket.key, buckets.owner())
        region = region or bucket.region or cloud_of(bucket.cloud).default_region
        if make_bucket:
            region = buckets.ensure(name, region, bucket_tags(bucket.key, placement.spec.tags))
        else:
            region = buckets.own_region(name) or region
        bucket = replace(bucket, name=name, region=region)
    volumes = _volumes(stack, placement, bucket)
    kinds = {pool.spec.cloud for pool in placement.pools}
    for volume in volumes.values():
        cloud = cloud_of_bucket(volume.url)
        if cloud and cloud.name in kinds and not volume.kept_on:
            volume.region = account_for(cloud.name).buckets.signing_region(split_bucket_url(volume.url)[0])
    return volumes


def key_of_bucket(name: str, buckets: Buckets) -> str | None:
    """The key of the stack whose volumes' bucket has this name in an account. None for any other bucket."""
    match = re.fullmatch(f"{BUCKET_PREFIX}(.+)-[0-9a-f]{{12}}", name)
    return match[1] if match and name == bucket_name(match[1], buckets.owner()) else None


def kept_buckets(cloud: KindName, project: str | None, stack: str | None = None) -> list[KeptBucket]:
    """The volumes' buckets that an account has, of one stack or of all, whether or not the stack still exists."""
    buckets = account_for(cloud, project).buckets
    found = []
    for name in buckets.names(BUCKET_PREFIX):
        key = key_of_bucket(name, buckets)
        if key is None or (stack and key != stack_key(stack)):
            continue
        with unless_absent():
            bucket = VolumeBucket(cloud, key, name, buckets.own_region(name))
            volumes = {folder: bucket.volume(folder) for folder in buckets.folders(name) if is_volume_name(folder)}
            found.append(KeptBucket(bucket, volumes))
    return found
