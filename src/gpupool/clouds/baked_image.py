"""`BakedImage`: a pool's baked image as a Pulumi component, for machines of the user's own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar, cast

import pulumi

from gpupool.clouds import plain_run
from gpupool.spec import ClusterSpec, PoolSpec

T = TypeVar("T")


def _output(value: T | None) -> pulumi.Output[T]:
    """A value as an output. None is unknown, as in a preview before the image is made."""
    return pulumi.Output.from_input(cast(T, pulumi.UNKNOWN) if value is None else value)


class BakedImage(pulumi.ComponentResource):
    """The machine image of a cloud pool, for a Pulumi program of your own.

    `pulumi up` finds it in each of the pool's regions, and bakes or copies it where it is missing. A preview makes
    nothing. Other stacks may use the same image, so `pulumi destroy` leaves it: `gpupool image rm` removes it.

    Args:
        name: The component's name.
        pool: The pool to make it for: its cloud, GPU, regions and image. It need not say `bake`.
        opts: Pulumi's options for the component.

    Attributes:
        image_name: `Output[str]`. Its name, which is the digest of what is in it.
        image_id: `Output[str]`. In the pool's first region: an AMI's id, or a Compute Engine image's link.
        image_ids: `Output[Mapping[str, str]]`. The same for each of the pool's regions.
        disk_gb: `Output[int]`. The least size of a disk that boots from it.
        python: `Output[str | None]`. The path of its environment's interpreter. None for a container.
    """

    image_name: pulumi.Output[str]
    image_id: pulumi.Output[str]
    image_ids: pulumi.Output[Mapping[str, str]]
    disk_gb: pulumi.Output[int]
    python: pulumi.Output[str | None]

    def __init__(self, name: str, pool: PoolSpec, opts: pulumi.ResourceOptions | None = None) -> None:
        spec = ClusterSpec(pools={name: {**pool.to_data(), "bake": True}})
        super().__init__("gpupool:index:BakedImage", name, None, opts)
        request = plain_run.Request(
            work="find images" if pulumi.runtime.is_dry_run() else "bake images",
            stack=pulumi.get_stack(),
            spec=spec.to_data(),
        )
        reply = plain_run.ask(request)
        first = next(iter(reply.images.values()))
        ids = {region: image.id for region, image in reply.images.items() if image}
        self.image_name = _output(reply.name)
        self.image_id = _output(first.id if first else None)
        self.image_ids = _output(ids if len(ids) == len(reply.images) else None)
        self.disk_gb = _output(first.gb if first else None)
        self.python = pulumi.Output.from_input(reply.python)
        names = ("image_name", "image_id", "image_ids", "disk_gb", "python")
        self.register_outputs({each: getattr(self, each) for each in names})
