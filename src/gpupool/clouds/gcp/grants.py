"""What a pool's service account may do in which bucket."""

from __future__ import annotations

from dataclasses import dataclass

import pulumi

from gpupool.clouds.context import ClusterContext, LocatedGroup
from gpupool.clouds.gcp.buckets import GcsBuckets
from gpupool.spec.volumes import split_bucket_url

OBJECTS_ROLE = "roles/storage.objectUser"
# pyarrow, through which Ray Train writes, reads a bucket's settings before it makes the first folder there.
SETTINGS_ROLE = "roles/storage.bucketViewer"


@dataclass(frozen=True)
class Grant:
    """A role on a bucket."""

    bucket: pulumi.Input[str]
    role: str = OBJECTS_ROLE
    condition: str | None = None


def _only_under(bucket: str, prefix: str) -> str:
    """A condition for the objects in one folder. A listing is judged on the bucket, so it cannot be narrowed."""
    resource = f"projects/_/buckets/{bucket}"
    return f'resource.name == "{resource}" || resource.name.startsWith("{resource}/objects/{prefix}/")'


def grants_of(
    context: ClusterContext, located: LocatedGroup, buckets: GcsBuckets, results: dict[str, pulumi.Input[str]]
) -> dict[str, Grant]:
    """A group's grants, by their part of a logical name. `results` has the stack's bucket, if there is one."""
    grants = {key: Grant(bucket) for key, bucket in results.items()}
    grants |= {f"{key} settings": Grant(bucket, SETTINGS_ROLE) for key, bucket in results.items()}
    for url in located.spec.buckets:
        bucket, _ = split_bucket_url(url)
        grants[bucket] = Grant(bucket)
    for name, volume in context.volumes_on(located).items():
        # `down` would take away a grant that the user had made to their own account on their own bucket.
        if located.spec.service_account and not volume.kept_on:
            continue
        bucket, prefix = split_bucket_url(volume.url)
        if bucket in grants:
            continue
        can_narrow = bool(volume.kept_on) or buckets.takes_conditions(bucket)
        if prefix and can_narrow:
            grants[f"{bucket}/{prefix}"] = Grant(bucket, condition=_only_under(bucket, prefix))
            continue
        grants[bucket] = Grant(bucket)
        if prefix:
            pulumi.log.warn(
                f"gpupool: For the volume {name}, pool {located.pool.name} is granted all of gs://{bucket}. "
                "To narrow that to the volume, turn on the bucket's uniform bucket-level access."
            )
    return grants
