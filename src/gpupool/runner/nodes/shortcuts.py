"""Ways to a running agent that need no new login: a local node's own socket, and that of a kept connection.

A login takes about ten round trips, which is most of a short command's time. So a command leaves a process of
`keeper.py` behind, which stays logged in to the pool's first node for a while, and the next command goes through that.
"""

from __future__ import annotations

import fcntl
import logging
import os
import socket
import subprocess
import sys
import weakref
from dataclasses import dataclass

from gpupool.node import bootstrap
from gpupool.node.retire import tombstone_of
from gpupool.protocol.codec import encode, to_json
from gpupool.protocol.inventory import Inventory, Node, Pool
from gpupool.protocol.wire import Link, Stream, connect_socket
from gpupool.runner.nodes import program
from gpupool.util import forks
from gpupool.util.files import digest_of
from gpupool.util.home import home
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)


class Shortcut:
    """Links to an agent through a Unix socket of this machine. Unlike a `Connection`, it carries no tunnel."""

    has_ended = False

    def __init__(self, path: str) -> None:
        self._path = path
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        forks.watch(self)

    def link(self, timeout: float) -> Link:
        """A new link to the agent."""
        link = connect_socket(self._path, timeout)
        self._streams.add(link.stream)
        return link

    def after_fork(self) -> None:
        """Close the child's copies of the parent's sockets."""
        for stream in list(self._streams):
            stream.close()


def to_local_node(node: Node) -> Shortcut | None:
    """The socket of a node on this machine. None where the bootstrap has work to do, or a fault to tell."""
    own_home = os.path.expanduser("~")
    root = os.path.join(own_home, node.root)
    with ignoring("looking for a local node's agent", OSError), open(f"{root}/start.lock", "rb") as lock:
        # Whoever holds it is starting the agent, or removing the node.
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if not os.path.exists(os.path.join(own_home, tombstone_of(node.root, node.generation))):
            return Shortcut(bootstrap.socket_path(root))
    return None


@dataclass(frozen=True)
class KeptLogin:
    """What a keeper needs to log in to a node, and where it then listens."""

    pool: Pool
    node: Node
    client_key: str
    path: str

    @classmethod
    def of(cls, inventory: Inventory, pool: Pool, node: Node) -> KeptLogin:
        """Any change to the stack gives another path, so none leads to a former node or past a removed key."""
        settings = [str(home()), os.environ.get("GPUPOOL_SSH_CONFIG"), program.digest()]
        name = digest_of([encode(inventory), node.name, settings])
        return cls(pool, node, inventory.keys.client, f"{bootstrap.short_folder()}/kept-{name}")

    def shortcut(self) -> Shortcut | None:
        """The way through its keeper, if that may be running."""
        return Shortcut(self.path) if os.path.exists(self.path) else None

    def start_keeper(self) -> None:
        """Start a keeper, and do not wait for it."""
        from gpupool.runner.nodes.ssh import has_own_master

        if has_own_master(self.pool, self.node):
            return  # that is quick already, and may allow only one session
        log.info("Keeping a connection to node %s open for the next command", self.node.name)
        # Not `-m`, which would import the modules of the user's folder.
        code = "import sys; sys.path[:] = filter(None, sys.path); from gpupool.runner.nodes.keeper import main; main()"
        quiet = subprocess.DEVNULL
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                command = [sys.executable, "-c", code]
                subprocess.Popen(command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, start_new_session=True)
            # Not in its arguments, which all users can read.
            ours.sendall(to_json(self))
