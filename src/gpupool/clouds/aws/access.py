"""The stack's bucket, and the role through which a pool's nodes reach it, the volumes and their container."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from gpupool.clouds.aws.account import AwsAccount
from gpupool.clouds.aws.backstop import BackstopSchedules
from gpupool.clouds.aws.network import AwsRegion
from gpupool.clouds.aws.schedules import HEAD_SUFFIX
from gpupool.clouds.context import ClusterContext, LocatedGroup
from gpupool.protocol.repositories import Repository
from gpupool.spec.volumes import split_bucket_url
from gpupool.util.units import NEVER

FETCHED_TAG = "gpupool-fetched"
_OBJECT_ACTIONS = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]


def declare_bucket(context: ClusterContext, region: AwsRegion) -> dict[str, str]:
    """Declare the stack's bucket, and return its inventory fields. New buckets are private and encrypted.

    `pulumi destroy` leaves it, and only what was fetched expires.
    """
    name = f"gpupool-{context.id}"
    expiry = context.placement.spec.storage_expiry
    # S3 allows no tag filter on a rule that aborts uploads.
    rules: list[dict[str, object]] = [{"id": "abort", "enabled": True, "abort_incomplete_multipart_upload_days": 1}]
    if expiry != NEVER:
        expiration = {"days": math.ceil(expiry / 86400)}
        rules.append({"id": "expire", "enabled": True, "tags": {FETCHED_TAG: "true"}, "expiration": expiration})
    # The rule's own resource type would add a minute's wait to every first `up`.
    aws.s3.Bucket(
        context.name_of("aws.bucket"),
        bucket=name,
        lifecycle_rules=rules,
        tags=context.tags(),
        opts=region.options(retain_on_delete=True),
    )
    return {"url": f"s3://{name}/", "region": region.name}


def named_bucket(context: ClusterContext, account: AwsAccount) -> dict[str, str]:
    """The inventory fields of the stack's folder in a bucket of the user's own."""
    url = context.placement.spec.storage
    return {"url": f"{url.rstrip('/')}/{context.id}/", "region": account.bucket_region(url.split("/")[2])}


def _statements(url: str) -> list[dict[str, object]]:
    bucket, _, folder = url.removeprefix("s3://").strip("/").partition("/")
    objects = f"{folder}/*" if folder else "*"
    actions = [*_OBJECT_ACTIONS, "s3:PutObjectTagging"]
    return [
        {"Effect": "Allow", "Action": actions, "Resource": f"arn:aws:s3:::{bucket}/{objects}"},
        # Without this, S3 calls a missing object forbidden.
        {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": f"arn:aws:s3:::{bucket}"},
    ]


def _marker_statements(url: str) -> list[dict[str, object]]:
    """Let pyarrow, through which Ray Train writes, put its empty marker on each folder above the stack's own."""
    bucket, folder = split_bucket_url(url)
    parts = folder.split("/")
    markers = [f"arn:aws:s3:::{bucket}/{'/'.join(parts[:depth])}/" for depth in range(1, len(parts))]
    return [{"Effect": "Allow", "Action": ["s3:PutObject"], "Resource": markers}] if markers else []


def _volume_statements(urls: list[str]) -> list[dict[str, object]]:
    """Two statements for all volumes, since a role's policies share a limit on their size."""
    if not urls:
        return []
    objects = [f"arn:aws:s3:::{url.removeprefix('s3://')}*" for url in urls]
    buckets = sorted({f"arn:aws:s3:::{split_bucket_url(url)[0]}" for url in urls})
    return [
        {"Effect": "Allow", "Action": _OBJECT_ACTIONS, "Resource": objects},
        # Narrowed to a prefix, this would not cover a HEAD of the bucket, which pyarrow sends.
        {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": buckets},
    ]


def _pull_statements(repository: Repository | None) -> list[dict[str, object]]:
    """Let a node pull from one repository of ECR."""
    if repository is None:
        return []
    arn = f"arn:aws:ecr:{repository.region}:{repository.owner}:repository/{repository.name}"
    pulling = ["ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer", "ecr:BatchCheckLayerAvailability"]
    return [
        {"Effect": "Allow", "Action": pulling, "Resource": arn},
        # It takes no resource. The token can do only what the role can.
        {"Effect": "Allow", "Action": ["ecr:GetAuthorizationToken"], "Resource": "*"},
    ]


@dataclass
class NodeProfile:
    """What a group's instances run under."""

    name: pulumi.Input[str]
    policies: list[pulumi.Resource]
    role: aws.iam.Role | None = None
    profile: aws.iam.InstanceProfile | None = None
    """These two are None if the profile is the user's own."""


def instance_profile(
    context: ClusterContext,
    located: LocatedGroup,
    region: AwsRegion,
    storage: dict[str, str] | None,
    backstop: BackstopSchedules,
) -> NodeProfile:
    """Declare a group's role and its policies, unless the pool names a profile."""
    if located.spec.instance_profile:
        return NodeProfile(located.spec.instance_profile, [])
    on_buckets = [each for url in located.spec.buckets for each in _statements(url)]
    if storage:
        on_buckets = [*_statements(storage["url"]), *_marker_statements(storage["url"]), *on_buckets]
    on_volumes = _volume_statements([volume.url for volume in context.volumes_on(located).values()])
    name = f"gpupool-{context.id}-{located.label}{HEAD_SUFFIX if located.is_head else ''}"

    def name_of(part: str) -> str:
        return context.name_of(f"head-{part}" if located.is_head else part, located)

    tags = context.tags(located)
    trust = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}
    options = region.options()
    role = aws.iam.Role(
        name_of("role"),
        name=name,
        path="/gpupool/",
        assume_role_policy=json.dumps({"Version": "2012-10-17", "Statement": [trust]}),
        force_detach_policies=True,
        tags=tags,
        opts=options,
    )
    lease = backstop.node_policy()
    policies = [aws.iam.RolePolicy(name_of("lease-policy"), name="lease", role=role.name, policy=lease, opts=options)]
    for logical, physical, statements in [
        ("policy", "buckets", on_buckets),
        ("volume-policy", "volumes", on_volumes),
        ("container-policy", "container", _pull_statements(located.repository)),
    ]:
        if statements:
            document = json.dumps({"Version": "2012-10-17", "Statement": statements})
            policies.append(
                aws.iam.RolePolicy(name_of(logical), name=physical, role=role.name, policy=document, opts=options)
            )
    # Recovery tells things apart by id, and these two have their names as ids.
    profile = aws.iam.InstanceProfile(
        name_of("profile"),
        name=f"{name}.profile",
        path="/gpupool/",
        role=role.name,
        tags=tags,
        opts=options,
    )
    return NodeProfile(profile.name, policies, role, profile)
