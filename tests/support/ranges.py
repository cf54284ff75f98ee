"""Pools that size themselves, attached with no engine."""

import contextlib
import secrets

import gpupool as gp
from gpupool.clouds.provider import provider_for
from gpupool.clouds.retirement import retire
from gpupool.clouds.volumes import declared_volumes
from gpupool.placement import place
from gpupool.protocol.codec import decode
from gpupool.protocol.inventory import Inventory, Keys, Node, Pool
from gpupool.protocol.rpc import GetAllocations
from gpupool.util.keys import new_link_key


def inventory_of(pool, like=None, **limits):
    """What `up` would give for one pool, called main. `like` is the inventory of the stack's last `up`."""
    placement = place(gp.ClusterSpec(pools={"main": pool}, **limits))
    (placed,), spec = placement.pools, placement.pools[0].spec
    stack_id, provider = like.id if like else secrets.token_hex(6), provider_for(spec.cloud)
    ((name, head),) = provider.describe_nodes(stack_id, [placed]).items()
    described = Pool(
        name="main",
        nodes=[decode(Node, {"name": name, "usd_per_hour": 0, **head})],
        scaling=provider.scaling(stack_id, placed),
        gpu=placed.gpu,
        gpus_per_node=placed.gpus_per_node,
        idle_seconds=placement.spec.idle_timeout,
        **spec.model_dump(include={"cloud", "python", "identity_file", "setup", "trusted_network"}),
    )
    keys = like.keys if like else Keys(client="", link=new_link_key())
    return Inventory(
        name="test", id=stack_id, pools=[described], keys=keys, volumes=declared_volumes("test", placement)
    )


def remove(inventory):
    """Do what deleting its head's resource does."""
    (pool,) = inventory.pools
    head = {name: getattr(pool.nodes[0], name) for name in ("root", "user", "host", "port")}
    access = {name: getattr(pool, name) for name in ("python", "identity_file", "setup")}
    retire({**head, **access, "kind": pool.cloud})


@contextlib.contextmanager
def attached(pool, **limits):
    """A runner on a new pool, entered. The pool is removed afterwards."""
    inventory = inventory_of(pool, **limits)
    try:
        with gp.Runner(inventory) as runner:
            yield runner
    finally:
        remove(inventory)


def allocations(runner):
    return runner.groups[0].ask(GetAllocations()).allocations
