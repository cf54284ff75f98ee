"""The provider of pools on AWS."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpupool.catalog.aws import KIND
from gpupool.clouds.cloud_provider import CloudProvider
from gpupool.clouds.location import Scope

if TYPE_CHECKING:
    from gpupool.clouds.account import CloudAccount
    from gpupool.clouds.context import ClusterContext, Declaration, LocatedGroup
    from gpupool.clouds.handover import Capture
    from gpupool.protocol.inventory import Node

_UBUNTU = "/aws/service/canonical/ubuntu/server/{}/stable/current/amd64/hvm/ebs-{}/ami-id"
_WITH_DRIVER = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-{}/latest/ami-id"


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

    def stock_image(self, ubuntu: str, with_driver: bool) -> str:
        """The SSM parameter that names Canonical's AMI, or the Deep Learning Base AMI."""
        if with_driver:
            return _WITH_DRIVER.format(ubuntu)
        return _UBUNTU.format(ubuntu, "gp2" if ubuntu == "22.04" else "gp3")

    def declare_image(self, capture: Capture) -> None:
        """Declare an AMI."""
        from gpupool.clouds.aws.capture import declare_image

        declare_image(capture)


PROVIDER = AwsProvider()
