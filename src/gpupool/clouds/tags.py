"""The tags by which gpupool finds what it made. Their keys and values are legal on every cloud."""

from gpupool.node import watchdog

ID_TAG = "gpupool-id"
STACK_TAG = "gpupool-stack"
OWNER_TAG = "gpupool-owner"
POOL_TAG = "gpupool-pool"
SETUP_TAG = "gpupool-setup"
BASE_TAG = "gpupool-base"
"""On a node whose pool has a `machine_image`: the digest of its name."""
BAKED_TAG = "gpupool-baked"
"""On a node that may have booted from a baked image."""
CONTAINER_TAG = "gpupool-container"
"""On a node: the pushed container that its pool runs."""
VOLUMES_TAG = "gpupool-volumes"
"""On the bucket of a stack's volumes, which has no ID_TAG, since it outlives every id."""
REPLACES_TAG = "gpupool-replaces"
"""The stopped or ending instance that a node takes over from. Pulumi sees no other difference between the two."""
UNSAVED_TAG = watchdog.UNSAVED_TAG
"""On an instance that was stopped, not deleted, because its disk has the only copy of some results."""
