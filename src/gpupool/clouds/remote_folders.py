"""Finds and removes nodes' folders on machines that are reached through a login."""

from __future__ import annotations

import contextlib
import posixpath
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import TypeAdapter

from gpupool.clouds.retirement import STAYS_ON, is_forced
from gpupool.errors import CouldNotLook, NodeError
from gpupool.node import retire as program
from gpupool.protocol.access import SHARED_STACK
from gpupool.protocol.inventory import Node, Pool, SharedStack
from gpupool.runner.nodes.session import Answer, NoAnswer, run_session

# Environments hold many files, and a home folder is often on a slow network disk.
REMOVAL_SECONDS = 900
_LIST_FOLDERS = """
import glob, json, os, sys
os.chdir(os.path.expanduser("~"))
folder, name = json.loads(sys.stdin.buffer.readline())
print("\\ngpupool " + json.dumps({"roots": glob.glob(glob.escape(folder) + "/*/" + name)}), flush=True)
"""
_READ_FILES = """
import glob, json, os, sys
os.chdir(os.path.expanduser("~"))
# A stack's nodes may share a home, and each has the file.
paths = sorted(glob.glob(json.loads(sys.stdin.buffer.readline())), key=os.path.getmtime)
newest = {path.split("/")[-3]: path for path in paths}
texts = [open(path, encoding="utf-8").read() for path in newest.values()]
print("\\ngpupool " + json.dumps({"texts": texts}), flush=True)
"""


def find_folders(pool: Pool, node: Node, folder: str, address: str) -> list[str]:
    """The roots that any stack has in `folder` for a node of this name. Raises CouldNotLook if it does not answer."""
    return _look(pool, node, _LIST_FOLDERS, [folder, node.name], address)["roots"]


def read_shared_stacks(pool: Pool, node: Node, folder: str, address: str) -> list[SharedStack]:
    """The stacks that have nodes in `folder`, as they have described themselves there. Raises CouldNotLook."""
    texts = _look(pool, node, _READ_FILES, f"{folder}/*/*/{SHARED_STACK}", address)["texts"]
    return list(map(SharedStack.load, texts))


def _look(pool: Pool, node: Node, code: str, order: object, address: str) -> Answer:
    try:
        return run_session(pool, node, code, order)
    except NoAnswer as error:
        raise CouldNotLook(f"{address} cannot be reached, so it is not known what runs there: {error}") from None


def stored_access(props: Mapping[str, object], kind: str) -> tuple[Pool, Node]:
    """What a login needs, from the properties of a `HostResource`."""
    named = {"name": props.get("host") or "this machine", "user": props.get("user") or props.get("login")}
    # pydantic makes whole numbers of those that Pulumi hands over as floats.
    node = TypeAdapter(Node).validate_python({**props, **named})
    return TypeAdapter(Pool).validate_python({**props, "name": "", "cloud": kind, "nodes": [node]}), node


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
