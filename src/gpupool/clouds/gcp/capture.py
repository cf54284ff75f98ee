"""The resource that makes a Compute Engine image of a running builder's disk.

Google's provider can take an image only from a stopped machine. GCP clears the run limit of one that stops, so after
a crash its disk would bill for ever. The API itself can leave the builder running, under its limit.
"""

from __future__ import annotations

import pulumi
import pulumi.dynamic
from pulumi.dynamic import CreateResult, ResourceProvider

from gpupool.clouds.dynamic import Props
from gpupool.clouds.gcp.buckets import as_labels
from gpupool.clouds.gcp.images import GceImages
from gpupool.clouds.gcp.session import GcpSession
from gpupool.clouds.handover import Capture


class ImageProvider(ResourceProvider):
    """The provider of `ImageResource`."""

    def create(self, props: Props) -> CreateResult:
        """Make the image, and wait until it is ready."""
        images = GceImages(GcpSession(props.get("project")))
        images.capture(props["instance"], props["image_name"], props["description"], props["labels"])
        return CreateResult(props["image_name"], {})


class ImageResource(pulumi.dynamic.Resource, module="gpupool", name="Image"):
    """An image of an instance's boot disk."""


def declare_image(capture: Capture) -> None:
    """Declare the image. Nothing that removes the stack removes it."""
    props = {
        "project": capture.project,
        "instance": capture.source,
        "image_name": capture.name,
        "description": capture.description,
        "labels": as_labels(capture.tags),
    }
    ImageResource(ImageProvider(), "image", props, pulumi.ResourceOptions(retain_on_delete=True))
