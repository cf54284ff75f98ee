"""The inventory that a definition would come to, for work that asks neither the engine nor a node."""

from __future__ import annotations

from gpupool.clouds.volumes import declared_volumes
from gpupool.placement import Placement, PoolPlacement
from gpupool.protocol.inventory import Inventory, Keys, Node, Pool


def declared_inventory(name: str, placement: Placement) -> Inventory:
    """Each pool at its first choice of machine and region. Its nodes and its volumes' bucket cannot be reached."""
    pools = [_pool(pool) for pool in placement.pools]
    volumes = declared_volumes(name, placement)
    return Inventory(name=name, id="", pools=pools, keys=Keys(client="", link=""), volumes=volumes)


def _pool(pool: PoolPlacement) -> Pool:
    nodes = []
    for group in pool.groups:
        region = group.offers[0].region if group.offers else None
        nodes += [Node(name=name, root="", host=pool.spec.login, region=region, zone=region) for name in group.nodes]
    spec = pool.spec
    machine = pool.machines[0] if pool.machines else None
    return Pool(
        name=pool.name,
        cloud=spec.cloud,
        nodes=nodes,
        scaling=pool.scaling,
        gpu=machine.gpu if machine else pool.gpu,
        gpus_per_node=pool.gpus_per_node,
        machine_type=machine.name if machine else None,
        reservation=spec.reservation,
        image=spec.image.to_data() if spec.image else None,
        python=spec.python,
        cache=spec.cache,
        cache_gib=spec.cache_size,
        trusted_network=spec.trusted_network,
    )
