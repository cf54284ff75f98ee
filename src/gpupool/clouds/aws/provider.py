"""The provider of pools on AWS."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpupool.catalog.aws import KIND
from gpupool.clouds.cloud_provider import CloudProvider
from gpupool.clouds.location import Scope

if TYPE_CHECKING:
    from gpupool.clouds.account import CloudAccount
    from gpupool.clouds.context import ClusterContext, Declaration, LocatedGroup
    from gpupool.protocol.inventory import Node


class AwsProvider(CloudProvider):
    """Pools of EC2 instances."""

    kind = KIND
    required_modules = ("pulumi_aws", "boto3")

    def account(self, project: str | None) -> CloudAccount:
        """The account of the user's AWS credentials. AWS has no projects."""
        from gpupool.clouds.aws.account import AwsAccount

        return AwsAccount()

    def scope_of(self, node: Node) -> Scope:
        """The node's region."""
        return Scope(KIND.name, node.region)

    def declare_resources(self, context: ClusterContext, groups: list[LocatedGroup]) -> Declaration:
        """Declare the bucket, the networks, the identities and the instances."""
        from gpupool.clouds.aws.resources import declare

        return declare(context, groups)


PROVIDER = AwsProvider()
