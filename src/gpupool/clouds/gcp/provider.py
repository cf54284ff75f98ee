"""The provider of pools on GCP."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpupool.catalog.gcp import KIND
from gpupool.clouds.cloud_provider import CloudProvider
from gpupool.clouds.location import Scope

if TYPE_CHECKING:
    from gpupool.clouds.account import CloudAccount
    from gpupool.clouds.context import ClusterContext, Declaration, LocatedGroup
    from gpupool.clouds.handover import Capture
    from gpupool.protocol.inventory import Node

_UBUNTU = {"22.04": "ubuntu-2204-lts", "24.04": "ubuntu-2404-lts-amd64"}
_WITH_DRIVER = "projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-{}-amd64-with-nvidia-580"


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

    def stock_image(self, ubuntu: str, with_driver: bool) -> str:
        """The family of Canonical's plain images, or of its images for accelerators."""
        if with_driver:
            return _WITH_DRIVER.format(ubuntu.replace(".", ""))
        return f"projects/ubuntu-os-cloud/global/images/family/{_UBUNTU[ubuntu]}"

    def declare_image(self, capture: Capture) -> None:
        """Declare a Compute Engine image."""
        from gpupool.clouds.gcp.capture import declare_image

        declare_image(capture)


PROVIDER = GcpProvider()
