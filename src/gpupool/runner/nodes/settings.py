"""What a client tells a node about its place in the stack."""

from __future__ import annotations

from gpupool.protocol.inventory import Inventory, Node, Pool
from gpupool.protocol.nodes import BucketAddress, NodeSettings


def settings_of(inventory: Inventory, pool: Pool, node: Node) -> NodeSettings:
    """The settings that a node gets with each greeting."""
    machine_gpus = pool.gpus_per_node
    if pool.is_local:
        sharing = [each for each in inventory.pools if each.is_local and not each.devices]
        machine_gpus = sum(each.size * (each.gpus_per_node or 0) for each in sharing)
    storage = inventory.storage.get(pool.cloud)
    # Hosts of different pools read each other's volumes and jobs. Clouds have their buckets for that.
    neighbours = [pool] if pool.on_cloud else [each for each in inventory.pools if each.cloud == pool.cloud]
    peers = [node for each in neighbours for node in each.nodes]
    return NodeSettings(
        name=node.name,
        pool=pool.name,
        host=node.private_host,
        # The head of a cloud pool listens to no node, so that no job can give it an order.
        has_peers=not pool.cloud_range and (len(peers) > 1 or bool(pool.scaling)),
        link_key=inventory.keys.link,
        is_cloud_node=pool.on_cloud,
        is_local=pool.is_local,
        is_on_cluster=pool.kind.is_cluster,
        trusts_network=pool.trusts_network,
        gpus=0 if pool.scaling else pool.gpus_per_node,
        devices=pool.devices,
        first_device=node.first_device,
        machine_gpus=machine_gpus,
        storage=BucketAddress(storage.url, storage.region) if storage else None,
        cache=pool.cache,
        cache_gib=pool.cache_gib,
        lifetime=inventory.limits.ttl_seconds,
        idle_seconds=pool.idle_seconds,
        usd_per_hour=node.usd_per_hour,
        scaling=pool.scaling,
        setup=pool.setup,
    )
