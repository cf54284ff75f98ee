"""Which pool keeps a stack's `auto` volumes, what they are filed under, and which pools cannot reach a volume."""

from __future__ import annotations

import hashlib
import re

from gpupool.catalog.kinds import cloud_of_bucket, kind_of
from gpupool.placement import Placement, PoolPlacement
from gpupool.spec.volumes import AUTO
from gpupool.util.names import label

# With its prefix and its digest, a bucket's name then has the 63 characters that the clouds allow.
LONGEST_KEY = 34


def stack_key(stack: str) -> str:
    """What a stack's `auto` volumes are filed under. A key is its own key, so it can stand for the stack's name.

    It comes from the name alone: the stack's id ends with `down`, and a colleague's project has another name.
    """
    key = label(stack, LONGEST_KEY)
    # GCP refuses a bucket whose name looks like its own.
    if re.search("g[o0]{2}g", key):
        return f"x-{hashlib.sha256(stack.encode()).hexdigest()[:12]}"
    return key


def keeping_pool(placement: Placement) -> PoolPlacement:
    """The pool that keeps the `auto` volumes: the first on a cloud, else on other machines, else the first."""

    def rank(pool: PoolPlacement) -> tuple[bool, bool]:
        kind = kind_of(pool.spec.cloud)
        return not kind.on_cloud, kind.is_local

    return min(placement.pools, key=rank)


def reach_warnings(placement: Placement, volume: str) -> list[str]:
    """A sentence for each pool that cannot reach a volume, or that needs something of the user's to."""
    place = placement.spec.volumes[volume]
    kept_on = keeping_pool(placement).spec.cloud
    cloud = cloud_of_bucket(place)
    warnings = []
    for pool in placement.pools:
        kind = kind_of(pool.spec.cloud)
        who = f"Pool {pool.name} ({kind.name})"
        if place == AUTO and kind.name != kept_on:
            warnings.append(f"{who} cannot reach it, since it is kept on {kept_on}. Use it from a pool there.")
        elif cloud and kind is not cloud and not kind.is_local:
            warnings.append(f"{who} has no role on {cloud.title}, so its jobs need keys in `secrets`.")
        elif place != AUTO and not cloud and kind.on_cloud:
            warnings.append(f"{who} has this folder only if its machine image mounts it. Else use {AUTO}.")
    return warnings
