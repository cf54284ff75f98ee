"""The resource that makes an AMI: of a builder's disk, or as a copy of another region's."""

from __future__ import annotations

import pulumi
import pulumi_aws as aws

from gpupool.clouds.handover import Capture


def declare_image(capture: Capture) -> None:
    """Declare the AMI. Nothing that removes the stack removes it."""
    provider = aws.Provider("aws", region=capture.region)
    timeouts = pulumi.CustomTimeouts(create="2h")
    options = pulumi.ResourceOptions(provider=provider, retain_on_delete=True, custom_timeouts=timeouts)
    common = {"name": capture.name, "description": capture.description, "tags": capture.tags, "opts": options}
    if capture.source_region:
        aws.ec2.AmiCopy(
            "image", source_ami_id=capture.source, source_ami_region=capture.source_region, encrypted=True, **common
        )
    else:
        # A reboot would run cloud-init again, which would put the builder's keys back on its sealed disk.
        aws.ec2.AmiFromInstance("image", source_instance_id=capture.source, snapshot_without_reboot=True, **common)
