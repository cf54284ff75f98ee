"""The provider of pools on SSH hosts."""

from __future__ import annotations

from collections.abc import Mapping

from gpupool.catalog.ssh import KIND
from gpupool.clouds.context import Fields
from gpupool.clouds.hosts import FolderProvider
from gpupool.clouds.remote_folders import find_folders, letting_go, retire_remotely, stored_access
from gpupool.placement import PoolPlacement
from gpupool.protocol.inventory import Node, Pool
from gpupool.runner.nodes.ssh import host_settings
from gpupool.spec.pool import split_address


class SshProvider(FolderProvider):
    """Pools whose nodes are folders in the login's home, one on each host."""

    kind = KIND

    def describe_nodes(self, stack_id: str, pools: list[PoolPlacement]) -> dict[str, Fields]:
        """Give each host's address, and the one at which the others reach it."""
        nodes: dict[str, Fields] = {}
        for pool in pools:
            for index, name in enumerate(pool.node_names):
                user, host, port = split_address(pool.spec.hosts[index])
                if pool.spec.private_hosts:
                    private_host = pool.spec.private_hosts[index]
                else:
                    # An alias from the user's SSH settings means nothing to the other hosts.
                    private_host = host_settings(host, user, port).get("hostname", host)
                root = f".gpupool/nodes/{stack_id}/{name}"
                nodes[name] = {"user": user, "host": host, "port": port, "root": root, "private_host": private_host}
        return nodes

    def node_folders(self, pool: PoolPlacement) -> list[tuple[str, str]]:
        """Ask each host for its node's folders. Raises CouldNotLook if one does not answer."""
        settings = pool.spec.model_dump(include={"python", "identity_file", "jump"})
        access = Pool(name=pool.name, cloud="ssh", nodes=[], **settings)
        found = []
        for name, address in zip(pool.node_names, pool.spec.hosts, strict=True):
            user, host, port = split_address(address)
            node = Node(name=name, root="", user=user, host=host, port=port)
            found += [(address, root) for root in find_folders(access, node, ".gpupool/nodes", address)]
        return found

    def retire(self, props: Mapping[str, object]) -> None:
        """End a host's agent and remove its folder. One that cannot be reached is let go only with consent."""
        pool, node = stored_access(props, KIND.name)
        with letting_go(node):
            retire_remotely(pool, node)


PROVIDER = SshProvider()
