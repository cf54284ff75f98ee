"""Finds and removes the folders of nodes on machines that stay on: this one, and SSH hosts."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from gpupool.errors import CouldNotLook, NodeError
from gpupool.inventory import Node, Pool
from gpupool.node import retire as program
from gpupool.placement import PoolPlacement
from gpupool.session import NoAnswer, run_session
from gpupool.spec.cluster import split_address

# Environments hold many files, and a home folder is often on a slow network disk.
REMOVAL_SECONDS = 900
LET_HOSTS_GO = "GPUPOOL_LET_HOSTS_GO"
"""Set for the engine when the user has agreed to drop hosts that cannot be reached."""
STAYS_ON = " stays on "
"""In the remark about a host that was let go."""
_LIST_FOLDERS = """
import glob, json, os, sys
os.chdir(os.path.expanduser("~"))
roots = glob.glob(".gpupool/nodes/*/" + json.loads(sys.stdin.buffer.readline()))
print("\\ngpupool " + json.dumps({"roots": roots}), flush=True)
"""


def node_folders(pool: PoolPlacement) -> list[tuple[str, str]]:
    """Each host of an ssh pool that has a folder for its node, of any stack, with that folder."""
    access = Pool(
        name=pool.name, cloud="ssh", nodes=[], **pool.spec.model_dump(include={"python", "identity_file", "jump"})
    )
    found = []
    for name, address in zip(pool.groups[0].nodes, pool.spec.hosts, strict=True):
        user, host, port = split_address(address)
        node = Node(name=name, root="", user=user, host=host, port=port)
        try:
            found += [(address, root) for root in run_session(access, node, _LIST_FOLDERS, name)["roots"]]
        except NoAnswer as error:
            raise CouldNotLook(f"{address} cannot be reached, so it is not known what runs there: {error}") from None
    return found


def retire(props: dict[str, Any]) -> None:
    """End a host's agent and remove its folder. One that cannot be reached is let go only with consent."""
    if not props.get("host"):
        return program.retire(props["root"], program.tombstone_of(props["root"], props.get("generation")))
    node = Node.model_validate({**props, "name": props["host"]})
    pool = Pool.model_validate({**props, "name": "", "cloud": "ssh", "nodes": []})
    try:
        return _retire_over_ssh(pool, node)
    except (NoAnswer, NodeError) as error:
        cause = str(error)
    if not os.environ.get(LET_HOSTS_GO):
        raise CouldNotLook(
            f"{node.host} cannot be reached, and may still run jobs: {cause} "
            "If it is gone for good, `gpupool down --discard` or `gpupool up --force` lets it go."
        )
    print(f"gpupool: ~/{node.root}{STAYS_ON}{node.host}: {cause}", file=sys.stderr, flush=True)


def _retire_over_ssh(pool: Pool, node: Node) -> None:
    code = Path(program.__file__).read_text(encoding="utf-8")
    order = [node.root, program.tombstone_of(node.root, node.generation)]
    # It answers once when it has started, and again when the folder is gone.
    run_session(pool, node, code, order, waits=[None, REMOVAL_SECONDS])
