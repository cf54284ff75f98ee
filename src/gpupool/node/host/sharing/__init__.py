"""Gives all of a job's nodes one folder, which lies on the first of them, at one path.

Hosts that have a file system in common use that. Otherwise each node runs sshfs on its standard streams, and the
agents carry those to an sftp-server on the first node, since nodes cannot log in to each other.

The agent itself must never touch a path in a mount, even to start a process there. It carries the mount's requests,
so one of its threads that waits for an answer can keep it from ending, even after SIGKILL.
"""

from gpupool.node.host.sharing.folders import SharedFolders
from gpupool.protocol.sharing import ShareRequest

__all__ = ["ShareRequest", "SharedFolders"]
