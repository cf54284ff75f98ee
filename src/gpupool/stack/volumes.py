"""A stack's volumes, whether it is up or down."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpupool.catalog.kinds import LOCAL, CloudKind, cloud_of_bucket
from gpupool.clouds.account import CloudAccount
from gpupool.clouds.provider import account_for
from gpupool.clouds.tags import STACK_TAG
from gpupool.clouds.volumes import (
    bucket_tags,
    kept_buckets,
    key_of_bucket,
    local_folder,
    locate_volumes,
)
from gpupool.errors import CouldNotLook, SpecError
from gpupool.placement.volumes import keeping_pool, stack_key
from gpupool.protocol.inventory import Inventory, Volume
from gpupool.spec.volumes import is_volume_name, split_bucket_url
from gpupool.stack.absence import no_such_stack
from gpupool.stack.attachment import engines_for
from gpupool.stack.engine.install import installed_engine
from gpupool.stack.kept_volumes import search_clouds
from gpupool.util.names import label_value
from gpupool.util.terminal import say

if TYPE_CHECKING:
    from gpupool.stack.stack import Stack

log = logging.getLogger(__name__)


def volumes_of(stack: Stack) -> dict[str, Volume]:
    """A stack's volumes, by name.

    With a definition, they come from it and the account, and no engine runs. After them come the `auto` volumes that
    it no longer lists, if the bucket or this machine still has them, so that they can be fetched and deleted.
    With none, they are those of its inventory, or if it is down, those that are still kept under its name.
    """
    if stack.has_definition:
        listed = locate_volumes(stack.name, stack.placement)
        return listed | {name: each for name, each in _beside_keeping_pool(stack).items() if name not in listed}
    if inventory := _inventory(stack):
        return inventory.volumes
    return _of_a_stack_that_is_gone(stack)


def _inventory(stack: Stack) -> Inventory | None:
    if not installed_engine():
        return None
    # A program of the user's own may hold it.
    for engine in dict.fromkeys([stack.engine, *engines_for(stack.name)]):
        state = engine.state(secrets=True)
        if state and state.inventory:
            return state.inventory
    return None


def _on_this_machine(stack: Stack) -> dict[str, Volume]:
    folders = sorted(each for each in Path(local_folder(stack.name)).glob("*") if each.is_dir())
    return {each.name: Volume(url=str(each), kept_on=LOCAL) for each in folders if is_volume_name(each.name)}


def _beside_keeping_pool(stack: Stack) -> dict[str, Volume]:
    """What is kept where the definition's `auto` volumes live. Hosts are not asked."""
    pool = keeping_pool(stack.placement)
    if pool.machines:
        found = kept_buckets(pool.spec.cloud, pool.spec.project, stack.name)
        return {name: volume for kept in found for name, volume in kept.volumes.items()}
    return {} if pool.spec.hosts else _on_this_machine(stack)


def _of_a_stack_that_is_gone(stack: Stack) -> dict[str, Volume]:
    places = [_on_this_machine(stack)]
    if not stack.reference.rehearsal:
        found, problems = search_clouds(stack=stack.name)
        if problems:
            raise CouldNotLook("\n".join(problems))
        places += [kept.volumes for kept in found]
    volumes: dict[str, Volume] = {}
    for name, volume in [each for place in places for each in place.items()]:
        if name in volumes:
            raise SpecError(
                f"{stack.name} has no definition, and a volume {name} both in {volumes[name].url} and in {volume.url}. "
                f"Write stacks/{stack.name}.yaml with a pool of the kind that you mean."
            )
        volumes[name] = volume
    if not volumes:
        raise SpecError(no_such_stack(stack.name))
    return volumes


def _account(stack: Stack, cloud: CloudKind) -> CloudAccount:
    project = keeping_pool(stack.placement).spec.project if stack.has_definition else None
    return account_for(cloud.name, project)


def ensure_bucket(stack: Stack, volume: Volume) -> Volume:
    """Make the volumes' bucket if it is missing, and return the volume with its region.

    A bucket of the user's own is never made, and a folder is returned as it is.
    """
    cloud = cloud_of_bucket(volume.url)
    if cloud is None:
        return volume
    name, _ = split_bucket_url(volume.url)
    if not volume.kept_on:
        region = volume.region or account_for(cloud.name).buckets.signing_region(name)
    elif stack.has_definition:
        tags = bucket_tags(stack_key(stack.name), stack.spec.tags)
        region = _account(stack, cloud).buckets.ensure(name, volume.region or cloud.default_region, tags)
    else:
        # It was found in the account, or is that of a running stack.
        region = volume.region
    return replace(volume, region=region)


def has_bucket(stack: Stack, volume: Volume) -> bool:
    """Whether the bucket in which gpupool keeps a volume has been made."""
    cloud = cloud_of_bucket(volume.url)
    return bool(cloud and _account(stack, cloud).buckets.own_region(split_bucket_url(volume.url)[0]))


def remove_bucket_if_empty(stack: Stack, volume: Volume) -> bool:
    """Delete the volumes' bucket that held a volume, if it is empty and the stack is down. Says whether it did."""
    cloud = cloud_of_bucket(volume.url)
    if cloud is None or not volume.kept_on or stack.id:
        return False
    account = _account(stack, cloud)
    name, _ = split_bucket_url(volume.url)
    if key_of_bucket(name, account.buckets) != stack_key(stack.name) or not account.buckets.own_region(name):
        return False
    if account.buckets.folders(name):
        return False
    try:
        if _is_up_elsewhere(stack, account):
            log.info("Keeping the bucket %s, since the account has a stack called %s", name, stack.name)
            return False
    except CouldNotLook as error:
        say(f"The empty bucket {name} stays, since {stack.name} may be up. {error}")
        return False
    return account.buckets.remove_if_empty(name)


def _is_up_elsewhere(stack: Stack, account: CloudAccount) -> bool:
    """Whether the account has a stack of this name whose state is a colleague's, or is lost."""
    # No region is needed: a stack's roles are global. A bucket of results outlives `pulumi destroy`.
    names = {each.tags.get(STACK_TAG, "") for each in account.find(None, []) if each.kind != "bucket"}
    return label_value(stack.name) in names or stack_key(stack.name) in map(stack_key, names)
