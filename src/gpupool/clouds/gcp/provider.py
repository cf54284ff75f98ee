"""The provider of pools on GCP."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpupool.catalog.gcp import KIND
from gpupool.clouds.cloud_provider import CloudProvider
from gpupool.clouds.location import Scope

if TYPE_CHECKING:
    from gpupool.clouds.account import CloudAccount
    from gpupool.clouds.context import ClusterContext, Declaration, LocatedGroup
    from gpupool.protocol.inventory import Node


class GcpProvider(CloudProvider):
    """Pools of Compute Engine instances."""

    kind = KIND
    required_modules = ("pulumi_gcp", "googleapiclient")

    def account(self, project: str | None) -> CloudAccount:
        """One project, or the default one, with the user's credentials."""
        from gpupool.clouds.gcp.account import GcpAccount

        return GcpAccount(project)

    def scope_of(self, node: Node) -> Scope:
        """The node's project. An instance's id is `projects/PROJECT/zones/ZONE/instances/NAME`."""
        return Scope(KIND.name, (node.instance_id or "").split("/")[1])

    def declare_resources(self, context: ClusterContext, groups: list[LocatedGroup]) -> Declaration:
        """Declare the bucket, the networks, the identities and the instances."""
        from gpupool.clouds.gcp.resources import declare

        return declare(context, groups)


PROVIDER = GcpProvider()
