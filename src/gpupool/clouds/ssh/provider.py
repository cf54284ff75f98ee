"""The provider of pools on SSH hosts."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

from gpupool.catalog.ssh import KIND
from gpupool.clouds.context import Fields
from gpupool.clouds.hosts import FolderProvider
from gpupool.clouds.retirement import STAYS_ON, is_forced
from gpupool.errors import CouldNotLook, NodeError
from gpupool.node import retire as program
from gpupool.placement import PoolPlacement
from gpupool.protocol.inventory import Node, Pool
from gpupool.runner.nodes.session import NoAnswer, run_session
from gpupool.runner.nodes.ssh import host_settings
from gpupool.spec.cluster import split_address

# Environments hold many files, and a home folder is often on a slow network disk.
REMOVAL_SECONDS = 900
_LIST_FOLDERS = """
import glob, json, os, sys
os.chdir(os.path.expanduser("~"))
roots = glob.glob(".gpupool/nodes/*/" + json.loads(sys.stdin.buffer.readline()))
print("\\ngpupool " + json.dumps({"roots": roots}), flush=True)
"""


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
            try:
                roots = run_session(access, node, _LIST_FOLDERS, name)["roots"]
            except NoAnswer as error:
                problem = f"{address} cannot be reached, so it is not known what runs there: {error}"
                raise CouldNotLook(problem) from None
            found += [(address, root) for root in roots]
        return found

    def retire(self, props: Mapping[str, object]) -> None:
        """End a host's agent and remove its folder. One that cannot be reached is let go only with consent."""
        node = Node.model_validate({**props, "name": props["host"]})
        pool = Pool.model_validate({**props, "name": "", "cloud": KIND.name, "nodes": []})
        code = Path(program.__file__).read_text(encoding="utf-8")
        order = [node.root, program.tombstone_of(node.root, node.generation)]
        try:
            # It answers once when it has started, and again when the folder is gone.
            run_session(pool, node, code, order, waits=[None, REMOVAL_SECONDS])
        except (NoAnswer, NodeError) as error:
            if not is_forced():
                raise CouldNotLook(
                    f"{node.host} cannot be reached, and may still run jobs: {error} "
                    "If it is gone for good, `gpupool down --discard` or `gpupool up --force` lets it go."
                ) from None
            print(f"gpupool: ~/{node.root}{STAYS_ON}{node.host}: {error}", file=sys.stderr, flush=True)


PROVIDER = SshProvider()
