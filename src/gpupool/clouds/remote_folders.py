"""Finds and removes nodes' folders on machines that are reached through a login."""

from __future__ import annotations

import contextlib
import posixpath
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpupool.clouds.retirement import STAYS_ON, is_forced
from gpupool.errors import CouldNotLook, NodeError
from gpupool.node import retire as program
from gpupool.protocol.inventory import Node, Pool
from gpupool.runner.nodes.session import NoAnswer, run_session

# Environments hold many files, and a home folder is often on a slow network disk.
REMOVAL_SECONDS = 900
_LIST_FOLDERS = """
import glob, json, os, sys
os.chdir(os.path.expanduser("~"))
folder, name = json.loads(sys.stdin.buffer.readline())
print("\\ngpupool " + json.dumps({"roots": glob.glob(glob.escape(folder) + "/*/" + name)}), flush=True)
"""


def find_folders(pool: Pool, node: Node, folder: str, address: str) -> list[str]:
    """The roots that any stack has in `folder` for a node of this name. Raises CouldNotLook if it does not answer."""
    try:
        return run_session(pool, node, _LIST_FOLDERS, [folder, node.name])["roots"]
    except NoAnswer as error:
        raise CouldNotLook(f"{address} cannot be reached, so it is not known what runs there: {error}") from None


def stored_access(props: Mapping[str, object], kind: str) -> tuple[Pool, Node]:
    """What a login needs, from the properties of a `HostResource`."""
    node = Node.model_validate({**props, "name": props.get("host") or "this machine"})
    return Pool.model_validate({**props, "name": "", "cloud": kind, "nodes": [node]}), node


def retire_remotely(pool: Pool, node: Node, keeps_folder: bool = False) -> None:
    """Run `node.retire` there."""
    code = Path(program.__file__).read_text(encoding="utf-8")
    order = [node.root, program.tombstone_of(node.root, node.generation), keeps_folder]
    # It answers once when it has started, and again when it is done.
    run_session(pool, node, code, order, waits=[None, REMOVAL_SECONDS])


@contextlib.contextmanager
def letting_go(node: Node) -> Iterator[None]:
    """Let a node that cannot be reached go only with consent, and then say what stays there."""
    try:
        yield
    except (NoAnswer, NodeError) as error:
        if not is_forced():
            raise CouldNotLook(
                f"{node.name} cannot be reached, and may still run jobs: {error} "
                "If it is gone for good, `gpupool down --discard` or `gpupool up --force` lets it go."
            ) from None
        print(f"gpupool: {posixpath.join('~', node.root)}{STAYS_ON}{node.name}: {error}", file=sys.stderr, flush=True)
